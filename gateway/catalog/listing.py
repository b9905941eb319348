"""One instance's tools, prompts and resources, filtered and named as its settings say."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from msgspec import Raw

from gateway.catalog.names import published_name
from gateway.catalog.pins import UpstreamPins, difference
from gateway.catalog.tools import Tool, shape_tool
from gateway.config.fields import matcher
from gateway.config.upstream import UpstreamSettings
from gateway.protocol.codec import FIELDS, Json, MalformedJson, decode, parse, value_of
from gateway.protocol.mending import mend_item


@dataclass(frozen=True, slots=True)
class RawListing:
    """What an upstream said that it has, as it said it."""

    modern: bool
    capabilities: Json
    instructions: str
    tools: list[Raw]
    prompts: list[Raw]
    resources: list[Raw]
    templates: list[Raw]

    @property
    def lists(self) -> tuple[list[Raw], ...]:
        return self.tools, self.prompts, self.resources, self.templates


@dataclass(frozen=True, slots=True)
class Item:
    """A prompt, a resource or a resource template."""

    upstream: str
    original: str  # Its name, URI or URI template.
    label: str  # Its ``name`` field, which policy matches too.
    definition: Json


@dataclass(frozen=True, slots=True)
class Withheld:
    """A tool that is not published, because it is malformed or differs from its pin."""

    name: str
    reason: str
    pinned: bool = False


@dataclass(eq=False)
class Listing:
    """What one instance publishes. A change makes a new listing, so caches may key on its identity."""

    upstream: str
    prefix: str
    description: str
    raw: RawListing
    instructions: str = ""
    originals: list[str] = field(default_factory=list)  # Every tool's name, before any filter.
    tools: list[Tool] = field(default_factory=list)
    withheld: list[Withheld] = field(default_factory=list)
    prompts: list[tuple[str, Item]] = field(default_factory=list)
    resources: list[Item] = field(default_factory=list)
    templates: list[Item] = field(default_factory=list)

    def supports(self, capability: str) -> bool:
        return self.raw.capabilities.get(capability) is not None


def build_listing(
    upstream: str, prefix: str, settings: UpstreamSettings, raw_listing: RawListing, pins: UpstreamPins | None
) -> Listing:
    listing = Listing(upstream, prefix, settings.description, raw_listing)
    # Instructions name tools, so they pass only if all are exposed. No pin could vouch for their text.
    if "*" in settings.expose and pins is None:
        listing.instructions = raw_listing.instructions
    for raw in dict.fromkeys(map(bytes, raw_listing.tools)):  # Pages may overlap.
        _add_tool(listing, settings, raw, pins)
    prompts = _items(upstream, raw_listing.prompts, "name")
    listing.prompts = [(published_name(prefix, prompt.original), prompt) for prompt in prompts]
    listing.resources = list(_items(upstream, raw_listing.resources, "uri"))
    listing.templates = list(_items(upstream, raw_listing.templates, "uriTemplate"))
    return listing


def _add_tool(listing: Listing, settings: UpstreamSettings, raw: bytes, pins: UpstreamPins | None) -> None:
    fields, name = _named(raw, "name")
    if name is None:
        listing.withheld.append(Withheld("?", "it has no name"))
        return
    listing.originals.append(name)
    if not matcher(settings.include)(name) or matcher(settings.exclude)(name):
        return
    try:
        if pins is not None and (change := difference(pins.get(name, []), parse(raw))):
            listing.withheld.append(Withheld(name, change, pinned=True))
        else:
            tool = shape_tool(listing.upstream, listing.prefix, settings, name, fields, listing.raw.modern)
            listing.tools.append(tool)
    except (ValueError, RecursionError) as error:
        listing.withheld.append(Withheld(name, str(error)))


def _named(raw: bytes | Raw, key: str) -> tuple[dict[str, Any], str | None]:
    try:
        fields = decode(raw, FIELDS)
        name = value_of(fields.get(key))
    except MalformedJson:
        return {}, None
    return fields, name if isinstance(name, str) and name else None


def _items(upstream: str, raws: list[Raw], key: str) -> Iterator[Item]:
    seen = set()
    for raw in raws:
        fields, original = _named(raw, key)
        if original is not None and original not in seen:
            seen.add(original)
            fields = mend_item(fields)
            fields["name"] = label = _named(raw, "name")[1] or original
            yield Item(upstream, original, label, fields)


def definitions(raw_listing: RawListing) -> dict[str, Json]:
    """Each tool as the upstream defines it, which is what a pin records."""
    return {name: parse(raw) for raw in raw_listing.tools if (name := _named(raw, "name")[1])}

"""One instance's tools, prompts and resources, filtered and named as its settings say."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from msgspec import Raw

from gateway.catalog.names import Names, published_name
from gateway.catalog.pins import ABOUT, UpstreamPins, difference
from gateway.catalog.tools import Tool, shape_tool
from gateway.config.upstream import UpstreamSettings
from gateway.protocol.codec import FIELDS, Json, MalformedJson, decode, digest, parse, value_of
from gateway.protocol.mending import mend_item

MAX_DESCRIPTION, MAX_INSTRUCTIONS = 160, 8000  # characters
NAME_IN_TEXT = re.compile(r"\w+(?:[-.]\w+)*")
SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n")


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
    skills: list[Raw] = field(default_factory=list)
    description: str = ""
    title: str = ""
    tags: dict[str, tuple[str, ...]] = field(default_factory=dict)  # By tool, for `include` and `exclude`.
    skipped: dict[str, str] = field(default_factory=dict)  # Why each of these could not be made a tool.
    note: str = ""  # What `toolway check` tells the operator about the upstream.

    @property
    def about(self) -> dict[str, str]:
        """What the upstream says of itself, as a pin records it."""
        texts = {"title": self.title, "description": self.description, "instructions": self.instructions}
        skills = filter(None, (Skill.read("", raw) for raw in self.skills))
        texts["skills"] = "\n".join(f"{skill.name}: {skill.description}" for skill in skills)
        return {key: text for key, text in texts.items() if text}

    @property
    def lists(self) -> tuple[list[Raw], ...]:
        return self.tools, self.prompts, self.resources, self.templates, self.skills


@dataclass(frozen=True, slots=True)
class Item:
    """A prompt, a resource or a resource template."""

    upstream: str
    original: str  # Its name, URI or URI template.
    label: str  # Its ``name`` field, which policy matches too.
    definition: Json


@dataclass(frozen=True, slots=True, eq=False)
class Skill:
    """A folder of instructions for a model. Its files are resources, and ``uri`` is that of its SKILL.md."""

    upstream: str
    uri: str
    name: str
    description: str
    files: list[str]  # The URIs in its manifest, if it has one.
    entry: Json

    @classmethod
    def read(cls, upstream: str, raw: Raw) -> Self | None:
        """Return None for a malformed entry."""
        try:
            entry = parse(raw)
            about, manifest = entry["frontmatter"], entry["resources"]
            files = [] if manifest == "dynamic" else [file["uri"] for file in manifest]
            texts = entry["uri"], about["name"], about["description"]
        except (MalformedJson, KeyError, TypeError):
            return None
        return (
            cls(upstream, *texts, files, entry)
            if all(type(each) is str for each in (*texts, *files))
            else None
        )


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
    names: list[Names] = field(default_factory=list)  # The same, with all that a glob may match.
    tools: list[Tool] = field(default_factory=list)
    # The next four hold the same tools. They are made once here, so that no catalog has to.
    searchable: list[Tool] = field(default_factory=list)
    exposed: list[Tool] = field(default_factory=list)
    by_name: dict[str, list[Tool]] = field(default_factory=dict)
    repeated: set[str] = field(default_factory=set)  # The published names that several of them have.
    withheld: list[Withheld] = field(default_factory=list)
    prompts: list[tuple[str, Item]] = field(default_factory=list)
    resources: list[Item] = field(default_factory=list)
    templates: list[Item] = field(default_factory=list)
    skills: list[Skill] = field(default_factory=list)
    skills_searchable: bool = False  # Their descriptions reach the model in a search, so pins cover them.
    has_pages: bool = False

    def supports(self, capability: str) -> bool:
        return self.raw.capabilities.get(capability) is not None


def build_listing(
    upstream: str, prefix: str, settings: UpstreamSettings, raw_listing: RawListing, pins: UpstreamPins | None
) -> Listing:
    listing = Listing(upstream, prefix, settings.description, raw_listing)
    for raw in {digest(each): each for each in raw_listing.tools}.values():  # Pages may overlap.
        _add_tool(listing, settings, raw, pins)
    _add_about(listing, pins)
    for name, reason in raw_listing.skipped.items():
        listing.originals.append(name)
        if _is_kept(settings, _note_names(listing, settings, name)):
            listing.withheld.append(Withheld(name, reason))
    prompts = _items(upstream, raw_listing.prompts, "name")
    listing.prompts = [(published_name(prefix, prompt.original), prompt) for prompt in prompts]
    listing.resources = list(_items(upstream, raw_listing.resources, "uri"))
    listing.templates = list(_items(upstream, raw_listing.templates, "uriTemplate"))
    skills = filter(None, (Skill.read(upstream, raw) for raw in raw_listing.skills))
    listing.skills = list({skill.uri: skill for skill in skills}.values())
    listing.has_pages = any(tool.app_uri for tool in listing.tools)
    return listing


def _note_names(listing: Listing, settings: UpstreamSettings, original: str) -> Names:
    renamed = settings.tools[original].name if original in settings.tools else None
    names = Names.of(listing.upstream, listing.prefix, original, renamed, listing.raw.tags.get(original, ()))
    listing.names.append(names)
    return names


def _is_kept(settings: UpstreamSettings, names: Names) -> bool:
    return names.granted_by(settings.include) and not names.restricted_by(settings.exclude)


def _add_tool(listing: Listing, settings: UpstreamSettings, raw: Raw, pins: UpstreamPins | None) -> None:
    fields, name = _named(raw, "name")
    if name is None:
        listing.withheld.append(Withheld("?", "it has no name"))
        return
    listing.originals.append(name)
    if not _is_kept(settings, names := _note_names(listing, settings, name)):
        return
    try:
        if pins is not None and (change := difference(pins.get(name, []), parse(raw))):
            listing.withheld.append(Withheld(name, change, pinned=True))
        else:
            tool = shape_tool(names, listing.prefix, settings, fields, listing.raw.modern)
            _file(listing, tool)
    except (ValueError, RecursionError) as error:
        listing.withheld.append(Withheld(name, str(error)))


def _file(listing: Listing, tool: Tool) -> None:
    listing.tools.append(tool)
    if tool.name in listing.by_name:
        listing.repeated.add(tool.name)
    listing.by_name.setdefault(tool.name, []).append(tool)
    if tool.exposed or tool.searchable:
        (listing.exposed if tool.exposed else listing.searchable).append(tool)


def _add_about(listing: Listing, pins: UpstreamPins | None) -> None:
    """What an upstream says of itself reaches the model, so it needs a pin as a tool does."""
    raw = listing.raw
    if pins is not None and raw.about and (change := difference(pins.get(ABOUT, []), raw.about)):
        # Pins made before they covered these texts are incomplete, which is no sign of tampering.
        listing.withheld.append(Withheld("(description and instructions)", change, pinned=ABOUT in pins))
        return
    listing.instructions, listing.skills_searchable = raw.instructions, True
    if listing.description:
        return
    # Every caller sees the description, so it must not name a tool that some may not use.
    names = {name for name in listing.originals if not (name.isalpha() and name.islower())}
    paragraphs = re.split(r"\n\s*(?:\n|(?=[-*#]|\d\.))", raw.instructions[:MAX_INSTRUCTIONS])
    prose = (re.sub(r"(?m)^\s*#.*", "", paragraph) for paragraph in paragraphs)
    sentences = [each for text in prose for each in SENTENCE_END.split(" ".join(text.split())) if each]
    title = raw.title if raw.title.lower() != listing.upstream.lower() else ""
    for text in (raw.description[:MAX_INSTRUCTIONS], *sentences[:1], title[:MAX_INSTRUCTIONS]):
        if text.strip() and names.isdisjoint(NAME_IN_TEXT.findall(text)):
            lines = textwrap.wrap(" ".join(text.split()), MAX_DESCRIPTION, max_lines=1, placeholder="…")
            listing.description = lines[0].rstrip(".:")
            return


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
    """What pins record: each tool as the upstream defines it, and what the upstream says of itself."""
    tools = {name: parse(raw) for raw in raw_listing.tools if (name := _named(raw, "name")[1])}
    return {**tools, ABOUT: raw_listing.about}

"""What an endpoint says of itself: its capabilities, its instructions and its listed tools."""

from gateway.catalog.tools import Tool
from gateway.metatools.definitions import instructions, meta_tools
from gateway.protocol.codec import Json
from gateway.protocol.messages import APPS_EXTENSION, object_in
from gateway.protocol.revisions import adapt_tool
from gateway.routing.views import View

_CARRIED: dict[str, Json] = {
    "prompts": {"listChanged": True},
    "resources": {"listChanged": True},
    "logging": {},
    "completions": {},
}
_ANYTHING: Json = {**_CARRIED, "resources": {"subscribe": True}}


def description_of(view: View) -> Json:
    """Return the answer to a handshake. An upstream that has not yet listed may have any capability."""
    listings = [view.instances[name].listing if name in view.instances else None for name in view.upstreams]
    offered = [listing.raw.capabilities if listing else _ANYTHING for listing in listings]
    capabilities: Json = {"tools": {"listChanged": True}}
    for name, feature in _CARRIED.items():
        if any(each.get(name) is not None for each in offered):
            capabilities[name] = dict(feature)
    if any(object_in(each, "resources").get("subscribe") for each in offered):
        capabilities["resources"]["subscribe"] = True
    if any(tool.app_uri for tool in view.catalog.exposed):
        capabilities["extensions"] = APPS_EXTENSION
    texts = [instructions(view.searched)] if view.has_meta_tools else []
    # The instructions of an upstream behind the meta-tools come with the search that shows its tools.
    texts += [
        listing.instructions
        for listing in listings
        if listing and listing.instructions and listing.upstream not in view.searched
    ]
    texts += [
        f"The tools of [{name}] appear once the user has connected their own account at {link}"
        for name, link in view.links_to_connect().items()
        if name not in view.searched  # A search gives the others' links.
    ]
    return {"capabilities": capabilities, **({"instructions": "\n\n".join(texts)} if texts else {})}


def listed_tools(view: View, version: str) -> list[Json]:
    """Return the exposed tools and the meta-tools, as a client of this revision sees them."""
    tools = [adapt_tool(_with_published_app(view, tool), version) for tool in view.catalog.exposed]
    if view.has_meta_tools:
        tools += meta_tools(view.searched, view.settings, view.endpoint.read_only)
    return tools


def _with_published_app(view: View, tool: Tool) -> Json:
    uri = tool.app_uri and view.catalog.resources.publish(tool.upstream, tool.app_uri)
    if uri == tool.app_uri:
        return tool.definition
    meta = object_in(tool.definition, "_meta")
    meta["ui"]["resourceUri"] = uri
    meta = {key: uri if each == tool.app_uri else each for key, each in meta.items()}
    return {**tool.definition, "_meta": meta}

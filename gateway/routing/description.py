"""What an endpoint says of itself: its capabilities, its instructions and its listed tools."""

from gateway.catalog.apps import visible_only_to
from gateway.catalog.tools import Tool
from gateway.metatools.definitions import instructions, meta_tools
from gateway.protocol.codec import Json
from gateway.protocol.messages import APPS_EXTENSION, SKILLS, declares, object_in
from gateway.protocol.revisions import adapt_tool
from gateway.routing.views import View

_CARRIED: dict[str, Json] = {
    "prompts": {"listChanged": True},
    "resources": {"listChanged": True},
    "logging": {},
    "completions": {},
}
_ANYTHING: Json = {**_CARRIED, "resources": {"subscribe": True}, "extensions": {SKILLS: {}}}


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
    extensions: Json = dict(APPS_EXTENSION) if view.catalog.apps.upstreams else {}
    if with_skills := [object_in(each, "extensions") for each in offered if declares(each, SKILLS)]:
        reads_folders = all(object_in(each, SKILLS).get("directoryRead") for each in with_skills)
        extensions[SKILLS] = {"directoryRead": True} if reads_folders else {}
    if extensions:
        capabilities["extensions"] = extensions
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
        tools += meta_tools(view.searched, view.settings, view.read_only)
    return tools


def listed_tools_with_apps(view: View, version: str) -> list[Json]:
    """Add what a client needs to show pages. It sees one server, so mark what no page may call."""
    apps = view.catalog.apps
    if not apps.upstreams:
        return listed_tools(view, version)
    of_apps = {tool.name for tool in view.catalog.exposed if tool.upstream in apps.upstreams}
    listed = {
        each["name"]: each if each["name"] in of_apps else visible_only_to("model", each)
        for each in listed_tools(view, version)
    }
    for name, tool in apps.with_pages.items():
        listed.setdefault(name, adapt_tool(_with_published_app(view, tool), version))
    for name, tool in apps.for_pages.items():
        # A page needs no output schema, and a client that cannot compile one rejects the whole list.
        definition = {**_with_published_app(view, tool), "name": name}
        definition.pop("outputSchema", None)
        listed.setdefault(name, visible_only_to("app", definition))
    return list(listed.values())


def _with_published_app(view: View, tool: Tool) -> Json:
    uri = tool.app_uri and view.catalog.resources.publish(tool.upstream, tool.app_uri)
    if uri == tool.app_uri:
        return tool.definition
    meta = object_in(tool.definition, "_meta")
    meta["ui"] = {**object_in(meta, "ui"), "resourceUri": uri}
    meta = {key: uri if each == tool.app_uri else each for key, each in meta.items()}
    return {**tool.definition, "_meta": meta}

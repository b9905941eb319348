"""What an endpoint says of itself in a handshake: its capabilities and instructions."""

from gateway.metatools.definitions import instructions
from gateway.protocol.codec import Json
from gateway.protocol.messages import APPS_EXTENSION, object_in
from gateway.routing.views import View

_CARRIED: dict[str, Json] = {
    "prompts": {"listChanged": True},
    "resources": {"listChanged": True},
    "logging": {},
    "completions": {},
}
_ANYTHING: Json = {**_CARRIED, "resources": {"subscribe": True}}


def description_of(view: View) -> Json:
    """An upstream that has not yet listed may have anything."""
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
    texts += [listing.instructions for listing in listings if listing and listing.instructions]
    return {"capabilities": capabilities, **({"instructions": "\n\n".join(texts)} if texts else {})}

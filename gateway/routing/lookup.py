"""Finding a call's target when one look in the catalog is not enough, and saying why there is none."""

from gateway.catalog.names import EXECUTE_TOOLS, READ_TOOLS, SEARCH_TOOLS
from gateway.protocol.errors import InvalidParams, Refused, Unavailable
from gateway.protocol.messages import object_in
from gateway.routing.call import COMPLETION, PROMPT, TOOL, Call, Target
from gateway.routing.resources import ResourceLinks
from gateway.routing.runtime import Current
from gateway.search import nearest_names
from gateway.upstreams.instance import Instance

# How long after an upstream began to start a call to it still waits: a first download takes a while.
CALL_PATIENCE = 30.0


class NotListedYet(Unavailable):
    """The tool's name points to an upstream that has not listed its tools since it was started."""

    def __init__(self, upstream: str, message: str) -> None:
        super().__init__(message)
        self.upstream = upstream


async def missing_tool(current: Current, call: Call) -> Target:
    """Wait for the upstreams that the name points to, since they may be starting, and look again."""
    name, view = call.params["name"], current.runtime.views.of(call.caller.context)
    of_an_app = call.via == "direct" and call.caller.shows_apps
    if of_an_app and (tool := view.catalog.apps.get(name)):
        return Target(view, tool.upstream, tool.original, tool.name, tool)
    prefixes = {each: view.config.prefix_of(each) for each in view.upstreams}
    likely = [each for each, prefix in prefixes.items() if prefix and name.startswith(f"{prefix}__")]
    awaited = likely or [each for each, prefix in prefixes.items() if not prefix or of_an_app]
    likely = likely or [each for each, prefix in prefixes.items() if not prefix]
    view = await current.settled_view(call.caller.context, awaited, CALL_PATIENCE)
    if of_an_app and (tool := view.catalog.apps.get(name)):
        return Target(view, tool.upstream, tool.original, tool.name, tool)
    tool = view.catalog.tools.get(name)
    if tool and (tool.exposed or (tool.searchable and call.via != "direct")):
        return Target(view, tool.upstream, tool.original, name, tool)
    if call.target:
        raise no_longer_available(call)
    if name in view.catalog.duplicates:
        raise InvalidParams(f"Duplicate tool name [{name}].")
    down = {} if tool else view.unavailable()
    for each in likely:
        if each in down and each in view.instances and view.instances[each].not_connected:
            return Target(view, each, "", name[:200])  # The ``Connect`` step takes it from here.
        if each in down and (each not in view.instances or not view.instances[each].listing):
            raise NotListedYet(each, f"Tool [{name}] is not available. {down[each]}")
    if call.via == "direct":
        hint = f" Find tools with {SEARCH_TOOLS}, and run them with {EXECUTE_TOOLS}."
        raise InvalidParams(f"Tool [{name[:200]}] was not found.{hint if view.has_meta_tools else ''}")
    if name in (SEARCH_TOOLS, EXECUTE_TOOLS, READ_TOOLS):
        raise Refused(f"Tool [{name}] is listed on its own, not in the catalog: call it directly.")
    nearest = nearest_names(name, [each.name for each in view.catalog.searchable])
    hint = f" Did you mean: {', '.join(nearest)}?" if nearest else ""
    raise Refused(f"Tool [{name}] was not found in the catalog.{hint}")


async def relist(instance: Instance, call: Call) -> None:
    """Have an old listing replaced. A call is never sent on its word, since the server may have changed."""
    await instance.relist()
    if instance.listing_is_old and not instance.closed:
        reason = f"Its server [{instance.name}] is down: {instance.failure}."
        raise NotListedYet(instance.name, f"{subject(call)} is not available. {reason}")


async def published_name(current: Current, call: Call) -> str:
    """A name in Python cannot hold a hyphen, so a script may write an underscore for it."""
    name: str = call.params["name"]
    if name in current.runtime.views.of(call.caller.context).catalog.tools:
        return name
    view = await current.settled_view(call.caller.context)
    meant = [tool.name for tool in view.catalog.searchable if tool.name.replace("-", "_") == name]
    return meant[0] if len(meant) == 1 else name


async def prompt_or_resource(current: Current, links: ResourceLinks, call: Call) -> Target:
    context, completing = call.caller.context, call.method == COMPLETION
    named = object_in(call.params, "ref") if completing else call.params
    if not _is_about_a_prompt(call):
        view = await current.settled_view(context)
        upstream, uri = await links.locate(view, context, named.get("uri"))
        label = "completion" if completing else view.catalog.resources.label(upstream, uri)
        return Target(view, upstream, uri, label)
    if type(name := named.get("name")) is not str:
        raise InvalidParams("`name` must be a string.")
    if name not in (view := current.runtime.views.of(context)).catalog.prompts:
        view = await current.settled_view(context)
    if (prompt := view.catalog.prompts.get(name)) is None:
        raise InvalidParams(f"Prompt [{name[:200]}] was not found.")
    return Target(view, prompt.upstream, prompt.original, "completion" if completing else name)


def _is_about_a_prompt(call: Call) -> bool:
    if call.method == COMPLETION:
        return object_in(call.params, "ref").get("type") == "ref/prompt"
    return call.method == PROMPT


def requested_name(call: Call) -> str:
    """Name a target that was not found, for the audit log. A URI holds arguments, so it is left out."""
    if call.method != TOOL and not _is_about_a_prompt(call):
        return "resource"
    name = (call.params["ref"] if call.method == COMPLETION else call.params).get("name")
    return name if type(name) is str else ""


def subject(call: Call) -> str:
    """Return the words with which an error about a resolved call begins."""
    noun = {TOOL: "Tool", PROMPT: "Prompt"}.get(call.method, "Resource")
    return f"{noun} [{call.target.label if call.target else requested_name(call)}]"


def no_longer_available(call: Call) -> Refused:
    return Refused(f"{subject(call)} was not run: it is no longer available.", reason="withdrawn")

"""The steps that a call passes, in the order in which ``pipeline.py`` lists them."""

import json
import time
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Raw

from gateway.access.limits import Limiter
from gateway.catalog.names import EXECUTE_TOOLS, READ_TOOLS
from gateway.config.fields import Limits as LimitSettings
from gateway.metatools.arguments import checked
from gateway.protocol import errors
from gateway.protocol.codec import encode, parse
from gateway.protocol.errors import CannotAsk, Refused, RpcError, Unavailable, UpstreamError
from gateway.protocol.headers import check_param_headers
from gateway.protocol.messages import list_in
from gateway.protocol.questions import ELICIT
from gateway.routing import lookup
from gateway.routing.call import COMPLETION, RESOURCE, TOOL, Call, Step, Target, Wait
from gateway.routing.resources import ResourceLinks
from gateway.routing.runtime import Current
from gateway.tasks import all_of
from gateway.telemetry.activity import Activity
from gateway.telemetry.redaction import redact, redact_json
from gateway.upstreams.backend import Request

if TYPE_CHECKING:
    from gateway.telemetry.traces import Tracer

BUILT_IN = "gateway"  # The upstream that the audit log names for the gateway's own tools.
MAX_PAGES_TO_VISIT = 10
# A client may show only the start of a longer question, so that start says how much there is.
_SEEN_AT_A_GLANCE = 500
_NO_LIMITS = LimitSettings()


class Resolver:
    """Finds a call's target in the caller's catalog, where whatever their policy denies is absent."""

    def __init__(self, current: Current, links: ResourceLinks) -> None:
        self._current, self._links = current, links

    async def resolve(self, call: Call) -> Target:
        view, before = self._current.runtime.views.of(call.caller.context), call.target
        if call.builtin:
            target = Target(view, BUILT_IN, call.params["name"], call.params["name"])
        elif call.method != TOOL:
            target = await lookup.prompt_or_resource(self._current, self._links, call)
        elif (tool := view.catalog.tools.get(call.params["name"])) and (
            tool.exposed or (tool.searchable and call.via != "direct")
        ):
            target = Target(view, tool.upstream, tool.original, tool.name, tool)
        else:
            target = await lookup.missing_tool(self._current, call)
        # A reload may give a name to something else, and the user's answer was not about that.
        if before and (before.upstream, before.original) != (target.upstream, target.original):
            raise lookup.no_longer_available(call)
        call.target = target
        return target

    async def check_again(self, call: Call) -> None:
        """Repeat the checks in the middle of a call, after the user has answered the upstream's question."""
        await Policy().run(call, await self.resolve(call))


class Policy(Step):
    """Refuses a caller who has lost access, and a tool that may not be run in the way that was chosen."""

    async def run(self, call: Call, target: Target) -> None:
        if (tool := target.tool) and call.via != "direct":
            if tool.exposed:
                raise Refused(
                    f"Tool [{tool.name}] is listed on its own, not in the catalog: call it directly."
                )
            if call.via == READ_TOOLS and not tool.read_only:
                raise Refused(
                    f"Tool [{tool.name}] is not read-only, so {READ_TOOLS} does not run it; "
                    f"{EXECUTE_TOOLS} does."
                )
        if call.caller.stopped:
            raise Refused(f"{lookup.subject(call)} was not run: the client left, or lost its access.")


class Arguments(Step):
    """Fills in a batch item's references and checks its arguments, or checks a direct call's headers."""

    def applies(self, call: Call, target: Target) -> bool:
        return call.method == TOOL and not (target.tool and target.tool.exposed and not target.tool.marks)

    async def run(self, call: Call, target: Target) -> Wait | None:
        caller, tool = call.caller, target.tool
        if call.fill_arguments:
            return partial(self._fill, call)
        if tool and call.via != "direct":
            call.params["arguments"] = checked(tool, call.params["arguments"])
        elif tool and caller.modern and caller.context.headers is not None:
            check_param_headers(caller.context.headers, tool.marks, call.params.get("arguments"))
        return None

    async def _fill(self, call: Call) -> None:
        assert call.fill_arguments
        call.params["arguments"], call.fill_arguments = await call.fill_arguments(), None


class Confirm(Step):
    """Asks the user before a tool that is listed under ``confirm`` runs."""

    def applies(self, call: Call, target: Target) -> bool:
        return bool(target.tool and target.tool.confirm)

    async def run(self, call: Call, target: Target) -> Wait | None:
        return None if call.confirmed else partial(self._ask, call, target.label)

    async def _ask(self, call: Call, name: str) -> None:
        message = _confirmation_message(name, call.params.get("arguments"))
        question = {"message": message, "requestedSchema": {"type": "object", "properties": {}}}
        try:
            answer = await call.caller.ask(ELICIT, question)
        except CannotAsk:
            message = f"Tool [{name}] needs the user's confirmation, and this client cannot ask for it."
            raise Refused(message) from None
        except RpcError as error:
            raise Refused(f"Tool [{name}] was not run, since it was not confirmed: {error.message}") from None
        if answer.get("action") != "accept":
            raise Refused(f"Tool [{name}] was not run: the user declined.")
        call.confirmed = True


def _confirmation_message(name: str, arguments: object) -> str:
    """Show all of the arguments, shortest first, so that a long one cannot push the others out of sight."""
    if type(arguments) is dict:
        arguments = dict(sorted(arguments.items(), key=lambda pair: len(encode(pair))))
    text = encode(arguments or {}).decode()
    # Some characters are invisible, or reverse the text around them.
    shown = text.translate(
        {ord(each): json.dumps(each)[1:-1] for each in set(text) if not each.isprintable()}
    )
    if len(shown) <= _SEEN_AT_A_GLANCE:
        return f"Run {name} with {shown}?"
    return f"Run {name} with these {len(shown):,} characters of arguments? {shown}"


class Limits(Step):
    """Counts the call against the rate and concurrency limits of its caller and of its upstream."""

    def __init__(self, limiter: Limiter) -> None:
        self._limiter = limiter

    def applies(self, call: Call, target: Target) -> bool:
        return target.view.config.access is not None or self._of_upstream(call, target) != _NO_LIMITS

    async def run(self, call: Call, target: Target) -> None:
        identity, limits = call.caller.context.identity, self._of_upstream(call, target)
        if (
            identity.calls_per_minute
            or identity.concurrent_calls
            or limits.calls_per_minute
            or limits.concurrent_calls
        ):
            call.held_limits = await self._limiter.admit(identity, target.upstream, limits)

    def finish(self, call: Call) -> None:
        if call.held_limits:
            self._limiter.release(call.held_limits)
            call.held_limits = None

    def _of_upstream(self, call: Call, target: Target) -> LimitSettings:
        return _NO_LIMITS if call.builtin else target.view.config.upstreams[target.upstream].limits


class Trace(Step):
    """Records a span under the caller's trace, and makes it the parent of the upstream's."""

    def __init__(self, tracer: "Tracer | None") -> None:
        self._tracer = tracer

    def applies(self, call: Call, target: Target) -> bool:
        return self._tracer is not None

    async def run(self, call: Call, target: Target) -> None:
        assert self._tracer
        meta, headers = call.params.get("_meta", {}), call.caller.context.headers or {}
        call.span, call.params["_meta"] = self._tracer.start(call.method, target.label, meta, headers)

    def finish(self, call: Call) -> None:
        if call.span and call.target and self._tracer:
            self._tracer.end(call.span, call.target.upstream, call.outcome or "waiting")
            call.span = None


class Send(Step):
    """Runs the call: in the gateway if it is a built-in, and otherwise in the upstream, under its names."""

    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver

    async def run(self, call: Call, target: Target) -> Wait | None:
        if call.builtin:
            call.result = await call.builtin(call.params["arguments"])
            return None
        if call.method == COMPLETION:
            key = "name" if call.params["ref"].get("type") == "ref/prompt" else "uri"
            params = {**call.params, "ref": {**call.params["ref"], key: target.original}}
        else:
            params = {**call.params, "uri" if call.method == RESOURCE else "name": target.original}
        # If the client got the upstream's question as it is, its retry would be a new call to confirm.
        direct = call.via == "direct" and not call.confirmed
        marks = target.tool.marks if target.tool else {}
        request = Request(call.method, params, call.caller, call.on_progress, marks, direct)
        call.sent = True
        try:
            call.result = await target.view.instances[target.upstream].call(request)
        except RpcError as error:
            # A legacy server may answer "visit these pages, then call again". Only legacy clients know that.
            if error.code != errors.URL_ELICITATION_REQUIRED or (direct and not call.caller.modern):
                raise
            return self._url_elicitation(call, target, error)
        return None

    def _url_elicitation(self, call: Call, target: Target, error: RpcError) -> Wait:
        """Return a wait that sends the user to the pages, once. If that fails, the refusal lists them."""
        asked = list_in(error.data if type(error.data) is dict else {}, "elicitations")
        pages = [page for page in asked if type(page) is dict][:MAX_PAGES_TO_VISIT]
        listed = " ".join(f"{page.get('message', '')} {page.get('url', '')}" for page in pages)
        message = f"{error.message} The user must first visit: {listed}"
        refusal = Refused(redact(message, target.view.config.ordinary_values))
        if call.visited_pages or not pages:
            raise refusal

        async def visit() -> None:
            try:
                answers = await all_of(call.caller.ask(ELICIT, page) for page in pages)
            except CannotAsk:
                raise refusal from None
            if any(answer.get("action") != "accept" for answer in answers):
                raise refusal
            call.visited_pages = True

        return visit


class PublishLinks(Step):
    """Makes the resource URIs in a result readable through the gateway."""

    def __init__(self, links: ResourceLinks) -> None:
        self._links = links

    def applies(self, call: Call, target: Target) -> bool:
        listing = None if call.builtin else target.view.instances[target.upstream].listing
        return bool(listing and listing.supports("resources"))

    async def run(self, call: Call, target: Target) -> None:
        await self._links.publish(target.view, call.caller.context, target.upstream, call.method, call.result)


class Redact(Step):
    """Hides secrets in an upstream's failure, which often quotes the request and the key that it was given.

    An upstream that gave no answer has only a reason, which is then put into a sentence about the call.
    """

    def finish(self, call: Call) -> None:
        if call.outcome == "ok" or not (call.sent and call.target):
            return
        error, kept = call.error, call.target.view.config.ordinary_values
        if call.outcome == "tool_error":
            call.result = {key: _without_secrets(value, kept) for key, value in call.result.items()}
        elif isinstance(error, Unavailable):
            call.error = Unavailable(
                f"{lookup.subject(call)} is not available. "
                f"Its server [{call.target.upstream}] did not take the call: {redact(error.message, kept)}."
            )
        elif isinstance(error, UpstreamError):
            call.error = type(error)(
                f"{lookup.subject(call)} gave no answer: {redact(error.message, kept)}. "
                "Its outcome is unknown: it may have run."
            )
        elif isinstance(error, RpcError):
            error.message = redact(error.message, kept)
            if error.code != errors.URL_ELICITATION_REQUIRED:  # The user needs those links whole.
                error.data = _without_secrets(error.data, kept)


def _without_secrets(value: object, kept: frozenset[str]) -> object:
    text = encode(value).decode()
    if (clean := redact_json(text, kept)) == text:
        return value
    return Raw(clean.encode()) if type(value) is Raw else parse(clean)


class Audit(Step):
    """Records one event for each call that has ended, whether it ran or was refused."""

    def __init__(self, activity: Activity) -> None:
        self._activity = activity

    def finish(self, call: Call) -> None:
        if call.outcome is None:
            return
        if call.target:
            upstream, name = call.target.upstream, call.target.label
        else:
            upstream = call.error.upstream if isinstance(call.error, lookup.NotListedYet) else ""
            name = lookup.requested_name(call)
        context, seconds = call.caller.context, time.perf_counter() - call.started
        self._activity.record(
            context.identity.name, context.endpoint, upstream, call.method, name[:100], call.outcome, seconds
        )

"""The one call path. Whatever reaches an upstream on a caller's behalf goes through ``CallPath.send``."""

import asyncio
import time
from typing import TYPE_CHECKING

from msgspec import Raw

from gateway.access.limits import Limiter
from gateway.catalog.tools import Tool
from gateway.protocol import errors
from gateway.protocol.caller import Caller
from gateway.protocol.codec import Json, encode, parse
from gateway.protocol.errors import Refused, RpcError, Unavailable, UpstreamError
from gateway.protocol.messages import is_error, list_in
from gateway.protocol.questions import ELICIT
from gateway.routing.confirmation import confirm
from gateway.routing.links import ResourceLinks
from gateway.routing.views import View, Views
from gateway.store import Store
from gateway.telemetry.activity import Activity, Outcome
from gateway.telemetry.redaction import redact, redact_json
from gateway.upstreams.backend import Request
from gateway.upstreams.instance import Instance

if TYPE_CHECKING:
    from gateway.telemetry.traces import Tracer

_NOUNS = {"tools/call": "Tool", "prompts/get": "Prompt"}


class CallPath:
    def __init__(self, views: Views, store: Store, activity: Activity, tracer: "Tracer | None") -> None:
        self.links, self.views = ResourceLinks(store), views
        self._limiter, self._activity, self._tracer = Limiter(store), activity, tracer

    async def call_tool(self, view: View, tool: Tool, request: Request) -> Json:
        if tool.confirm:
            request.direct = False  # A relayed question would end this request, and ask for a second yes.
            try:
                await confirm(request.caller, tool.name, request.params.get("arguments"))
                view = await self._still_offering(tool, request.caller)
            except (RpcError, asyncio.CancelledError) as error:
                outcome: Outcome = "refused" if isinstance(error, RpcError) else "cancelled"
                self.record(request.caller, tool.upstream, request.method, tool.name, outcome)
                raise
        return await self.send(view, tool.upstream, tool.name, request)

    async def _still_offering(self, tool: Tool, caller: Caller) -> View:
        """The user may take minutes to answer, and policy, pins and instances can change meanwhile."""
        view = await self.views.settled(caller.context, [tool.upstream])
        now = view.catalog.tools.get(tool.name)
        if now is None or (now.upstream, now.original) != (tool.upstream, tool.original):
            raise Refused(f"Tool [{tool.name}] was not run: it is no longer available.")
        return view

    async def send(self, view: View, upstream: str, name: str, request: Request) -> Json:
        """Limits, trace, upstream, links, record. ``name`` is what the caller calls the thing."""
        caller, instance = request.caller, view.instances[upstream]
        identity, limits = caller.context.identity, instance.settings.limits
        started, held, span = time.perf_counter(), None, None
        outcome: Outcome = "cancelled"
        try:
            if caller.stopped:
                raise _stopped(request, name)
            if (
                identity.calls_per_minute
                or identity.concurrent_calls
                or limits.calls_per_minute
                or limits.concurrent_calls
            ):
                held = await self._limiter.admit(identity, upstream, limits)
            if self._tracer:
                meta, headers = request.params.get("_meta", {}), caller.context.headers or {}
                span, request.params["_meta"] = self._tracer.start(request.method, name, meta, headers)
            try:
                result = await instance.call(request)
            except RpcError as error:
                result = await _after_visits(error, instance, name, request)
            outcome = "tool_error" if is_error(result) else "ok"
            if instance.listing and instance.listing.supports("resources"):
                await self.links.publish(view, caller.context, upstream, request.method, result)
            if outcome == "ok":
                return result
            return {key: _without_secrets(each, view) for key, each in result.items()}
        except UpstreamError as error:
            outcome = "unavailable" if isinstance(error, Unavailable) else "unknown"
            raise _explained(error, _subject(request, name), upstream, view) from None
        except RpcError as error:
            outcome = "refused" if isinstance(error, Refused) else "protocol_error"
            error.message = redact(error.message, view.config.ordinary_values)
            if error.code != errors.URL_ELICITATION_REQUIRED:  # The user needs those links whole.
                error.data = _without_secrets(error.data, view)
            raise
        finally:
            if held:
                self._limiter.release(held)
            if span and self._tracer:
                self._tracer.end(span, upstream, outcome)
            self.record(caller, upstream, request.method, name, outcome, time.perf_counter() - started)

    def record(
        self, caller: Caller, upstream: str, method: str, name: str, outcome: Outcome, seconds: float = 0
    ) -> None:
        context = caller.context
        self._activity.record(
            context.identity.name, context.endpoint, upstream, method, name[:100], outcome, seconds
        )


def _subject(request: Request, name: str) -> str:
    return f"{_NOUNS.get(request.method, 'Resource')} [{name}]"


def _stopped(request: Request, name: str) -> Refused:
    return Refused(f"{_subject(request, name)} was not run: the client left, or lost its access.")


def _without_secrets(failure: object, view: View) -> object:
    """Servers quote the request that failed, with the key that the gateway gave them."""
    text = encode(failure).decode()
    if (clean := redact_json(text, view.config.ordinary_values)) == text:
        return failure
    return Raw(clean.encode()) if type(failure) is Raw else parse(clean)


def _explained(error: UpstreamError, subject: str, upstream: str, view: View) -> UpstreamError:
    reason = redact(error.message, view.config.ordinary_values)
    if isinstance(error, Unavailable):
        return Unavailable(
            f"{subject} is not available. Its server [{upstream}] did not take the call: {reason}."
        )
    return type(error)(f"{subject} gave no answer: {reason}. Its outcome is unknown: it may have run.")


async def _after_visits(error: RpcError, instance: Instance, name: str, request: Request) -> Json:
    """A legacy server may answer "visit these pages, then call again". Only legacy clients know that."""
    caller = request.caller
    if error.code != errors.URL_ELICITATION_REQUIRED or (request.direct and not caller.modern):
        raise error
    visits = [
        each
        for each in list_in(error.data if type(error.data) is dict else {}, "elicitations")
        if type(each) is dict
    ]
    try:
        answers = await asyncio.gather(*(caller.ask(ELICIT, visit) for visit in visits[:10]))
        if answers and all(answer.get("action") == "accept" for answer in answers):
            if caller.stopped:
                raise _stopped(request, name)
            return await instance.call(request)
    except RpcError as second:
        if second.code not in (errors.URL_ELICITATION_REQUIRED, errors.MISSING_CAPABILITY):
            raise
    pages = " ".join(f"{visit.get('message', '')} {visit.get('url', '')}" for visit in visits)
    raise Refused(f"{error.message} The user must first visit: {pages}")

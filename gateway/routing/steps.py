"""The steps that apply only to some calls. Their order, and the other steps, are in ``pipeline.py``."""

import json
from functools import partial
from typing import TYPE_CHECKING

from gateway.access.limits import Limiter
from gateway.config.fields import Limits as LimitSettings
from gateway.metatools.arguments import checked, schema_hint
from gateway.protocol.codec import encode
from gateway.protocol.errors import CannotAsk, Refused, RpcError
from gateway.protocol.headers import check_param_headers
from gateway.protocol.messages import NOTICE_KEY, list_in, text_block
from gateway.protocol.questions import ELICIT
from gateway.routing.call import TOOL, Call, Step, Target, Wait
from gateway.routing.resources import ResourceLinks

if TYPE_CHECKING:
    from gateway.telemetry.traces import Tracer

# A client may show only the start of a longer question, so that start says how much there is.
_SEEN_AT_A_GLANCE = 500
_NO_LIMITS = LimitSettings()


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

    def finish(self, call: Call) -> None:
        """If the upstream failed a batch item, add what the schema says was wrong with its arguments."""
        if call.outcome not in ("tool_error", "protocol_error") or call.via == "direct":
            return
        tool = call.target.tool if call.target else None
        if not (hint := tool and schema_hint(tool, call.params["arguments"])):
            return
        if isinstance(call.error, RpcError):
            call.error.message += f" {hint}"
        else:
            notice = {**text_block(hint), "_meta": {NOTICE_KEY: True}}
            call.result = {**call.result, "content": [*list_in(call.result, "content"), notice]}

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


class PublishLinks(Step):
    """Makes the resource URIs in a result readable through the gateway."""

    def __init__(self, links: ResourceLinks) -> None:
        self._links = links

    def applies(self, call: Call, target: Target) -> bool:
        if call.builtin or len(target.view.config.upstreams) < 2:
            return False
        listing = target.view.instances[target.upstream].listing
        return bool(listing and listing.supports("resources"))

    async def run(self, call: Call, target: Target) -> None:
        await self._links.publish(target.view, call.caller.context, target.upstream, call.method, call.result)

"""The steps that apply only to some calls. Their order, and the other steps, are in ``pipeline.py``."""

from functools import partial
from typing import TYPE_CHECKING

from gateway.access.limits import Limiter
from gateway.config.fields import Limits as LimitSettings
from gateway.metatools.arguments import checked, schema_hint
from gateway.protocol.account import COUNTED, DECODED_GROWTH
from gateway.protocol.codec import decoded, encoded_size
from gateway.protocol.errors import Refused, RpcError
from gateway.protocol.headers import check_param_headers
from gateway.protocol.messages import NOTICE_KEY, list_in, text_block
from gateway.routing.call import PROMPT, TOOL, Call, Step, Target, Wait
from gateway.routing.guards import guards_of
from gateway.routing.resources import ResourceLinks

if TYPE_CHECKING:
    from gateway.telemetry.traces import Tracer

_NO_LIMITS = LimitSettings()


class Arguments(Step):
    """Fills in a batch item's references and checks its arguments, or checks a direct call's headers."""

    refusal = "invalid_arguments"

    def applies(self, call: Call, target: Target) -> bool:
        return call.method == TOOL and not (target.tool and target.tool.exposed and not target.tool.marks)

    async def run(self, call: Call, target: Target) -> Wait | None:
        caller, tool = call.caller, target.tool
        if call.fill_arguments:
            return partial(self._fill, call)
        if tool and call.via != "direct":
            account, given = caller.context.account, call.params["arguments"]
            is_long = account.size > DECODED_GROWTH * COUNTED
            call.params["arguments"] = (
                await account.in_thread(checked, tool, given) if is_long else checked(tool, given)
            )
        elif tool and caller.modern and caller.context.headers is not None:
            check_param_headers(caller.context.headers, tool.marks, call.params.get("arguments"))
        return None

    def finish(self, call: Call) -> None:
        """If the upstream failed a batch item, add what the schema says was wrong with its arguments."""
        if call.outcome not in ("tool_error", "protocol_error") or call.via == "direct":
            return
        tool = call.target.tool if call.target else None
        written = {name: value for name, value in call.arguments.items() if tool and name not in tool.fixed}
        if not (hint := tool and schema_hint(tool, written)):
            return
        if isinstance(call.error, RpcError):
            call.error.message += f" {hint}"
        else:
            notice = {**text_block(hint), "_meta": {NOTICE_KEY: True}}
            call.result = {**call.result, "content": [*list_in(call.result, "content"), notice]}

    async def _fill(self, call: Call) -> None:
        assert call.fill_arguments
        call.params["arguments"], call.fill_arguments = await call.fill_arguments(), None


class DecodeArguments(Step):
    """Decodes the arguments that a large request left encoded, if anything but the upstream reads them."""

    def applies(self, call: Call, target: Target) -> bool:
        config, tool = target.view.config, target.tool
        return bool(
            tool and (tool.marks or guards_of(config, tool) or config.upstreams[target.upstream].openapi)
        )

    async def run(self, call: Call, target: Target) -> None:
        account, arguments = call.caller.context.account, call.params.get("arguments")
        if type(arguments) is dict and (size := encoded_size(arguments)):
            try:
                await account.take(DECODED_GROWTH * size)
                call.params["arguments"] = await account.run(size, decoded, arguments)
            except MemoryError as error:
                raise Refused(f"Tool [{target.label}] was not run: to read its arguments, {error}.") from None


class Limits(Step):
    """Counts the call against the rate and concurrency limits of its caller and of its upstream."""

    refusal = "limit"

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
        name = target.label if call.method in (TOOL, PROMPT) else ""
        attributes = {"toolway.upstream": target.upstream, **self._tracer.about_request(call.method, name)}
        if not call.builtin:
            instance = target.view.instances[target.upstream]
            attributes |= self._tracer.about_server(instance.settings.url, instance.version)
        if "batch" in call.audit:
            attributes["toolway.batch"] = call.audit["batch"]
        call.span, call.params["_meta"] = self._tracer.start(
            f"{call.method} {name}", attributes, meta, headers
        )

    def finish(self, call: Call) -> None:
        if call.span and call.target and self._tracer:
            answered = call.outcome == "protocol_error"
            code = call.error.code if answered and isinstance(call.error, RpcError) else None
            self._tracer.end(call.span, call.outcome, code)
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

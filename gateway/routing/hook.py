"""The steps that ask the `hook` about a call and about its result. Whatever goes wrong, nothing passes."""

import secrets
from functools import partial

import structlog

from gateway.access.webhooks import WebhookFailed, Webhooks
from gateway.protocol.codec import Json, MalformedJson, deeper_than, parse
from gateway.protocol.errors import REFUSED, Refused, RpcError
from gateway.protocol.messages import MAX_DEPTH, is_error, tool_error
from gateway.routing import lookup
from gateway.routing.call import PROMPT, RESOURCE, TOOL, Call, Step, Target, Wait
from gateway.telemetry.redaction import redact_value

log = structlog.get_logger()

MAX_REASON_CHARACTERS = 1000
_LIST_IN_A_RESULT = {TOOL: "content", PROMPT: "messages", RESOURCE: "contents"}


class _Denied(Exception):
    """The message ends a sentence to the caller, and ``reason`` goes to the audit log."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message)
        self.reason = reason


class _HookStep(Step):
    """What both stages share: the request to the hook, and the reading of its answer."""

    stage: str

    def __init__(self, webhooks: Webhooks) -> None:
        self._webhooks = webhooks

    def applies(self, call: Call, target: Target) -> bool:
        hook = target.view.config.hook
        return bool(
            hook and self.stage in hook.stages and not call.builtin and call.method in _LIST_IN_A_RESULT
        )

    async def _ask(self, call: Call, target: Target, replaceable: str, **more: object) -> Json | None:
        """Return the hook's replacement, or None if it allows. Raises ``_Denied`` otherwise."""
        config = target.view.config
        assert config.hook
        body = {
            "stage": self.stage,
            "id": call.audit.setdefault("hook_id", secrets.token_hex(8)),
            "caller": call.caller.context.as_json(),
            "upstream": target.upstream,
            "method": call.method,
            "name": target.original,
            "arguments": call.arguments,
            **more,
        }
        try:
            limit = config.upstreams[target.upstream].max_message_bytes
            text = await self._webhooks.post(config.hook, body, limit)
            answer = None if deeper_than(MAX_DEPTH, text) else parse(text)
            action = answer.get("action") if type(answer) is dict else None
            if answer and action == "deny":
                said = str(answer.get("reason") or "")[:MAX_REASON_CHARACTERS]
                raise _Denied(f"the gateway's hook denied it. {said}".strip(), "hook")
            if action == "allow":
                return None
            if answer and action == "replace" and self._fits(call, replacement := answer.get(replaceable)):
                call.audit[f"{replaceable}_replaced"] = True
                return dict(replacement)
            raise WebhookFailed(f"its answer is not `allow`, `deny`, or `replace` with valid `{replaceable}`")
        except (WebhookFailed, MalformedJson) as error:
            problem = "its answer is not JSON" if isinstance(error, MalformedJson) else str(error)
            log.warning("hook.failed", stage=self.stage, reason=problem)
            raise _Denied("the gateway's hook, which must check it, failed.", "hook_error") from None

    def _fits(self, call: Call, replacement: object) -> bool:
        raise NotImplementedError


class HookBefore(_HookStep):
    """Lets the hook deny a call or replace its arguments.

    It is asked as a wait, so that replaced arguments pass the check, the fixed arguments and the guards.
    """

    stage, refusal = "before", "hook"

    async def run(self, call: Call, target: Target) -> Wait | None:
        asked = call.agreed.get("hook") == target.view.config.hook
        return None if asked else partial(self._ask_once, call, target)

    async def _ask_once(self, call: Call, target: Target) -> None:
        try:
            if (arguments := await self._ask(call, target, "arguments")) is not None:
                call.params["arguments"] = arguments
        except _Denied as denied:
            raise Refused(f"{lookup.subject(call)} was not run: {denied}", reason=denied.reason) from None
        call.agreed["hook"] = target.view.config.hook

    def _fits(self, call: Call, replacement: object) -> bool:
        return type(replacement) is dict and call.method != RESOURCE


class HookAfter(_HookStep):
    """Lets the hook withhold or replace a result, before a select, a script or the store has seen it."""

    stage = "after"

    async def run(self, call: Call, target: Target) -> None:
        # A failure often quotes the upstream's credentials, which are not the hook's business.
        shown = redact_value(call.result) if is_error(call.result) else call.result
        try:
            if (result := await self._ask(call, target, "result", result=shown)) is not None:
                call.result = result
        except _Denied as denied:
            message = f"{lookup.subject(call)} ran, so do not repeat it, but its result is withheld: {denied}"
            call.audit["reason"], call.result = denied.reason, tool_error(message)
            if call.method != TOOL:
                raise RpcError(REFUSED, message) from None

    def _fits(self, call: Call, replacement: object) -> bool:
        return type(replacement) is dict and type(replacement.get(_LIST_IN_A_RESULT[call.method])) is list

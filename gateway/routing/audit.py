"""The last step of every call, which records it."""

import itertools
import secrets
import time

from gateway.protocol.codec import clip, encode
from gateway.protocol.errors import RpcError
from gateway.protocol.messages import list_in
from gateway.routing import lookup
from gateway.routing.call import RESOURCE, TOOL, Call, Step
from gateway.routing.runtime import Current
from gateway.telemetry.activity import Activity
from gateway.telemetry.redaction import redact, redact_json

MAX_ARGUMENT_BYTES = 16_384
MAX_ERROR_BYTES = 300

_THIS_PROCESS, _batches = secrets.token_hex(4), itertools.count(1)


def new_batch_id() -> str:
    """An id that the calls of one batch or script share, and that no other replica or run gives out."""
    return f"{_THIS_PROCESS}-{next(_batches)}"


class Audit(Step):
    """Records one event for each call that has ended, whether it ran or was refused."""

    def __init__(self, current: Current, activity: Activity) -> None:
        self._current, self._activity = current, activity

    def finish(self, call: Call) -> None:
        if call.outcome is None:
            return
        if target := call.target:
            upstream, name = target.upstream, target.label
            if not call.builtin and target.view.config.upstreams[upstream].audit_arguments:
                call.audit["arguments"] = _recorded_arguments(call)
        else:
            upstream = call.error.upstream if isinstance(call.error, lookup.NotListedYet) else ""
            name = lookup.requested_name(call)
            if call.audit.get("reason") == "not_found" and call.method == TOOL and self._is_published(name):
                call.audit["reason"] = "policy"  # The caller is told only that there is no such tool.
        context, seconds = call.caller.context, time.perf_counter() - call.started
        if context.identity.signed_in:
            call.audit["who"] = context.identity.display_name
        self._activity.record(
            context.identity.name,
            context.endpoint,
            upstream,
            call.method,
            name[:100],
            call.outcome,
            seconds,
            call.audit,
            "" if call.outcome == "ok" else _error_text(call),
        )

    def _is_published(self, name: str) -> bool:
        listings = (instance.listing for instance in self._current.runtime.pool.instances())
        likely = (listing for listing in listings if listing and name.startswith(listing.prefix))
        return any(tool.name == name for listing in likely for tool in listing.tools)


def _error_text(call: Call) -> str:
    if call.outcome == "tool_error":
        blocks = (block for block in list_in(call.result, "content") if type(block) is dict)
        text = next((block["text"] for block in blocks if type(block.get("text")) is str), "")
    else:
        text = call.error.message if isinstance(call.error, RpcError) else ""
    return clip(redact(text[:MAX_ARGUMENT_BYTES]), MAX_ERROR_BYTES)


def _recorded_arguments(call: Call) -> str:
    """They are recorded as JSON text, so that no caller can add fields to a log's index."""
    arguments = {"uri": call.params.get("uri")} if call.method == RESOURCE else call.params.get("arguments")
    text = encode(arguments or {}).decode()
    # It is cut after redaction, since half of a secret would not be recognised.
    return clip(redact_json(text[: 4 * MAX_ARGUMENT_BYTES]), MAX_ARGUMENT_BYTES)

"""Asking the user before a tool runs."""

import json
from functools import partial

import structlog

from gateway.catalog.tools import Tool
from gateway.protocol.codec import Json, digest, encode, parse
from gateway.protocol.errors import CannotAsk, Refused, RpcError, StoreError
from gateway.protocol.messages import object_in
from gateway.protocol.questions import ELICIT, check_askable
from gateway.routing.call import Call, Step, Target, Wait
from gateway.routing.runtime import Current

log = structlog.get_logger()

# A client may show only the start of a longer question, so that start says how much there is.
_SEEN_AT_A_GLANCE = 500
_ONCE_OR_ALWAYS = {
    "allow": {
        "type": "string",
        "title": "Allow",
        "description": "This tool can delete or overwrite data. With always, you are not asked again.",
        "enum": ["once", "always"],
        "default": "once",
    }
}
_FOR_UNATTENDED_CLIENTS = (
    " The gateway asks because the tool is destructive. For a client that runs unattended,"
    " an administrator can set `confirm_destructive: false`."
)


class Confirm(Step):
    """Asks the user before each call of a tool that is listed under ``confirm``."""

    refusal = "not_confirmed"

    def applies(self, call: Call, target: Target) -> bool:
        return bool(target.tool and target.tool.confirm)

    async def run(self, call: Call, target: Target) -> Wait | None:
        return None if call.confirmed else partial(ask_to_confirm, call, target.label)


class ConfirmDestructive(Step):
    """Asks before a catalog tool that calls itself destructive, unless the user has answered "always".

    A client asks before each tool that is new to it, but it sees every catalog tool as ``execute_tools``.
    This step gives that question back. It adds none that the client would not have asked, so it lets a
    call pass if the client cannot ask, or if the client named the tool itself.
    """

    refusal = "not_confirmed"

    def __init__(self, current: Current) -> None:
        self._current = current

    def applies(self, call: Call, target: Target) -> bool:
        if not (target.tool and target.tool.destructive):
            return False
        config = target.view.config
        own_setting = config.upstreams[target.upstream].confirm_destructive
        return config.confirm_destructive if own_setting is None else own_setting

    async def run(self, call: Call, target: Target) -> Wait | None:
        assert target.tool
        if call.confirmed or call.via == "direct" or not _can_ask(call):
            return None
        always_allowed = self._current.runtime.always_allowed
        try:
            if await always_allowed.get(_note_name(call, target.tool)) == _fingerprint(target.tool):
                return None
        except StoreError as error:  # Without the note, the user is asked again.
            log.warning("confirm.not_remembered", reason=str(error))
        return partial(self._ask, call, target.tool)

    async def _ask(self, call: Call, tool: Tool) -> None:
        try:
            choices = await _ask_with_choices(call, tool.name, _ONCE_OR_ALWAYS)
        except Refused as refusal:
            refusal.message += _FOR_UNATTENDED_CLIENTS
            raise
        if choices.get("allow") == "always":
            try:
                await self._current.runtime.always_allowed.put(_note_name(call, tool), _fingerprint(tool))
            except StoreError as error:  # The answer still covers this call.
                log.warning("confirm.not_remembered", reason=str(error))


async def ask_to_confirm(call: Call, name: str) -> None:
    """Show the user the call, and raise ``Refused`` unless they accept it."""
    await _ask_with_choices(call, name, {})


async def _ask_with_choices(call: Call, name: str, choices: Json) -> Json:
    """``choices`` are the fields of a form to show with the question. Their values are returned."""
    message = _confirmation_message(name, call.params.get("arguments"))
    question = {"message": message, "requestedSchema": {"type": "object", "properties": choices}}
    try:
        answer = await call.caller.ask(ELICIT, question)
    except CannotAsk:
        message = f"Tool [{name}] needs the user's confirmation, and this client cannot ask for it."
        raise Refused(message, reason="cannot_ask") from None
    except RpcError as error:
        raise Refused(f"Tool [{name}] was not run, since it was not confirmed: {error.message}") from None
    if answer.get("action") != "accept":
        raise Refused(f"Tool [{name}] was not run: the user declined.", reason="declined")
    call.confirmed, call.audit["confirmed_by"] = True, call.caller.context.identity.name
    return object_in(answer, "content")


def _can_ask(call: Call) -> bool:
    try:
        check_askable(call.caller.capabilities, ELICIT, {})
    except CannotAsk:
        return False
    return True


def _note_name(call: Call, tool: Tool) -> tuple[str, ...]:
    return call.caller.context.identity.id, tool.upstream, tool.original


def _fingerprint(tool: Tool) -> bytes:
    """Keys are sorted, because some servers write them in another order after each start."""
    return digest(json.dumps(parse(encode(tool.definition)), sort_keys=True, default=repr)).encode()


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

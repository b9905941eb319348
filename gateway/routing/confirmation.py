"""Asking the user before a tool in ``confirm`` runs."""

import json

from gateway.protocol.caller import Caller
from gateway.protocol.codec import encode
from gateway.protocol.errors import CannotAsk, Refused, RpcError
from gateway.protocol.questions import ELICIT

# A client may show only the start of a longer question, so that start says how much there is.
_SEEN_AT_A_GLANCE = 500


async def confirm(caller: Caller, name: str, arguments: object) -> None:
    """Raises ``Refused`` unless the user says yes."""
    question = {"message": _message(name, arguments), "requestedSchema": {"type": "object", "properties": {}}}
    try:
        answer = await caller.ask(ELICIT, question)
    except CannotAsk:
        raise Refused(
            f"Tool [{name}] needs the user's confirmation, and this client cannot ask for it."
        ) from None
    except RpcError as error:
        raise Refused(f"Tool [{name}] was not run, since it was not confirmed: {error.message}") from None
    if answer.get("action") != "accept":
        raise Refused(f"Tool [{name}] was not run: the user declined.")


def _message(name: str, arguments: object) -> str:
    """All of the arguments, shortest first, so that a long one cannot push the others out of sight."""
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

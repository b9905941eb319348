"""Reads a large request in a worker, and keeps its bulk encoded.

Millions of Python objects would stall the event loop whenever it encoded, walked or freed them. So in a
request of very many values, each long list or object among a tool's arguments stays ``Raw``. A step that must
see inside it decodes it again.
"""

from collections.abc import Iterator
from typing import Any

from msgspec import Raw

from gateway.catalog.names import EXECUTE_TOOLS, READ_TOOLS
from gateway.protocol.codec import Json, encode
from gateway.protocol.errors import BadRequest
from gateway.protocol.messages import Message, list_in, object_in, read_messages

MANY_VALUES = 100_000
MAX_DECODED_VALUES = 1_000_000
BYTES_PER_VALUE = 100  # About what Python takes for one, with its share of the container.
_LONG_ARGUMENT_BYTES = 4096


def read_large_messages(data: bytes) -> tuple[Message | list[Message], int]:
    """Also return the memory that the decoded values take."""
    received, values = read_messages(data), data.count(b",")
    if values > MANY_VALUES:
        messages = received if isinstance(received, list) else [received]
        for arguments in _tools_arguments(messages):
            for name, value in arguments.items():
                is_long = type(value) in (list, dict) and len(text := encode(value)) > _LONG_ARGUMENT_BYTES
                if is_long and b'"$result"' not in text:  # A batch has to find its references.
                    arguments[name] = Raw(text)
        values = sum(_count([each.params, each.error]) for each in messages)
    if values > MAX_DECODED_VALUES:
        message = (
            f"The request has more than {MAX_DECODED_VALUES} values besides its tools' lists and objects."
        )
        raise BadRequest(message, status=413)
    return received, values * BYTES_PER_VALUE


def _tools_arguments(messages: list[Message]) -> Iterator[Json]:
    for message in messages:
        if message.method == "tools/call" and message.params:
            arguments = object_in(message.params, "arguments")
            if message.params.get("name") in (EXECUTE_TOOLS, READ_TOOLS):
                calls = (each for each in list_in(arguments, "calls") if type(each) is dict)
                yield from (object_in(each, "arguments") for each in calls)
            else:
                yield arguments


def _count(value: Any) -> int:
    if type(value) is dict:
        return 1 + sum(map(_count, value.values()))
    return 1 + sum(map(_count, value)) if type(value) is list else 1

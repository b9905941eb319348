"""``select``: JMESPath on a result's data, within a budget of time and size."""

import asyncio
import time
from contextlib import suppress
from functools import lru_cache
from typing import Any

import jmespath
from jmespath import functions, visitor
from jmespath.exceptions import JMESPathError, JMESPathTypeError

from gateway.protocol.codec import MalformedJson, encode, parse

MAX_LENGTH = 2048
# An expression may use this much, plus a share in proportion to its data.
BASE_SECONDS, BYTES_A_SECOND = 0.5, 2 * 2**20
BASE_SIZE, GROWTH = 2**20, 8

_BUILDERS = {"multi_select_list", "multi_select_dict", "function_expression", "literal"}
_GATHERERS = {"projection", "value_projection", "filter_projection"}
_COSTLY = {"function_expression", "comparator", "flatten"}
_TOO_LARGE = "builds a value far larger than its data"


class SelectError(Exception):
    """The message is written to follow "the select"."""


class _Functions(functions.Functions):
    def __init__(self, max_size: int) -> None:
        self._max_size = max_size

    @functions.signature({"types": ["string"]}, {"types": ["string"]})
    def _func_split(self, text: str, separator: str) -> list[str]:
        return text.split(separator) if separator else list(text)

    @functions.signature({"types": ["string"]}, {"types": ["array-string"]})
    def _func_join(self, separator: str, texts: list[str]) -> str:
        if len(separator) * len(texts) > self._max_size:
            raise SelectError(_TOO_LARGE)
        return separator.join(texts)

    @functions.signature({"types": []})
    def _func_to_string(self, value: Any) -> str:
        return value if isinstance(value, str) else encode(value).decode()


class _Interpreter(visitor.TreeInterpreter):
    """``[@,@]`` doubles a value at no cost, so what a step builds is measured as it would be written."""

    def __init__(self, data_size: int) -> None:
        self._max_size = BASE_SIZE + GROWTH * data_size
        self._deadline = time.thread_time() + BASE_SECONDS + data_size / BYTES_A_SECOND
        self._sizes: dict[int, tuple[int, Any]] = {}
        self._steps = self._allocated = 0
        self._has_built = False
        super().__init__(jmespath.Options(custom_functions=_Functions(self._max_size)))

    def visit(self, node: Any, value: Any) -> Any:
        self._steps += 1
        kind = node["type"]
        if (kind in _COSTLY or not self._steps % 64) and time.thread_time() > self._deadline:
            raise SelectError("takes too long")
        result = super().visit(node, value)
        if kind in _BUILDERS or (self._has_built and kind in _GATHERERS):
            self._has_built = True
            if kind == "function_expression" and type(result) in (str, list):
                self._allocated += len(result)
            if max(self._size(result), self._allocated // GROWTH) > self._max_size:
                raise SelectError(_TOO_LARGE)
        return result

    def _size(self, value: Any) -> int:
        if type(value) is str:
            return len(value) + 1
        if type(value) is not list and type(value) is not dict:
            return 1
        if id(value) not in self._sizes:
            parts = [*value, *value.values()] if isinstance(value, dict) else value
            self._sizes[id(value)] = (
                1 + sum(map(self._size, parts)),
                value,
            )  # Kept, so its id is not reused.
        return self._sizes[id(value)][0]


@lru_cache(maxsize=256)
def compile_select(expression: str) -> Any:
    if len(expression) > MAX_LENGTH:
        raise SelectError(f"is longer than {MAX_LENGTH} characters")
    try:
        return jmespath.compile(expression).parsed
    except (ValueError, RecursionError) as error:
        raise SelectError(f"is not valid JMESPath: {' '.join(str(error).split())[:200]}") from None


def parsed(data: Any) -> Any:
    """The object or array that a string holds, if it holds one."""
    if type(data) is str and (text := data.lstrip("\ufeff \t\r\n"))[:1] in ("{", "["):
        with suppress(MalformedJson):
            return parse(text)
    return data


async def select(expression: str, data: Any) -> Any:
    return await asyncio.to_thread(_select, expression, data)


def _select(expression: str, data: Any) -> Any:
    try:
        interpreter = _Interpreter(len(data if type(data) is str else encode(data)))
        selection = interpreter.visit(compile_select(expression), parsed(data))
        encode(selection)  # An expression reference, such as `&name`, is no value.
    except JMESPathTypeError as error:  # Its own message quotes the whole value.
        wanted = " or ".join(error.expected_types)
        raise SelectError(
            f"failed: {error.function_name}() needs {wanted}, and got {error.actual_type}"
        ) from None
    except (JMESPathError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
        raise SelectError(f"failed: {str(error)[:200]}") from None
    if selection is None:
        raise SelectError("matched nothing")
    return selection

"""Choosing data from results: ``select`` (JMESPath, within a budget), and ``$result`` references."""

import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

import jmespath
from jmespath import functions, visitor
from jmespath.exceptions import JMESPathError, JMESPathTypeError

from gateway.metatools.results import Result
from gateway.protocol.codec import Json, MalformedJson, deeper_than, encode, parse
from gateway.protocol.messages import MAX_DEPTH

MAX_SELECT_LENGTH = 2048

_BUILDERS = {"multi_select_list", "multi_select_dict", "function_expression"}
_GATHERERS = {"projection", "value_projection", "filter_projection"}
_COSTLY = {"function_expression", "comparator", "flatten"}
_NUMERIC = {"abs", "avg", "ceil", "floor", "max", "min", "sort", "sum", "to_number", "type"}
_TOO_LARGE = "builds a value far larger than its data"

RESULT_KEY = "$result"
MAX_REFERENCES = 1000
MAX_REFERENCED_BYTES = 64 * 2**20

_CONTAINERS = (dict, list)


class SelectError(Exception):
    """The message is written to follow "the select"."""


class _Functions(functions.Functions):
    """Adds ``split``, and the numbers that are kept as ``Decimal`` because a float would round them."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size

    def call_function(self, function_name: str, resolved_args: Any) -> Any:
        if function_name in _NUMERIC:
            resolved_args = [
                [_rounded(item) for item in each] if type(each) is list else _rounded(each)
                for each in resolved_args
            ]
        return super().call_function(function_name, resolved_args)

    def _convert_to_jmespath_type(self, pyobject: str) -> str:
        return "number" if pyobject == "Decimal" else functions.TYPES_MAP.get(pyobject, "unknown")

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


def _rounded(value: Any) -> Any:
    return float(value) if type(value) is Decimal else value


class _Interpreter(visitor.TreeInterpreter):
    """``[@,@]`` doubles a value at no cost, so what a step builds is measured as it would be written."""

    def __init__(self, data_size: int) -> None:
        self._deadline = time.thread_time() + min(0.5 + 3 * data_size / 2**20, 30)
        self._max_size = 2**20 + 8 * data_size  # Of one value.
        self._items_left = 2**18 + 2 * data_size  # In all values together, which is what takes memory.
        self._sizes: dict[int, tuple[int, Any]] = {}  # With the value, so that its id is not reused.
        self._steps = 0
        super().__init__(jmespath.Options(custom_functions=_Functions(self._max_size)))

    def visit(self, node: Any, value: Any) -> Any:
        self._steps += 1
        kind = node["type"]
        if (kind in _COSTLY or not self._steps % 64) and time.thread_time() > self._deadline:
            raise SelectError("takes too long")
        result = super().visit(node, value)
        if kind in _BUILDERS or kind in _GATHERERS:
            if type(result) is str:
                self._items_left -= len(result) // 8
            if self._size(result) > self._max_size or self._items_left < 0:
                raise SelectError(_TOO_LARGE)
        return result

    def _size(self, value: Any) -> int:
        if type(value) is str:
            return len(value) + 1
        if type(value) is not list and type(value) is not dict:
            return 1
        if id(value) not in self._sizes:
            self._items_left -= len(value)
            parts = [*value, *value.values()] if isinstance(value, dict) else value
            self._sizes[id(value)] = (1 + sum(map(self._size, parts)), value)
        return self._sizes[id(value)][0]


class Selector:
    """Selections from some data, which is parsed once, under one budget. All of it belongs in one thread."""

    def __init__(self, sources: Collection[Any]) -> None:
        size = sum(len(data if type(data) is str else encode(data)) for data in sources)
        self._parsed = {id(data): parsed(data) for data in sources}
        self._interpreter = _Interpreter(size)

    def select(self, expression: str, data: Any) -> Any:
        """``data`` is one of the sources."""
        try:
            selection = self._interpreter.visit(compile_select(expression), self._parsed[id(data)])
            text = encode(selection)  # An expression reference, such as `&name`, is no value.
        except JMESPathTypeError as error:  # Its own message quotes the whole value.
            wanted = " or ".join(error.expected_types)
            raise SelectError(
                f"failed: {error.function_name}() needs {wanted}, and got {error.actual_type}"
            ) from None
        except (JMESPathError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
            raise SelectError(f"failed: {str(error)[:200]}") from None
        if text == b"null":
            raise SelectError("matched nothing")
        return selection


@lru_cache(maxsize=256)
def compile_select(expression: str) -> Any:
    if len(expression) > MAX_SELECT_LENGTH:
        raise SelectError(f"is longer than {MAX_SELECT_LENGTH} characters")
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


def references_in(value: Json | list[Any]) -> list[Json]:
    if type(value) is dict and RESULT_KEY in value:
        return [value]
    found = []
    for each in value.values() if type(value) is dict else value:
        if isinstance(each, _CONTAINERS):
            found += references_in(each)
    return found


def check_references(references: list[Json], earlier_calls: int) -> None:
    """Raise ``ValueError`` unless each reference is well formed and names an earlier call."""
    if len(references) > MAX_REFERENCES:
        raise ValueError(f"more than {MAX_REFERENCES} references")
    for reference in references:
        index, expression = reference[RESULT_KEY], reference.get("select")
        if reference.keys() - {RESULT_KEY, "select"} or not isinstance(expression, str | None):
            raise ValueError(f'a reference is {{"{RESULT_KEY}":INDEX,"select"?:"JMESPATH"}}')
        if type(index) is not int or not 0 <= index < earlier_calls:
            raise ValueError(f"{RESULT_KEY} must be the index of an earlier call, counting from 0")


class BadReference(Exception):
    def __init__(self, index: int, problem: str) -> None:
        super().__init__(f"Its reference to call {index} {problem}.")
        self.index = index


def resolve(arguments: Json, references: list[Json], results: Sequence[Result]) -> Any:
    """A copy of ``arguments`` with each of its references replaced."""
    data = {}
    for index in {reference[RESULT_KEY] for reference in references}:
        try:
            data[index] = results[index].data()
        except MalformedJson as error:
            raise BadReference(index, f"cannot be read: {error}") from None
    selected = {reference[RESULT_KEY] for reference in references if reference.get("select")}
    selector = Selector([data[index] for index in selected])
    values, size = {}, 0
    for reference in references:
        index, expression = reference[RESULT_KEY], reference.get("select")
        try:
            value = selector.select(expression, data[index]) if expression else data[index]
        except SelectError as error:
            raise BadReference(index, f"has a select that {error}") from None
        if (size := size + len(text := encode(value))) > MAX_REFERENCED_BYTES:
            raise BadReference(index, f"takes the arguments past {MAX_REFERENCED_BYTES} bytes")
        if type(value) is not str and deeper_than(MAX_DEPTH, text):
            raise BadReference(index, f"is nested more than {MAX_DEPTH} deep")
        values[id(reference)] = value
    return _replaced(arguments, values)


def _replaced(value: Any, values: dict[int, Any]) -> Any:
    if type(value) is list:
        return [_replaced(item, values) for item in value]
    if type(value) is not dict:
        return value
    return (
        values[id(value)]
        if RESULT_KEY in value
        else {key: _replaced(each, values) for key, each in value.items()}
    )

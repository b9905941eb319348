"""``select``: JMESPath on a result's data, within a budget of time and memory."""

import re
import time
from collections.abc import Collection
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from itertools import islice
from typing import Any

import jmespath
from jmespath import functions, visitor
from jmespath.exceptions import JMESPathError, JMESPathTypeError

from gateway.metatools.results import Result, is_wrapper, parsed
from gateway.metatools.rows import Rows, with_lazy_rows
from gateway.protocol.account import LARGE
from gateway.protocol.codec import Json, MalformedJson, encode, parse

MAX_SELECT_LENGTH = 2048

_BUILDERS = {"multi_select_list", "multi_select_dict", "function_expression"}
_GATHERERS = {"projection", "value_projection", "filter_projection"}
_CHAINS = {"subexpression", "pipe", "index_expression", *_GATHERERS}  # Each part reads the one before.
_ON_BLOCKS = re.compile(r"\bcontent\s*\[")
_ESCAPE = re.compile(r"\\([nrt])")
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t"}
_COSTLY = {"function_expression", "comparator", "flatten"}
_NUMERIC = {"abs", "avg", "ceil", "floor", "max", "min", "sort", "sum", "to_number", "type"}
_TOO_LARGE = "builds a value far larger than its data"


class SelectError(Exception):
    """The message is written to follow "the select"."""


class _NoAnswer(Exception):
    """An expression gave nothing on one reading of a result, and may still fit another."""


class _Functions(functions.Functions):
    """Adds ``split`` and ``from_json``, and takes the numbers that are kept exact as ``Decimal``."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size

    def call_function(self, function_name: str, resolved_args: Any) -> Any:
        if function_name == "length" and resolved_args and type(resolved_args[0]) is Rows:
            return len(resolved_args[0])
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
        # JMESPath has no escapes in single quotes, yet '\n' plainly means a line break where there is one.
        meant = _ESCAPE.sub(lambda escape: _ESCAPED[escape[1]], separator)
        if meant != separator and (meant in text or separator not in text):
            separator = meant
        return text.split(separator) if separator else list(text)

    @functions.signature({"types": ["string"]}, {"types": ["array-string"]})
    def _func_join(self, separator: str, texts: list[str]) -> str:
        if len(separator) * len(texts) > self._max_size:
            raise SelectError(_TOO_LARGE)
        return separator.join(texts)

    @functions.signature({"types": ["string"]})
    def _func_from_json(self, text: str) -> Any:
        return parse(text.lstrip("\ufeff"))

    @functions.signature({"types": []})
    def _func_to_string(self, value: Any) -> str:
        return value if isinstance(value, str) else encode(value).decode()


_FUNCTIONS = sorted(_Functions.FUNCTION_TABLE)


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


class _Readings:
    """The values that a select on one result may be meant for.

    The first is the result's data. But a model writes its select from what it was shown, which may be a
    wrapper around the data, or the whole entry. The names that the expression starts from tell which.
    """

    def __init__(self, result: Result) -> None:
        self._result, data = result, result.data()
        self.size = len(data.source)
        self.is_empty = not data.source and not data.certain
        key, encoded = result.only_field() or ("", b"")
        self._wrapper: Json | None = None
        self._key = key
        if encoded.startswith(b'"') or is_wrapper(key, False):
            held = parse(encoded)
            self._wrapper, inner = {key: held}, parsed(held)
            self._values = [inner, self._wrapper]
            if inner is not held:
                self._values += [{key: inner}, held]
            self.data = inner if is_wrapper(key, type(held) is str) else self._wrapper
        else:
            self.data = parsed(data.value())
            self._values = [self.data]
            if result.structured is None and type(self.data) is not str:  # String functions get the text.
                self._values.append(data.source if type(data.source) is str else result.joined_text())

    def of(self, expression: str, tree: Any) -> list[Any]:
        """In order: the first that gives an answer counts."""
        if tree["type"] == "current":
            return [] if self.is_empty else [self.data]
        names = _root_names(tree)
        named = [value for value in self._values if type(value) is dict and not names.isdisjoint(value)]
        if "structuredContent" in names or ("content" in names and _ON_BLOCKS.search(expression)):
            structured = parse(self._result.structured or b"null")
            named.append({"content": self._result.blocks or None, "structuredContent": structured})
        return named or ([] if self.is_empty else self._values)

    def shared_key(self, tree: Any) -> str | None:
        """The wrapper's key, if the expression names it and the JSON text inside has the same key."""
        if self._wrapper is None or type(self._wrapper[self._key]) is not str:
            return None
        inner = self._values[0]
        return self._key if type(inner) is dict and self._key in _root_names(tree) & inner.keys() else None


class Selector:
    """Selections from some results, each parsed once, under one budget. It belongs in one thread."""

    def __init__(self, results: Collection[Result]) -> None:
        try:
            self._readings = {id(result): _Readings(result) for result in results}
        except MalformedJson as error:
            raise SelectError(f"cannot read the data: {error}") from None
        self._interpreter = _Interpreter(sum(each.size for each in self._readings.values()))

    def select(self, expression: str, result: Result) -> Any:
        """``result`` is one of those that the selector was made for."""
        tree, readings = compile_select(expression), self._readings[id(result)]
        values, shared_key = readings.of(expression, tree), readings.shared_key(tree)
        answers, problems = [], []
        for value in values[:2] if shared_key else values:
            try:
                answers.append(self._evaluate(tree, value))
            except _NoAnswer as error:
                problems.append(str(error))
            if answers and not shared_key:
                break
        if len(answers) > 1 and answers[0] != answers[1]:
            raise SelectError(
                f"is ambiguous: `{shared_key}` names both the JSON text and a key inside it. Start it with "
                f"from_json({shared_key}).{shared_key} for the key, or leave it out for the text"
            )
        if answers:
            return answers[0]
        problem = problems[0] if problems else "matched nothing"
        raise SelectError(problem + (how_to_choose(result) if readings.is_empty else ""))

    def _evaluate(self, tree: Any, value: Any) -> Any:
        try:
            selection = self._interpreter.visit(tree, value)
            text = encode(selection)  # An expression reference, such as `&name`, is no value.
        except JMESPathTypeError as error:  # Its own message quotes the whole value.
            wanted = " or ".join(error.expected_types)
            arrived = _described(error.current_value)
            raise _NoAnswer(f"failed: {error.function_name}() needs {wanted}, and got {arrived}") from None
        except (JMESPathError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
            raise _NoAnswer(f"failed: {str(error)[:200]}") from None
        if text == b"null":
            raise _NoAnswer("matched nothing")
        return selection


def _described(value: Any) -> str:
    """A value's kind, and enough of it to recognise it by."""
    if type(value) is dict:
        return (
            f"an object with the keys {', '.join(key[:40] for key in islice(value, 12))}" if value else "{}"
        )
    if type(value) is list:
        return f"an array of {len(value)}"
    if type(value) is str:
        return f"the string {encode(value[:60]).decode()}"
    if value is None:
        return "null, which is what a key that is not there gives"
    return f"{str(value).lower()[:60]}" if isinstance(value, int | float | Decimal) else "an expression"


def select_from(result: Result, expression: str) -> Result:
    """A result that holds one selection, and the notes that stood beside the data. Raises ``SelectError``."""
    selection = _select_row_by_row(result, expression) if result.size() > LARGE else None
    if selection is None:
        selection = Selector([result]).select(expression, result)
    return Result(result.name, result.notes(), encode(selection))


def _select_row_by_row(result: Result, expression: str) -> Any:
    """None if the select needs all of the data at once, or if its failure needs explaining."""
    tree, source = compile_select(expression), result.data().source
    is_wrapped_text = isinstance(source, str) and result.structured is not None  # It has several readings.
    if is_wrapped_text or (data := with_lazy_rows(tree, source)) is None:
        return None
    with suppress(JMESPathError, TypeError, ValueError, ArithmeticError, RecursionError):
        encode(selection := _Interpreter(len(source)).visit(tree, data))
        return selection
    return None


def holds(expression: str, value: Json) -> bool:
    """Whether a condition is true of a value, by JMESPath's rules of truth. Raises ``SelectError``."""
    negation = {"type": "not_expression", "children": [compile_select(expression)]}
    try:
        return not _Interpreter(len(encode(value))).visit(negation, value)
    except JMESPathTypeError as error:  # Its own message quotes the value, which may be a fixed argument.
        wanted = " or ".join(error.expected_types)
        raise SelectError(
            f"failed: {error.function_name}() needs {wanted}, and got {error.actual_type}"
        ) from None
    except (JMESPathError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
        raise SelectError(f"failed with {type(error).__name__}") from None


def how_to_choose(result: Result) -> str:
    choices = result.choices()
    return f". Choose a part with a select: {'; '.join(choices)}" if choices else ""


def starts_from(expression: str, name: str) -> bool:
    return name in _root_names(compile_select(expression))


def _root_names(node: Any) -> set[str]:
    """The keys that an expression looks up in the value that it is given."""
    kind, children = node["type"], node["children"]
    if kind == "field":
        return {node["value"]}
    if kind in ("expref", "slice"):
        return set()
    if kind in _CHAINS:
        children = [each for each in children if each["type"] != "current"][:1]
    return set().union(*map(_root_names, children))


@lru_cache(maxsize=256)
def compile_select(expression: str) -> Any:
    if len(expression) > MAX_SELECT_LENGTH:
        raise SelectError(f"is longer than {MAX_SELECT_LENGTH} characters")
    try:
        tree = jmespath.compile(expression).parsed
        unknown = [name for name in _function_names(tree) if name not in _FUNCTIONS]
    except (ValueError, RecursionError) as error:
        raise SelectError(
            f"is not valid JMESPath: {' '.join(str(error).split())[:200]}{_advice(expression)}"
        ) from None
    if unknown:
        raise SelectError(
            f"has the unknown function {unknown[0][:40]}(). The functions are {', '.join(_FUNCTIONS)}"
        )
    return tree


def _function_names(node: Any) -> list[str]:
    if type(node) is not dict:  # A slice's children are numbers.
        return []
    own = [node["value"]] if node["type"] == "function_expression" else []
    return own + [name for child in node["children"] for name in _function_names(child)]


def _advice(expression: str) -> str:
    """What to write in place of the habits that models bring from jq, JSONPath and SQL."""
    if expression.lstrip().startswith((".", "$")):
        return ". Start with the key itself, as in items[0].name"
    if re.search(r"[<>=]\s*(-?\d|true|false)", expression):
        return ". Write a number or a boolean in backticks, as in [?n > `3`]"
    return ""

"""``{"$result": 0, "select": "..."}``: an argument that is taken from an earlier result."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from gateway.metatools.results import Result, parsed
from gateway.metatools.select import SelectError, Selector, how_to_choose
from gateway.protocol.codec import Json, MalformedJson, deeper_than, encode
from gateway.protocol.messages import MAX_DEPTH

RESULT_KEY = "$result"
MAX_REFERENCES = 1000
MAX_SAVED_SOURCES = 8  # Each is read whole into memory.
MAX_REFERENCED_BYTES = 64 * 2**20

_CONTAINERS = (dict, list)
_SHAPES = (
    '{"$result":INDEX,"select"?:"JMESPATH"} or {"$result":"RESULT_ID","call"?:INDEX,"select"?:"JMESPATH"}'
)

# The index of an earlier call in the batch, or the id of a saved result and the index of a call in that.
Source = int | tuple[str, int | None]


def references_in(value: Json | list[Any]) -> list[Json]:
    if type(value) is dict and RESULT_KEY in value:
        return [value]
    found = []
    for each in value.values() if type(value) is dict else value:
        if isinstance(each, _CONTAINERS):
            found += references_in(each)
    return found


def check_references(references: list[Json], earlier_calls: int) -> None:
    """Raise ``ValueError`` unless each reference is well formed, and names an earlier call or a saved one."""
    if len(references) > MAX_REFERENCES:
        raise ValueError(f"more than {MAX_REFERENCES} references")
    for reference in references:
        source, call = reference[RESULT_KEY], reference.get("call")
        is_saved = type(source) is str and not source.isdecimal()
        keys = {RESULT_KEY, "select", "call"} if is_saved else {RESULT_KEY, "select"}
        if (
            reference.keys() - keys
            or not isinstance(reference.get("select"), str | None)
            or not isinstance(call, int | None)
        ):
            raise ValueError(f"a reference is {_SHAPES}")
        if not is_saved and (type(source) is not int or not 0 <= source < earlier_calls):
            raise ValueError(
                f"{RESULT_KEY} must be the index of an earlier call, counting from 0, or a resultId"
            )
    if len({source_of(each) for each in references if type(each[RESULT_KEY]) is str}) > MAX_SAVED_SOURCES:
        raise ValueError(f"its references name more than {MAX_SAVED_SOURCES} saved results")


def source_of(reference: Json) -> Source:
    source: int | str = reference[RESULT_KEY]
    return source if isinstance(source, int) else (source, reference.get("call"))


class BadReference(Exception):
    """A reference gave no value that could be sent."""

    def __init__(self, source: Source, problem: str) -> None:
        named = f"call {source}" if isinstance(source, int) else "a saved result"
        super().__init__(f"Its reference to {named} {problem}.")
        self.source = source


def resolve(arguments: Json, references: list[Json], results: Mapping[Source, Result]) -> Any:
    """A copy of ``arguments`` with each of its references replaced. Raises ``BadReference``."""
    selected_from = {source_of(each) for each in references if each.get("select")}
    selector = cache(lambda: Selector([results[source] for source in selected_from]))
    whole = cache(lambda source: _whole(source, results[source], as_object=RESULT_KEY in arguments))
    values, size = {}, 0
    for reference in references:
        source, expression = source_of(reference), reference.get("select")
        try:
            value = selector().select(expression, results[source]) if expression else whole(source)
        except SelectError as error:
            raise BadReference(source, f"has a select that {error}") from None
        except MalformedJson as error:
            raise BadReference(source, f"cannot be read: {error}") from None
        if (size := size + len(text := encode(value))) > MAX_REFERENCED_BYTES:
            raise BadReference(source, f"takes the arguments past {MAX_REFERENCED_BYTES} bytes")
        if type(value) is not str and deeper_than(MAX_DEPTH, text):
            raise BadReference(source, f"is nested more than {MAX_DEPTH} deep")
        values[id(reference)] = value
    return parsed(_replaced(arguments, values))


def _whole(source: Source, result: Result, as_object: bool) -> Any:
    """What a reference without a select stands for: all of the payload, and never a guess at it."""
    data = result.data()
    if result.is_error:
        raise BadReference(source, "names a call that failed")
    if not data.certain:
        choices = how_to_choose(result)
        raise BadReference(
            source,
            f"does not say which part of that result it means{choices}" if choices else "finds no data",
        )
    text = None if as_object else result.only_string()
    return data.value() if text is None else text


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

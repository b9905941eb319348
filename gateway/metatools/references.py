"""``{"$result": 0, "select": "..."}``: an argument that comes from an earlier call of the batch."""

from collections.abc import Sequence
from typing import Any

from gateway.metatools.results import Result
from gateway.metatools.select import SelectError, Selector
from gateway.protocol.codec import Json, MalformedJson, deeper_than, encode
from gateway.protocol.messages import MAX_DEPTH

KEY = "$result"
MAX_REFERENCES = 1000
MAX_REFERENCED_BYTES = 64 * 2**20

_CONTAINERS = (dict, list)


def references_in(value: Json | list[Any]) -> list[Json]:
    if type(value) is dict and KEY in value:
        return [value]
    found = []
    for each in value.values() if type(value) is dict else value:
        if isinstance(each, _CONTAINERS):
            found += references_in(each)
    return found


def check_references(references: list[Json], earlier_calls: int) -> None:
    """Raises ``ValueError``."""
    if len(references) > MAX_REFERENCES:
        raise ValueError(f"more than {MAX_REFERENCES} references")
    for reference in references:
        index, expression = reference[KEY], reference.get("select")
        if reference.keys() - {KEY, "select"} or not isinstance(expression, str | None):
            raise ValueError(f'a reference is {{"{KEY}":INDEX,"select"?:"JMESPATH"}}')
        if type(index) is not int or not 0 <= index < earlier_calls:
            raise ValueError(f"{KEY} must be the index of an earlier call, counting from 0")


class BadReference(Exception):
    def __init__(self, index: int, problem: str) -> None:
        super().__init__(f"Its reference to call {index} {problem}.")
        self.index = index


def resolve(arguments: Json, references: list[Json], results: Sequence[Result]) -> Any:
    """A copy of ``arguments`` with each of its references replaced."""
    data = {}
    for index in {reference[KEY] for reference in references}:
        try:
            data[index] = results[index].data()
        except MalformedJson as error:
            raise BadReference(index, f"cannot be read: {error}") from None
    selected = {reference[KEY] for reference in references if reference.get("select")}
    selector = Selector([data[index] for index in selected])
    values, size = {}, 0
    for reference in references:
        index, expression = reference[KEY], reference.get("select")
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
        values[id(value)] if KEY in value else {key: _replaced(each, values) for key, each in value.items()}
    )

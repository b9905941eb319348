"""What is checked before any call of a batch runs: its shape, its selects and the order of its references."""

from typing import Any, NamedTuple

from gateway.metatools.inputs import Batch, InvalidInput
from gateway.metatools.references import check_references, references_in
from gateway.metatools.select import SelectError, compile_select
from gateway.protocol.codec import Json

MAX_SELECT_CHARACTERS = 65_536  # Of a batch's different selects together.


class Step(NamedTuple):
    name: str
    arguments: Json
    select: str | None
    references: list[Json]  # Those in its arguments.


def plan(arguments: Any, max_calls: int) -> list[Step]:
    """Raises ``InvalidInput``."""
    steps, compiled, characters = [], set(), 0
    for index, call in enumerate(Batch.read(arguments, max_calls=max_calls).calls):
        references = list(references_in(call.arguments))
        try:
            check_references(references, index)
            for expression in [call.select, *(each.get("select") for each in references)]:
                if expression and expression not in compiled:
                    compile_select(expression)
                    compiled.add(expression)
                    if (characters := characters + len(expression)) > MAX_SELECT_CHARACTERS:
                        raise ValueError(f"the batch's selects pass {MAX_SELECT_CHARACTERS} characters")
        except SelectError as error:
            raise InvalidInput(f"calls.{index}: the select {error}", Batch.shape) from None
        except ValueError as error:
            raise InvalidInput(f"calls.{index}: {error}", Batch.shape) from None
        steps.append(Step(call.name, call.arguments or {}, call.select, references))
    return steps

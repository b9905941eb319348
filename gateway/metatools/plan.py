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
    steps: list[Step] = []
    compiled: set[str] = set()
    for call in Batch.read(arguments, max_calls=max_calls).calls:
        step = Step(call.name, call.arguments or {}, call.select, references_in(call.arguments or {}))
        try:
            if step.select or step.references:
                check_references(step.references, len(steps))
                _compile_selects(step, compiled)
        except SelectError as error:
            raise InvalidInput(f"calls.{len(steps)}: the select {error}", Batch.shape) from None
        except ValueError as error:
            raise InvalidInput(f"calls.{len(steps)}: {error}", Batch.shape) from None
        steps.append(step)
    return steps


def _compile_selects(step: Step, compiled: set[str]) -> None:
    expressions = filter(None, [step.select, *(each.get("select") for each in step.references)])
    new = [each for each in dict.fromkeys(expressions) if each not in compiled]
    compiled.update(new)
    if sum(map(len, compiled)) > MAX_SELECT_CHARACTERS:
        raise ValueError(f"the batch's selects pass {MAX_SELECT_CHARACTERS} characters")
    for expression in new:
        compile_select(expression)

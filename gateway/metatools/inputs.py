"""The meta-tools' input. What does not fit is refused with the right shape, and nothing runs."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo

from gateway.protocol.codec import MalformedJson, deeper_than, parse
from gateway.protocol.messages import MAX_DEPTH

DEFAULT_LIMIT, MAX_LIMIT = 10, 50
MAX_QUERY_LENGTH = 4096

_PROBLEMS = {"extra_forbidden": "unknown key", "missing": "is required", "model_type": "should be an object"}


class InvalidInput(Exception):
    def __init__(self, problem: str, shape: str) -> None:
        super().__init__(f"{problem}. Expected {shape}")
        self.problem, self.shape = problem, shape


def from_json_text(value: Any) -> Any:
    """Models often send an object or an array as JSON text."""
    if type(value) is not str:
        return value
    if deeper_than(MAX_DEPTH, value.encode()):
        raise ValueError(f"is nested more than {MAX_DEPTH} deep")
    try:
        return parse(value)
    except MalformedJson as error:
        raise ValueError(f"is text, and not valid JSON ({error})") from None


class _Input(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)
    shape: ClassVar[str]

    @classmethod
    def read(cls, arguments: Any, **limits: int) -> Self:
        if type(arguments) is dict and None in arguments.values():  # Strict clients send null for "absent".
            arguments = {key: value for key, value in arguments.items() if value is not None}
        try:
            return cls.model_validate({} if arguments is None else from_json_text(arguments), context=limits)
        except ValidationError as invalid:
            problems = [
                f"{'.'.join(map(str, error['loc']))[:60] or 'the input'}: "
                + _PROBLEMS.get(error["type"], error["msg"].removeprefix("Value error, "))
                for error in invalid.errors(include_input=False, include_url=False)[:3]
            ]
            raise InvalidInput("; ".join(problems), cls.shape) from None
        except ValueError as error:
            raise InvalidInput(f"the input {error}", cls.shape) from None


class Search(_Input):
    shape = "{query?, server?, limit?: 1-50, offset?, detail?: brief|full|all}"

    query: str = Field("", max_length=MAX_QUERY_LENGTH)
    server: str = ""
    limit: int = Field(DEFAULT_LIMIT, ge=1, le=MAX_LIMIT)
    offset: int = Field(0, ge=0, le=10**9)
    detail: Literal["brief", "full", "all"] = "full"


class Call(_Input):
    name: str = Field(min_length=1, max_length=1024)
    arguments: Annotated[dict[str, Any] | None, BeforeValidator(from_json_text)] = None
    select: str | None = None


def _few_enough(calls: Any, info: ValidationInfo) -> Any:
    """Counted before any is read, so that the refusal is quick."""
    if type(calls := from_json_text(calls)) is not list:
        return calls
    if info.context and len(calls) > (most := info.context["max_calls"]):
        raise ValueError(f"at most {most} in one batch, and this has {len(calls)}")
    return [from_json_text(call) for call in calls]


class Batch(_Input):
    shape = '{"calls":[{"name":"TOOL","arguments":{...},"select"?:"JMESPATH"}]}'

    calls: Annotated[list[Call], Field(min_length=1, fail_fast=True), BeforeValidator(_few_enough)]


class Reading(_Input):
    shape = '{"id":"RESULT_ID","call"?:INDEX,"offset"?:NUMBER,"find"?:"TEXT"}'

    id: str = Field(max_length=100)
    call: int | None = Field(None, ge=0)
    offset: int = Field(0, ge=0)
    find: str = Field("", max_length=MAX_QUERY_LENGTH)

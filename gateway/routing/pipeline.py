"""The one path that every call takes: direct calls, batch items, built-ins, prompts and resources."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar
from weakref import WeakKeyDictionary

from gateway.access.limits import Limiter
from gateway.catalog.tools import Tool
from gateway.metatools.batch import Arguments
from gateway.protocol.caller import Caller
from gateway.protocol.codec import Json
from gateway.protocol.errors import Refused, RpcError, Unavailable, UpstreamError
from gateway.protocol.messages import is_error
from gateway.routing import steps
from gateway.routing.call import TOOL, Call, Step, Target, Wait
from gateway.routing.resources import ResourceLinks
from gateway.routing.runtime import Current
from gateway.telemetry.activity import Activity, Outcome

if TYPE_CHECKING:
    from gateway.telemetry.traces import Tracer

T = TypeVar("T")


class Plan:
    """The methods of those steps that apply to one target, so that a step that is off costs nothing."""

    def __init__(self, chosen: list[Step]) -> None:
        self.run = [step.run for step in chosen if type(step).run is not Step.run]
        self.finish = [step.finish for step in chosen if type(step).finish is not Step.finish]


class Pipeline:
    """Takes a call through the steps, in order, until one of them fails or all have run.

    A person can take minutes to answer, and policy, pins and listings can change meanwhile. So a step that
    needs one returns a wait, and after it the call starts again from the top, under the config of that time.
    """

    def __init__(
        self,
        current: Current,
        links: ResourceLinks,
        limiter: Limiter,
        activity: Activity,
        tracer: "Tracer | None",
    ) -> None:
        self._resolver = steps.Resolver(current, links)  # It comes first, and finds the call's target.
        self._steps: list[Step] = [
            steps.Policy(),
            steps.Arguments(),
            steps.Confirm(),
            steps.Limits(limiter),
            steps.Trace(tracer),
            steps.Send(self._resolver),
            steps.PublishLinks(links),
            steps.Redact(),
            steps.Audit(activity),
        ]
        self._all_steps = Plan(self._steps)
        self._plans: WeakKeyDictionary[Tool, tuple[object, Plan]] = WeakKeyDictionary()

    async def run(self, call: Call) -> Any:
        """Return the call's result, or raise an error whose message is fit for the caller."""
        wait: Wait | None = None
        while call.outcome is None:
            plan, call.sent = self._all_steps, False
            try:
                if wait:
                    await wait()
                call.started = time.perf_counter()
                plan = self._plan(call, target := await self._resolver.resolve(call))
                for step in plan.run:
                    if wait := await step(call, target):
                        break
                else:
                    call.outcome = "tool_error" if call.sent and is_error(call.result) else "ok"
            except BaseException as error:  # noqa: BLE001 (it is raised below, once the steps have seen it)
                call.error, call.outcome = error, _outcome_of(error, call.sent)
            for finish in plan.finish:
                finish(call)
        if call.error:
            raise call.error
        return call.result

    def _plan(self, call: Call, target: Target) -> Plan:
        config, tool = target.view.config, target.tool
        if tool and (known := self._plans.get(tool)) and known[0] is config:
            return known[1]
        plan = Plan([step for step in self._steps if step.applies(call, target)])
        if tool:
            self._plans[tool] = config, plan
        return plan


def _outcome_of(error: BaseException, sent: bool) -> Outcome:
    if isinstance(error, asyncio.CancelledError):
        return "cancelled"
    if isinstance(error, Unavailable):
        return "unavailable"
    if isinstance(error, Refused) or not sent:
        return "refused"
    return (
        "protocol_error"
        if isinstance(error, RpcError) and not isinstance(error, UpstreamError)
        else "unknown"
    )


@dataclass(slots=True)
class PipelineToolbox:
    """Lets one batch make its calls. Each is resolved afresh, so a reload applies to the next one."""

    pipeline: Pipeline
    caller: Caller
    meta: Json
    via: Literal["execute_tools", "read_tools"]

    def call(self, name: str, arguments: Arguments, on_progress: Callable[[Json], None]) -> Awaitable[Json]:
        return self.pipeline.run(self._call(name, arguments, on_progress))

    def call_builtin(
        self, name: str, arguments: Arguments, run: Callable[[Json], Awaitable[T]]
    ) -> Awaitable[T]:
        return self.pipeline.run(self._call(name, arguments, self.caller.report_progress, run))

    def _call(
        self,
        name: str,
        arguments: Arguments,
        on_progress: Callable[[Json], None],
        builtin: Callable[[Json], Awaitable[Any]] | None = None,
    ) -> Call:
        fill, known = (arguments, {}) if callable(arguments) else (None, arguments)
        params = {"name": name, "arguments": known, "_meta": self.meta}
        return Call(self.caller, TOOL, params, on_progress, self.via, fill, builtin)

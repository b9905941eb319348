"""The one path that every call takes: direct calls, batch items, built-ins, prompts and resources."""

import asyncio
import time
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from gateway.access.approvals import Approvals
from gateway.access.limits import Limiter
from gateway.access.webhooks import Webhooks
from gateway.catalog.names import EXECUTE_TOOLS, READ_TOOLS
from gateway.catalog.tools import Tool
from gateway.protocol import errors
from gateway.protocol.codec import Json
from gateway.protocol.errors import CannotAsk, NotConnected, Refused, RpcError, Unavailable, UpstreamError
from gateway.protocol.messages import is_error, list_in
from gateway.protocol.questions import ELICIT
from gateway.routing import fixed, guards, hook, lookup, steps
from gateway.routing.audit import Audit
from gateway.routing.call import COMPLETION, PROMPT, TOOL, Call, Step, Target, Wait
from gateway.routing.confirm import Confirm, ConfirmDestructive
from gateway.routing.connecting import Connect
from gateway.routing.resources import ResourceLinks
from gateway.routing.runtime import Current
from gateway.tasks import all_of
from gateway.telemetry.activity import Activity, Outcome
from gateway.telemetry.redaction import redact, redact_value
from gateway.upstreams.backend import Request

if TYPE_CHECKING:
    from gateway.telemetry.traces import Tracer

BUILT_IN = "gateway"  # The upstream that the audit log names for the gateway's own tools.
MAX_PAGES_TO_VISIT = 10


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
        webhooks: Webhooks,
        approvals: Approvals,
        activity: Activity,
        tracer: "Tracer | None",
    ) -> None:
        self._current = current
        self._resolver = Resolver(current, links)  # It comes first, and finds the call's target.
        connect = Connect(current)
        self._audit = Audit(current, activity)
        self._steps: list[Step] = [
            Policy(),
            connect,
            fixed.DropFixedArguments(),
            steps.Arguments(),
            steps.DecodeArguments(),
            guards.CheckGuardedArguments(),
            fixed.AddFixedArguments(),
            hook.HookBefore(webhooks),
            guards.Guards(),
            Confirm(),
            ConfirmDestructive(current),
            guards.Approve(approvals),
            steps.Limits(limiter),
            steps.Trace(tracer),
            Send(self._resolver, connect),
            hook.HookAfter(webhooks),
            steps.PublishLinks(links),
            Redact(),
            self._audit,
        ]
        self._all_steps = Plan(self._steps)
        self._plans: WeakKeyDictionary[Tool, tuple[object, Plan]] = WeakKeyDictionary()

    async def run(self, call: Call) -> Any:
        """Return the call's result, or raise an error whose message is fit for the caller."""
        wait: Wait | None = None
        step: Any = None  # The `run` that was reached last, which is to blame for a refusal.
        while call.outcome is None:
            plan, call.sent = self._all_steps, False
            try:
                try:
                    if wait:
                        await wait()
                finally:  # A person's time is not the call's latency, however the wait ends.
                    call.started = time.perf_counter()
                step = None
                plan = self._plan(call, target := await self._resolver.resolve(call))
                for step in plan.run:
                    if wait := await step(call, target):
                        break
                else:
                    call.outcome = "tool_error" if call.sent and is_error(call.result) else "ok"
            except BaseException as error:  # noqa: BLE001 (it is raised below, once the steps have seen it)
                call.error, call.outcome = error, _outcome_of(error, call.sent)
                if call.outcome == "refused":
                    reason = error.reason if isinstance(error, Refused) else ""
                    call.audit["reason"] = reason or (step.__self__.refusal if step else "not_found")
            for finish in plan.finish:
                finish(call)
        if call.error:
            raise call.error
        return call.result

    def record_refusal(self, call: Call, fields: Json) -> None:
        """Audit a batch or a script that was refused as a whole, so that none of its calls came here."""
        call.audit, call.outcome, call.started = fields, "refused", time.perf_counter()
        self._audit.finish(call)

    async def check(self, call: Call) -> Target:
        """Resolve a script's call and apply the policy, without running it."""
        call.params["name"] = await lookup.published_name(self._current, call)
        await Policy().run(call, target := await self._resolver.resolve(call))
        return target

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


class Resolver:
    """Finds a call's target in the caller's catalog, where whatever their policy denies is absent."""

    def __init__(self, current: Current, links: ResourceLinks) -> None:
        self._current, self._links = current, links

    async def resolve(self, call: Call) -> Target:
        view, before = self._current.runtime.views.of(call.caller.context), call.target
        if call.builtin:
            target = Target(view, BUILT_IN, call.params["name"], call.params["name"])
        elif call.method != TOOL:
            target = await lookup.prompt_or_resource(self._current, self._links, call)
        elif (tool := view.catalog.tools.get(call.params["name"])) and (
            tool.exposed or (tool.searchable and call.via != "direct")
        ):
            target = Target(view, tool.upstream, tool.original, tool.name, tool)
        else:
            target = await lookup.missing_tool(self._current, call)
        if target.view.stand_ins and await target.view.start_own_instance(
            target.upstream, lookup.CALL_PATIENCE
        ):
            return await self.resolve(call)
        if (instance := target.view.instances.get(target.upstream)) and instance.listing_is_old:
            await lookup.relist(instance, call)
            return await self.resolve(call)
        # A reload may give a name to something else, and the user's answer was not about that.
        if before and (before.upstream, before.original) != (target.upstream, target.original):
            raise lookup.no_longer_available(call)
        call.target = target
        return target

    async def check_again(self, call: Call) -> None:
        """Repeat the checks in the middle of a call, after the user has answered the upstream's question."""
        await Policy().run(call, await self.resolve(call))


class Policy(Step):
    """Refuses a caller who has lost access, and a tool that may not be run in the way that was chosen."""

    async def run(self, call: Call, target: Target) -> None:
        if (tool := target.tool) and call.via != "direct":
            if tool.exposed:
                raise Refused(
                    f"Tool [{tool.name}] is listed on its own, not in the catalog: call it directly."
                )
            if call.via == READ_TOOLS and not tool.read_only:
                raise Refused(
                    f"Tool [{tool.name}] is not read-only, so {READ_TOOLS} does not run it; "
                    f"{EXECUTE_TOOLS} does."
                )
        if call.caller.stopped:
            raise Refused(f"{lookup.subject(call)} was not run: the client left, or lost its access.")


class Send(Step):
    """Runs the call: in the gateway if it is a built-in, and otherwise in the upstream, under its names."""

    refusal = "not_sent"

    def __init__(self, resolver: Resolver, connect: Connect) -> None:
        self._resolver, self._connect = resolver, connect

    async def run(self, call: Call, target: Target) -> Wait | None:
        if call.builtin:
            call.result = await call.builtin(call.params["arguments"])
            return None
        if call.method == COMPLETION:
            key = "name" if call.params["ref"].get("type") == "ref/prompt" else "uri"
            params = {**call.params, "ref": {**call.params["ref"], key: target.original}}
        else:
            params = {**call.params, "name" if call.method in (TOOL, PROMPT) else "uri": target.original}
            params.pop("task", None)  # The gateway offers no tasks of the legacy era.
        # If the client got the upstream's question as it is, its retry would be a new call to confirm.
        # A task's result cannot be a question at all.
        direct = call.via == "direct" and not (
            call.confirmed or call.may_wait_long or call.caller.takes_tasks
        )
        marks = target.tool.marks if target.tool else {}
        request = Request(
            call.method,
            params,
            call.caller,
            call.on_progress,
            marks,
            direct,
            partial(self._resolver.check_again, call),
            bool(target.tool and target.tool.needs_task),
        )
        call.sent = True
        try:
            call.result = await target.view.instances[target.upstream].call(request)
        except NotConnected as reason:  # The caller's own token has lapsed, or lacks a scope.
            return self._connect.ask(call, target, reason)
        except RpcError as error:
            # A legacy server may answer "visit these pages, then call again". Only legacy clients know that.
            if error.code != errors.URL_ELICITATION_REQUIRED or (direct and not call.caller.modern):
                raise
            return self._url_elicitation(call, target, error)
        return None

    def _url_elicitation(self, call: Call, target: Target, error: RpcError) -> Wait:
        """Return a wait that sends the user to the pages, once. If that fails, the refusal lists them."""
        asked = list_in(error.data if type(error.data) is dict else {}, "elicitations")
        pages = [page for page in asked if type(page) is dict][:MAX_PAGES_TO_VISIT]
        listed = " ".join(f"{page.get('message', '')} {page.get('url', '')}" for page in pages)
        message = f"{error.message} The user must first visit: {listed}"
        refusal = Refused(redact(message))
        if call.visited_pages or not pages:
            raise refusal

        async def visit() -> None:
            try:
                answers = await all_of(call.caller.ask(ELICIT, page) for page in pages)
            except CannotAsk:
                raise refusal from None
            if any(answer.get("action") != "accept" for answer in answers):
                raise refusal
            call.visited_pages = True

        return visit


class Redact(Step):
    """Hides secrets in an upstream's failure, which often quotes the request and the key that it was given.

    An upstream that gave no answer has only a reason, which is then put into a sentence about the call.
    """

    def finish(self, call: Call) -> None:
        if call.outcome == "ok" or not (call.sent and call.target):
            return
        error = call.error
        if call.outcome == "tool_error":
            call.result = {key: redact_value(value) for key, value in call.result.items()}
        elif isinstance(error, Unavailable):
            call.error = Unavailable(
                f"{lookup.subject(call)} is not available. "
                f"Its server [{call.target.upstream}] did not take the call: {redact(error.message)}."
            )
        elif isinstance(error, UpstreamError):
            call.error = type(error)(
                f"{lookup.subject(call)} gave no answer: {redact(error.message)}. "
                "Its outcome is unknown: it may have run."
            )
        elif isinstance(error, RpcError) and not isinstance(error, Refused):  # A refusal is our own text.
            error.message = redact(error.message)
            if error.code != errors.URL_ELICITATION_REQUIRED:  # The user needs those links whole.
                error.data = redact_value(error.data)

"""The steps that apply an upstream's `guards`: deny a call, have it confirmed, or have it approved."""

from functools import partial
from weakref import WeakKeyDictionary

from gateway.access.approvals import Approvals
from gateway.catalog.tools import Tool
from gateway.config import Config
from gateway.config.controls import Guard
from gateway.metatools.arguments import checked
from gateway.metatools.select import SelectError, holds
from gateway.protocol.codec import Json, digest, encode, parse
from gateway.protocol.errors import Refused, StoreError
from gateway.protocol.messages import object_in
from gateway.routing.call import Call, Step, Target, Wait
from gateway.routing.confirm import ask_to_confirm

# Conditions over more than this are evaluated in a thread, so that they hold up no other caller.
_INLINE_BYTES = 16_384

_declared: WeakKeyDictionary[Tool, frozenset[str]] = WeakKeyDictionary()


def guards_of(config: Config, tool: Tool | None) -> dict[int, Guard]:
    """The guards that apply to a tool, by their place in its upstream's list."""
    if tool is None:
        return {}
    guards = enumerate(config.upstreams[tool.upstream].guards)
    return {index: guard for index, guard in guards if tool.names.restricted_by(guard.tools)}


def may_need_approval(config: Config, tool: Tool | None) -> bool:
    return any(guard.then == "approve" for guard in guards_of(config, tool).values())


def may_need_confirmation(config: Config, tool: Tool | None) -> bool:
    return any(guard.then == "confirm" for guard in guards_of(config, tool).values())


class CheckGuardedArguments(Step):
    """Makes sure that a guard reads the arguments as the upstream will."""

    refusal = "invalid_arguments"

    def applies(self, call: Call, target: Target) -> bool:
        return any(guard.when for guard in guards_of(target.view.config, target.tool).values())

    async def run(self, call: Call, target: Target) -> None:
        tool = target.tool
        assert tool
        if call.via == "direct":  # A batch's have been checked, so "5" has become 5 where the schema says so.
            call.params["arguments"] = checked(tool, call.arguments)
        if (declared := _declared.get(tool)) is None:
            declared = _declared[tool] = frozenset(
                object_in(parse(tool.definition["inputSchema"]), "properties")
            )
        # A server that ignores the case of names would take `Path` for the `path` that a guard looks at.
        if undeclared := call.arguments.keys() - declared:
            spellings = {name.casefold(): name for name in declared}
            if wanted := next(filter(None, (spellings.get(name.casefold()) for name in undeclared)), None):
                raise Refused(f"Tool [{tool.name}] was not run: its argument is spelled `{wanted}`.")


class Guards(Step):
    """Evaluates every guard of a tool. A denial wins, then the user confirms, and then an admin approves.

    A confirmation or an approval holds for one call with exactly the arguments that the person saw. If a
    reload changes them meanwhile, the person is asked again.
    """

    refusal = "not_confirmed"

    def applies(self, call: Call, target: Target) -> bool:
        return bool(guards_of(target.view.config, target.tool))

    async def run(self, call: Call, target: Target) -> Wait | None:
        facts = {"arguments": call.arguments, "caller": call.caller.context.as_json()}
        evaluate = partial(_matching, guards_of(target.view.config, target.tool), facts, target.label)
        small = len(encode(call.arguments)) <= _INLINE_BYTES
        try:
            matched = evaluate() if small else await call.caller.context.account.in_thread(evaluate)
        except _Failed as failed:
            call.audit["guard"] = failed.index
            raise Refused(str(failed), reason="guard_error") from None
        first = {guard.then: index for index, guard in reversed(matched.items())}
        if first:
            call.audit["guard"] = next(
                first[then] for then in ("deny", "approve", "confirm") if then in first
            )
        if "deny" in first:
            why = matched[first["deny"]].message
            raise Refused(
                f"Tool [{target.label}] was not run: a guard denies this call. {why}".strip(), reason="guard"
            )
        call.needs_approval = matched[first["approve"]] if "approve" in first else None
        if "confirm" in first and call.agreed.get("confirm") != digest(call.arguments):
            return partial(self._confirm, call, target)
        return None

    async def _confirm(self, call: Call, target: Target) -> None:
        await ask_to_confirm(call, target.label)
        call.agreed["confirm"] = digest(call.arguments)


class Approve(Step):
    """Has the call wait for an administrator, if a guard asked for that."""

    refusal = "approval_unavailable"

    def __init__(self, approvals: Approvals) -> None:
        self._approvals = approvals

    def applies(self, call: Call, target: Target) -> bool:
        return may_need_approval(target.view.config, target.tool)

    async def run(self, call: Call, target: Target) -> Wait | None:
        call.may_wait_long = True
        if call.needs_approval and call.agreed.get("approve") != digest(call.arguments):
            return partial(self._approve, call, target, call.needs_approval)
        return None

    async def _approve(self, call: Call, target: Target, guard: Guard) -> None:
        config, name = target.view.config, target.label
        try:
            decision = await self._approvals.wait_for(
                call.caller, name, call.arguments, guard.message, config
            )
        except StoreError as error:
            message = f"Tool [{name}] was not run: it needs approval, which cannot be asked for. {error}"
            raise Refused(message) from None
        if decision is None:
            message = f"Tool [{name}] was not run: nobody approved it within {config.approvals.timeout:g} s."
            raise Refused(message, reason="approval_expired")
        if not decision.approved:
            call.audit["refused_by"] = decision.by
            message = f"Tool [{name}] was not run: an administrator refused it. {decision.note}"
            raise Refused(message.strip(), reason="approval_refused")
        call.agreed["approve"], call.audit["approved_by"] = digest(call.arguments), decision.by


class _Failed(Exception):
    """A guard's condition could not be evaluated."""

    def __init__(self, index: int, message: str) -> None:
        super().__init__(message)
        self.index = index


def _matching(guards: dict[int, Guard], facts: Json, name: str) -> dict[int, Guard]:
    matched = {}
    for index, guard in guards.items():
        try:
            if guard.when is None or holds(guard.when, facts):
                matched[index] = guard
        except SelectError as error:
            raise _Failed(index, f"Tool [{name}] was not run: a guard's condition {error}.") from None
    return matched

"""The step that sends a caller to connect their own account, and then lets the call carry on."""

import asyncio
import secrets
from functools import partial

from gateway.protocol.errors import NotConnected, Refused, RpcError
from gateway.protocol.questions import ELICIT
from gateway.routing import lookup
from gateway.routing.call import TOOL, Call, Step, Target, Wait
from gateway.routing.runtime import Current
from gateway.upstreams.personal_instance import PersonalInstance

_COMPLETE = "notifications/elicitation/complete"


class Connect(Step):
    """Holds back a call to a personal upstream until its caller has connected.

    Before that the upstream has listed no tools, so the target is only a guess from the name's prefix.
    Such a call never passes this step: it starts again, and is resolved and checked against the listing.
    """

    refusal = "not_sent"

    def __init__(self, current: Current) -> None:
        self._current = current

    def applies(self, call: Call, target: Target) -> bool:
        return not call.builtin and target.view.config.upstreams[target.upstream].needs_setup

    async def run(self, call: Call, target: Target) -> Wait | None:
        if reason := target.view.instances[target.upstream].not_connected:
            return self.ask(call, target, reason)
        if call.method == TOOL and target.tool is None:
            raise lookup.no_longer_available(call)
        return None

    def ask(self, call: Call, target: Target, reason: NotConnected) -> Wait:
        """Return a wait for the user, once. A call that still lacks access afterwards gets the link."""
        instance = target.view.instances[target.upstream]
        assert isinstance(instance, PersonalInstance)
        link = instance.personal.link(reason.scopes)
        need = "give their account more access" if reason.scopes else "connect their own account"
        refusal = Refused(
            f"{lookup.subject(call)} was not run. The user has to {need} for the server [{target.upstream}] "
            f"at {link} and then the call can be made again."
        )
        if call.asked_to_connect:
            raise refusal
        call.asked_to_connect = True
        return partial(self._wait, call, instance, link, refusal)

    async def _wait(self, call: Call, instance: PersonalInstance, link: str, refusal: Refused) -> None:
        caller, question_id = call.caller, secrets.token_urlsafe(12)
        message = f"Connect your own {instance.name} account to Toolway."
        question = {"mode": "url", "message": message, "url": link, "elicitationId": question_id}
        try:
            if (await caller.ask(ELICIT, question)).get("action") != "accept":
                raise refusal
            # Accepting only means that the page was opened.
            reason = f"The user has to finish at {link} before the server [{instance.name}] can be used."
            with caller.waiting_for(reason):
                async with asyncio.timeout(self._current.runtime.config.questions.timeout):
                    await self._until_connected(call, instance)
        except (RpcError, TimeoutError):
            raise refusal from None
        if not caller.modern:
            caller.notify(_COMPLETE, {"elicitationId": question_id})
        if call.target and call.method == TOOL and call.target.tool is None:
            call.target = None  # The guess binds nothing.

    async def _until_connected(self, call: Call, instance: PersonalInstance) -> None:
        """Each change replaces the instance. There may be several: a sign-in, and then a secret."""
        while True:
            await instance.ended.wait()
            view = await self._current.settled_view(
                call.caller.context, [instance.name], lookup.CALL_PATIENCE
            )
            successor = view.instances.get(instance.name)
            if not (isinstance(successor, PersonalInstance) and successor.not_connected):
                return
            instance = successor

"""The methods that belong to one era, and so are answered here and never reach the router."""

from collections.abc import Awaitable, Callable

from gateway.protocol import messages
from gateway.protocol.codec import Json
from gateway.protocol.errors import MISSING_CAPABILITY, InvalidParams, RpcError
from gateway.protocol.messages import (
    IDENTIFICATION,
    LIST_CHANGED,
    SUBSCRIPTION_KEY,
    TASKS,
    list_in,
    object_in,
)
from gateway.protocol.revisions import LEGACY, SUPPORTED
from gateway.routing.router import Router
from gateway.routing.subscriptions import Listeners
from gateway.server.caller import ClientCaller
from gateway.server.jobs import as_task
from gateway.server.sessions import Sessions, new_session

Method = Callable[[ClientCaller, Json], Awaitable[Json]]

LISTEN = "subscriptions/listen"


class EraMethods:
    """Handshakes, session settings, tasks and listening streams, in one table of methods for each era."""

    def __init__(self, router: Router, listeners: Listeners, sessions: Sessions) -> None:
        self._router, self._listeners = router, listeners
        self.modern: dict[str, Method] = {
            "server/discover": self._discover,
            LISTEN: self._listen,
            "tasks/get": _get_task,
            "tasks/update": _update_task,
            "tasks/cancel": _cancel_task,
        }
        self.legacy: dict[str, Method] = {
            "initialize": self._initialize,
            "ping": self._ping,
            "logging/setLevel": sessions.set_level,
            "resources/subscribe": sessions.subscribe,
            "resources/unsubscribe": sessions.unsubscribe,
        }

    async def _initialize(self, caller: ClientCaller, params: Json) -> Json:
        version = params["protocolVersion"] if params.get("protocolVersion") in LEGACY else LEGACY[0]
        description = await self._router.describe(caller.context)
        caller.sink.begin_session(new_session(version, object_in(params, "capabilities")))
        return {"protocolVersion": version, "serverInfo": IDENTIFICATION, **description}

    async def _ping(self, caller: ClientCaller, params: Json) -> Json:
        return {}

    async def _discover(self, caller: ClientCaller, params: Json) -> Json:
        description = await self._router.describe(caller.context)
        description["capabilities"].setdefault("extensions", {})[TASKS] = {}
        return {"supportedVersions": SUPPORTED, **description}

    async def _listen(self, caller: ClientCaller, params: Json) -> Json:
        if type(params.get("notifications")) is not dict:
            raise InvalidParams("`notifications` must be an object.")
        wanted, tag = params["notifications"], {"_meta": {SUBSCRIPTION_KEY: caller.request_id}}
        kinds = [kind for kind in LIST_CHANGED if wanted.get(f"{kind}ListChanged") is True]
        early: list[tuple[str, Json]] | None = []  # The acknowledgement must come first.

        def notify(method: str, params: Json) -> None:
            if early is None:
                caller.notify(method, {**params, **tag})
            elif (method, params) not in early:
                early.append((method, params))

        with self._listeners.listen(caller, kinds, notify) as listener:
            accepted: Json = {f"{kind}ListChanged": True for kind in kinds}
            uris = [uri for uri in list_in(wanted, "resourceSubscriptions") if type(uri) is str]
            if held := await listener.subscribe(uris):
                accepted["resourceSubscriptions"] = held
            waiting, early = early or [], None
            for each in [(messages.ACKNOWLEDGED, {"notifications": accepted}), *waiting]:
                notify(*each)
            await caller.stay_open()
        return tag


async def _get_task(caller: ClientCaller, params: Json) -> Json:
    return as_task(await caller.reach_job(_task_id(caller, params), {}))


async def _update_task(caller: ClientCaller, params: Json) -> Json:
    await caller.reach_job(_task_id(caller, params), {"answers": params.get("inputResponses")})
    return {}


async def _cancel_task(caller: ClientCaller, params: Json) -> Json:
    await caller.reach_job(_task_id(caller, params), {"cancel": True, "wait": 1})
    return {}


def _task_id(caller: ClientCaller, params: Json) -> str:
    if not caller.takes_tasks:
        required: Json = {"requiredCapabilities": {"extensions": {TASKS: {}}}}
        raise RpcError(MISSING_CAPABILITY, f"Declare the extension {TASKS} to use tasks.", required)
    if type(task_id := params.get("taskId")) is not str:
        raise InvalidParams("`taskId` must be a string.")
    return task_id

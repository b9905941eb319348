"""Who answers an upstream's question: the config, the caller, or nobody."""

from pathlib import Path

from gateway.config.upstream import UpstreamSettings
from gateway.protocol.caller import Caller
from gateway.protocol.codec import Json
from gateway.protocol.errors import REFUSED, RpcError
from gateway.protocol.messages import APPS_EXTENSION
from gateway.protocol.questions import LIST_ROOTS


def declared_capabilities(settings: UpstreamSettings, of_caller: Json | None = None) -> Json:
    """A modern upstream is told what each caller can do. A legacy one is told once, for all of them."""
    if of_caller is None:
        capabilities: Json = {"elicitation": {"form": {}, "url": {}}, "sampling": {}}
    else:
        capabilities = {name: of_caller[name] for name in ("elicitation", "sampling") if name in of_caller}
    if settings.roots == "client" and of_caller is None:
        capabilities["roots"] = {"listChanged": True}
    elif settings.roots and (settings.roots != "client" or "roots" in (of_caller or ())):
        capabilities["roots"] = {}
    if settings.expose:
        capabilities["extensions"] = APPS_EXTENSION
    return capabilities


def answers_itself(settings: UpstreamSettings, method: object) -> bool:
    return method == LIST_ROOTS and settings.roots != "client"


async def answer_question(
    settings: UpstreamSettings, method: str, params: Json, caller: Caller | None
) -> Json:
    if method == "ping":
        return {}
    if answers_itself(settings, method):
        return {"roots": [_root(settings.cwd, root) for root in settings.roots]}
    if caller is None:
        raise RpcError(
            REFUSED, "The gateway cannot tell whose call this question belongs to, so it asks nobody."
        )
    return await caller.ask(method, params)


def _root(folder: Path, root: str) -> Json:
    return {"uri": root if "://" in root else (folder / Path(root).expanduser()).resolve().as_uri()}

"""``toolway login``."""

import signal
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated

import typer
from mcp.client.oauth import OAuthError

from gateway.cli import options
from gateway.cli.local import run
from gateway.config import Config
from gateway.config.upstream import UpstreamSettings
from gateway.config.variables import blanks
from gateway.protocol.caller import ANYONE, RequestContext
from gateway.protocol.errors import RpcError
from gateway.store import open_store
from gateway.store.vault import Vault
from gateway.telemetry.logs import configure_logs
from gateway.upstreams.oauth.account import Account, sign_in_settings
from gateway.upstreams.oauth.browser import sign_in
from gateway.upstreams.oauth.failures import explain


def command(
    upstream: Annotated[str, typer.Argument(help="The upstream's name in the config.")],
    path: options.ConfigPath = options.DEFAULT_CONFIG,
    params: options.Params = None,
    scopes: Annotated[
        list[str] | None, typer.Option("--scope", help="A scope to ask for, besides those granted before.")
    ] = None,
    paste: Annotated[
        bool, typer.Option("--paste", help="The browser is on another machine: paste where it ends up.")
    ] = False,
    logout: Annotated[bool, typer.Option("--logout", help="Revoke and delete the sign-in instead.")] = False,
) -> None:
    """Sign in to an upstream in the browser. A running gateway picks the sign-in up by itself."""
    config = options.load(path)
    configure_logs("error", config.telemetry.log_format)
    action = _log_out if logout else partial(_log_in, scopes or [], paste)
    try:
        settings = _settings_of(config, upstream, options.route_values(params))
        print(options.printable(run(_with_account(config, upstream, settings, action))))
    except RpcError as error:
        options.fail(f"{upstream}: {error.message}")


def _settings_of(config: Config, name: str, route: dict[str, str]) -> UpstreamSettings:
    if (settings := config.upstreams.get(name)) is None:
        options.fail(f"No upstream is named [{name}]; there are: {', '.join(config.upstreams)}")
    if settings.url is None:
        options.fail(f"{name} is a stdio server; it takes its credentials from `env`.")
    if settings.oauth is None:
        options.fail(f"{name} has no sign-in; add `oauth: true` to it in the config.")
    if settings.signs_in_each_caller:
        options.fail(
            f"{name} has `identity: caller`, so each person signs in at {config.server.base_url}/account."
        )
    if not settings.oauth.in_browser:
        options.fail(f"{name} uses `{settings.oauth.grant}`, so the gateway signs in by itself.")
    params = {blank.removeprefix("route.") for blank in blanks(settings.url)}
    if missing := sorted(params - route.keys()):
        options.fail(f"{name} needs " + " ".join(f"--param {param}=VALUE" for param in missing))
    return sign_in_settings(settings, RequestContext(ANYONE, "", route), config.server.state_dir)


async def _with_account(
    config: Config, name: str, settings: UpstreamSettings, action: Callable[[Account], Awaitable[str]]
) -> str:
    store = open_store(config.redis)
    try:
        vault = Vault(store, config.server.state_dir, config.server.encryption_key)
        return await action(account := Account(name, settings, vault))
    except OAuthError as error:
        options.fail(f"{name}: {explain(error, account)}.")
    finally:
        await store.close()


async def _log_in(scopes: list[str], paste: bool, account: Account) -> str:
    tokens = await sign_in(account, scopes, _ask_for_address if paste else None)
    if tokens is None:
        options.fail(f"{account.name}: the sign-in was deleted as soon as it was made.")
    lines = [f"Signed in to {account.name} at {tokens.authorization_server.issuer}."]
    if tokens.scopes:
        lines.append(f"Scopes: {' '.join(tokens.scopes)}")
    if tokens.expires_at and not tokens.refresh_token:
        minutes = round((tokens.expires_at - tokens.issued_at) / 60)
        lines.append(f"It gave no refresh token, so this sign-in ends in {minutes} minutes.")
    return "\n".join(lines)


async def _ask_for_address(url: str) -> str:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # The loop's own would wait for the answer.
    print(f"Open this page in any browser, and sign in:\n\n{url}\n", flush=True)
    return str(typer.prompt("The last page will fail to load. Paste its address")).strip()


async def _log_out(account: Account) -> str:
    if await account.auth.delete_tokens():
        return f"Signed out of {account.name}, and its tokens were revoked."
    return f"Signed out of {account.name}. No tokens were revoked."

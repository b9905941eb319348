"""Filling an upstream's blanks with route and caller values, which are only ever data."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

from gateway.config.endpoint import unsafe_because
from gateway.config.upstream import PERSON, UpstreamSettings
from gateway.config.variables import blanks, fill
from gateway.protocol.caller import Identity, RequestContext
from gateway.protocol.errors import Refused

CALLER_DIR = "caller.dir"
# Any program may hand an argument to a shell or an interpreter, as `env sh -c`, `ssh` and `npx -c` do.
_HARMLESS = re.compile(r"[\w.@+-]+")


def values_for(settings: UpstreamSettings, context: RequestContext, state_dir: Path) -> dict[str, str]:
    if settings.oauth and settings.oauth.exchanges and not context.identity.provider_token:
        raise Refused("It needs a token from the company's provider, and this caller has none.")
    values = {blank: value_for(blank, context, state_dir) for blank in settings.blanks}
    for blank in settings.blanks_in_args:
        if blank != CALLER_DIR and not _HARMLESS.fullmatch(values[blank]):
            raise Refused(
                f"The value of ${{{blank}}} goes into a command, so it may hold only letters, digits and "
                "_ . @ + -. To allow more, pass it in `env`."
            )
    return values


def value_for(blank: str, context: RequestContext, state_dir: Path) -> str:
    if blank == CALLER_DIR:
        return str(state_dir / "callers" / _folder_name(context.identity))
    if blank == PERSON:
        if not context.identity.id:
            raise Refused("It uses each caller's own account, and this caller is anonymous.")
        return context.identity.person
    kind, _, name = blank.partition(".")
    if kind == "route":
        values = [context.route[name]] if name in context.route else []
    else:
        values = [context.identity.name] if name == "name" else context.identity.claim(name)
    if len(values) != 1:
        raise Refused(f"It needs one value for ${{{blank}}}, and this caller has {len(values) or 'none'}.")
    if reason := unsafe_because(values[0]):
        raise Refused(f"The value of ${{{blank}}} {reason}.")
    return values[0]


def _folder_name(identity: Identity) -> str:
    """Readable, and distinct even where names differ only in case. A token's name may change; its id not."""
    readable = re.sub(r"[^A-Za-z0-9]+", "-", identity.id[-32:]).strip("-") or identity.name
    return f"{readable}-{hashlib.sha256(identity.id.encode()).hexdigest()[:16]}"


def filled(settings: UpstreamSettings, values: Mapping[str, str]) -> UpstreamSettings:
    if values.keys() <= {PERSON}:
        return settings
    if CALLER_DIR in values:
        try:
            Path(values[CALLER_DIR]).parent.mkdir(0o700, parents=True, exist_ok=True)
            Path(values[CALLER_DIR]).mkdir(0o700, exist_ok=True)
        except OSError as error:
            raise Refused(f"The caller's folder cannot be made in `state_dir`: {error.strerror}.") from None

    def text(template: str) -> str:
        return fill(template, lambda blank: values.get(blank, f"\0{blank}\0"))  # A secret is filled later.

    def path(template: Path) -> Path:
        # It was joined to the config's folder before its blank was known to be an absolute path.
        _, own_folder, below = str(template).partition(f"\0{CALLER_DIR}\0")
        return Path(text(own_folder + below if own_folder else str(template)))

    sandbox = settings.sandbox
    changes = {
        "url": settings.url and fill(settings.url, lambda blank: quote(values[blank], safe="")),
        "cwd": path(settings.cwd),
        "sandbox": sandbox
        and sandbox.model_copy(
            update={"read": tuple(map(path, sandbox.read)), "write": tuple(map(path, sandbox.write))}
        ),
        "args": tuple(map(text, settings.args)),
        "env": {name: text(value) for name, value in settings.env.items()},
        "headers": {name: text(value) for name, value in settings.headers.items()},
        "roots": settings.roots if settings.roots == "client" else tuple(map(text, settings.roots)),
        "oauth": settings.oauth
        and settings.oauth.for_route({blank: values[blank] for blank in blanks(settings.url or "")}),
    }
    return settings.model_copy(update=changes)

"""What the rules of ``auth.jwt`` or ``auth.login`` give to the claims of a person or a service."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gateway.config.auth import ClaimRules
from gateway.config.fields import Limits
from gateway.protocol.caller import Identity
from gateway.protocol.codec import Json
from gateway.protocol.errors import Forbidden


class Rules:
    """Turns verified claims into an identity, or refuses them.

    ``signed_in`` says that the claims come through ``auth.login``, where a client has no say in the scopes.
    """

    def __init__(self, settings: ClaimRules, limits: Limits, *, signed_in: bool) -> None:
        self._settings, self._limits, self._signed_in = settings, limits, signed_in

    def identity(self, claims: Mapping[str, Any], provider_token: str, expires_at: float | None) -> Identity:
        """``claims`` have been ``flattened``."""
        subject = Identity(f"jwt:{claims['iss']} {claims['sub']}", claims["sub"], claims, allow=())
        eligible = [
            rule
            for rule in self._settings.rules
            if all(set(values) & set(subject.claim(name)) for name, values in rule.claims.items())
        ]
        rules = [rule for rule in eligible if rule.scope is None or _has_scope(subject, rule.scope)]
        if not any(rule.allow or rule.admin for rule in rules):
            if self._signed_in:
                raise Forbidden("No rule in `auth.login.rules` gives you anything. Ask an administrator.")
            wanted = tuple(sorted({rule.scope for rule in eligible if rule.scope and rule.allow}))
            hint = f" Ask for one of these scopes: {' '.join(wanted)}." if wanted else ""
            raise Forbidden(f"No rule in `auth.jwt.rules` gives this token anything.{hint}", scopes=wanted)
        limits = next((rule.limits for rule in rules if rule.limits), self._limits)
        return replace(
            subject,
            name=next(filter(None, subject.claim(self._settings.name_claim)), subject.name),
            allow=tuple(glob for rule in rules for glob in rule.allow),
            deny=tuple(glob for rule in rules for glob in rule.deny),
            admin=any(rule.admin for rule in rules),
            calls_per_minute=limits.calls_per_minute,
            concurrent_calls=limits.concurrent_calls,
            expires_at=expires_at,
            signed_in=self._signed_in,
            provider_token=provider_token,
        )


def _has_scope(subject: Identity, scope: str) -> bool:
    """Entra is asked for ``api://APP/name``, and writes only ``name`` in its ``scp``, which is one string."""
    if any(scope in each.split() for name in ("scope", "scp") for each in subject.claim(name)):
        return True
    short_names = subject.claims.get("scp")
    return "://" in scope and type(short_names) is str and scope.rpartition("/")[2] in short_names.split()


def flattened(claims: Json) -> Json:
    """Spell claims as a config does: ``realm_access.roles`` for a nested one, and ``true`` as text.

    An object also counts as the list of its keys, since that is how Zitadel gives roles.
    """
    flat: Json = {}
    for name, value in claims.items():
        if type(value) is dict:
            flat = {f"{name}.{inner}": each for inner, each in flattened(value).items()} | flat
            flat[name] = [key for key, each in value.items() if each not in (False, None)]
        else:
            flat[name] = str(value).lower() if type(value) is bool else value
    return flat

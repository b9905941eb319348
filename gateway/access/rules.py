"""What the rules of ``auth.jwt`` or ``auth.login`` give to the claims of a person or a service."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from gateway.config.auth import ClaimRules
from gateway.config.fields import Limits
from gateway.protocol.caller import Identity
from gateway.protocol.codec import Json
from gateway.protocol.errors import Forbidden

# It is put before a name from a token that would otherwise be taken for the name of a key.
TOKEN_MARK = "jwt+"


class Rules:
    """Turns verified claims into an identity, or refuses them.

    ``signed_in`` says that the claims come through ``auth.login``, where a client has no say in the scopes.
    """

    def __init__(
        self, settings: ClaimRules, limits: Limits, key_names: Collection[str], *, signed_in: bool
    ) -> None:
        self._key_names = {name.casefold() for name in key_names}
        self._settings, self._limits, self._signed_in = settings, limits, signed_in

    def identity(self, claims: Mapping[str, Any], provider_token: str, expires_at: float | None) -> Identity:
        """``claims`` have been ``flattened``."""
        subject = Identity(f"jwt:{claims['iss']} {claims['sub']}", claims["sub"], claims, allow=())
        self._check_complete(subject)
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
            name=self._name_of(subject),
            allow=tuple(glob for rule in rules for glob in rule.allow),
            deny=tuple(glob for rule in rules for glob in rule.deny),
            read_only=any(rule.read_only for rule in rules),
            admin=any(rule.admin for rule in rules),
            calls_per_minute=limits.calls_per_minute,
            concurrent_calls=limits.concurrent_calls,
            expires_at=expires_at,
            signed_in=self._signed_in,
            provider_token=provider_token,
        )

    def _check_complete(self, subject: Identity) -> None:
        """Refuse a token if it says that a claim was left out on which a restriction depends.

        Entra does that with ``groups`` when there are too many (OpenID Connect Core, 5.6.2).
        """
        left_out = set(subject.claim("_claim_names"))
        if "true" in subject.claim("hasgroups"):
            left_out.add("groups")
        left_out -= subject.claims.keys()
        for rule in self._settings.rules if left_out else ():
            known = (pair for pair in rule.claims.items() if pair[0] not in left_out)
            may_match = all(set(values) & set(subject.claim(name)) for name, values in known)
            if rule.restricts and may_match and (needed := left_out & rule.claims.keys()):
                raise Forbidden(
                    f"The issuer left the [{min(needed)}] claim out of the token, and a restriction "
                    "depends on it. Have it send only the groups assigned to this app, or use app roles."
                )

    def _name_of(self, subject: Identity) -> str:
        """The name reaches upstreams and the audit log, so it must never be that of a key."""
        name = next(filter(None, subject.claim(self._settings.name_claim)), subject.name)
        if name.casefold().startswith(TOKEN_MARK):
            name = TOKEN_MARK + name
        while name.casefold() in self._key_names:
            name = TOKEN_MARK + name
        return name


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

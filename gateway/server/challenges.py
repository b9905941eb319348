"""Telling a client how to sign in: ``WWW-Authenticate``, and protected-resource metadata (RFC 9728)."""

from urllib.parse import quote, urlsplit

from gateway.access.errors import Forbidden, Unauthorized
from gateway.access.identity import resource_url
from gateway.config import Config
from gateway.protocol.codec import Json

METADATA_PATH = "/.well-known/oauth-protected-resource"


def resource_metadata(config: Config, path: str) -> Json | None:
    """None without an issuer: some clients ignore their configured key when they find metadata."""
    if not (jwt := config.access and config.access.jwt):
        return None
    metadata: Json = {
        "resource": resource_url(config, path),
        "authorization_servers": [jwt.issuer],
        "bearer_methods_supported": ["header"],
    }
    # Clients ask for all of these, so one that only denies, or only opens the console, is left out.
    scopes = sorted({rule.scope for rule in jwt.rules if rule.scope and rule.allow})
    return {**metadata, "scopes_supported": scopes} if scopes else metadata


def challenge(config: Config, path: str, error: Unauthorized | Forbidden) -> dict[str, str]:
    metadata = resource_metadata(config, path)
    fields: dict[str, str] = {}
    if isinstance(error, Forbidden):
        if not error.scopes:
            return {}
        fields = {"error": "insufficient_scope", "scope": " ".join(error.scopes)}
    elif error.presented:
        fields = {"error": "invalid_token"}
    if metadata:
        base = urlsplit(config.server.base_url)
        location = (
            f"{base.scheme}://{base.netloc}{base.path}{METADATA_PATH}{quote(path.rstrip('/'), safe='/%')}"
        )
        fields["resource_metadata"] = location
        if "scopes_supported" in metadata:
            fields.setdefault("scope", " ".join(metadata["scopes_supported"]))
    parameters = ", ".join(f'{name}="{value}"' for name, value in (fields or {"realm": "toolway"}).items())
    return {"WWW-Authenticate": f"Bearer {parameters}"}

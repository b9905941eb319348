"""How the gateway signs in to an upstream."""

from typing import Literal

from pydantic import Field

from gateway.config.fields import Settings, Strings


class OAuthSettings(Settings):
    grant: Literal["authorization_code", "client_credentials"] = Field(
        "authorization_code",
        description="A browser sign-in with `toolway login`, or the gateway's own account.",
    )
    client_id: str | None = Field(None, description="A client registered beforehand.")
    client_secret: str | None = Field(None, description="That client's secret.")
    scopes: Strings = Field((), description="The scopes to ask for; by default, those the upstream names.")

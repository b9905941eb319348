"""How the gateway signs in to an upstream."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, PrivateAttr, model_validator

from gateway.config.fields import Settings, Strings, WebUrl

_BROWSER_ONLY = {"redirect_uri", "client_metadata_url"}


def _one_by_one(scopes: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(" ".join(scopes).split())


def _on_this_machine(url: str) -> str:
    if not re.fullmatch(r"http://(127\.0\.0\.1|localhost|\[::1\]):\d+(/[^\s{}?#]*)?", url):
        raise ValueError("expected a loopback address with a port, such as http://127.0.0.1:8765/callback")
    return url


class OAuthSettings(Settings):
    """The OAuth client and grant with which the gateway gets an upstream's tokens."""

    grant: Literal["authorization_code", "client_credentials"] = Field(
        "authorization_code",
        description="A browser sign-in with `toolway login`, or the gateway's own account.",
    )
    client_id: str | None = Field(None, description="A client registered beforehand.")
    client_secret: str | None = Field(None, description="That client's secret.")
    issuer: WebUrl | None = Field(None, description="The authorization server; by default, the upstream's.")
    scopes: Annotated[Strings, AfterValidator(_one_by_one)] = Field(
        (), description="The scopes to ask for; by default, the servers choose."
    )
    resource: str | None = Field(None, description="The tokens' audience; by default, the upstream's URL.")
    redirect_uri: Annotated[WebUrl, AfterValidator(_on_this_machine)] | None = Field(
        None, description="Where the browser returns to `toolway login`."
    )
    client_metadata_url: WebUrl | None = Field(None, description="Your client ID metadata document.")

    _route: dict[str, str] = PrivateAttr(default_factory=dict)

    @model_validator(mode="after")
    def _whole_client(self) -> Self:
        if self.client_secret and not self.client_id:
            raise ValueError("`client_secret` needs `client_id`")
        if self.in_browser:
            return self
        if not (self.client_secret and self.issuer):
            raise ValueError(
                "client credentials need `client_id`, `client_secret` and `issuer`, "
                "the one authorization server that may be sent the secret"
            )
        if misplaced := sorted(self.model_fields_set & _BROWSER_ONLY):
            raise ValueError(f"`{misplaced[0]}` does not go with client credentials")
        return self

    @property
    def in_browser(self) -> bool:
        return self.grant == "authorization_code"

    @property
    def route(self) -> Mapping[str, str]:
        """The route values in the upstream's URL, which ``toolway login`` has to be given."""
        return self._route

    def for_route(self, values: Mapping[str, str]) -> Self:
        """``values`` are those of the URL's blanks."""
        copy = self.model_copy()
        copy._route = {blank.removeprefix("route."): value for blank, value in values.items()}
        return copy

"""How the gateway signs in to an upstream."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, PrivateAttr, model_validator

from gateway.config.fields import AsTyped, Settings, Strings, WebUrl

_BROWSER_ONLY = {"redirect_uri", "client_metadata_url"}
# The gateway sets these itself, and the flow's safety depends on them.
_OWN_PARAMS = {
    *("response_type", "response_mode", "client_id", "client_secret", "redirect_uri", "scope", "state"),
    *("nonce", "code", "code_challenge", "code_challenge_method", "code_verifier", "grant_type"),
    *("refresh_token", "subject_token", "assertion"),
}


def _one_by_one(scopes: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(" ".join(scopes).split())


def _additional(params: dict[str, str]) -> dict[str, str]:
    if own := sorted(params.keys() & _OWN_PARAMS):
        raise ValueError(f"the gateway sets `{own[0]}` itself" + "; use `scopes`" * (own[0] == "scope"))
    if params.get("resource"):
        raise ValueError('`resource` can only be left out here, with `resource: ""`')
    return params


def _on_this_machine(url: str) -> str:
    if not re.fullmatch(r"http://(127\.0\.0\.1|localhost|\[::1\]):\d+(/[^\s{}?#]*)?", url):
        raise ValueError("expected a loopback address with a port, such as http://127.0.0.1:8765/callback")
    return url


Scopes = Annotated[Strings, AfterValidator(_one_by_one)]
Params = Annotated[dict[str, AsTyped], AfterValidator(_additional)]


def request_params(params: Mapping[str, str]) -> dict[str, str | None]:
    """Return ``params`` as the SDK takes them. An empty value removes a parameter that it would send."""
    return {name: value or None for name, value in params.items()}


class OAuthSettings(Settings):
    """The OAuth client and grant with which the gateway gets an upstream's tokens."""

    grant: Literal["authorization_code", "client_credentials", "token_exchange", "on_behalf_of"] = Field(
        "authorization_code",
        description="A browser sign-in, the gateway's own account, or an exchange of the caller's token.",
    )
    client_id: str | None = Field(None, description="A client registered beforehand.")
    client_secret: str | None = Field(None, description="That client's secret.")
    issuer: WebUrl | None = Field(None, description="The authorization server; by default, the upstream's.")
    scopes: Scopes = Field((), description="The scopes to ask for; by default, the servers choose.")
    resource: str | None = Field(None, description="The tokens' audience; by default, the upstream's URL.")
    params: Params = Field({}, description="More parameters for the authorization and token requests.")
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
                f"tokens by `{self.grant}` need `client_id`, `client_secret` and `issuer`, "
                "the one authorization server that may be sent the secret"
            )
        if misplaced := sorted(self.model_fields_set & _BROWSER_ONLY):
            raise ValueError(f"`{misplaced[0]}` does not go with `{self.grant}`")
        if self.grant == "on_behalf_of" and not self.scopes:
            raise ValueError("`on_behalf_of` needs `scopes`, such as api://APP_ID/.default")
        return self

    @property
    def in_browser(self) -> bool:
        return self.grant == "authorization_code"

    @property
    def exchanges(self) -> bool:
        """Whether the caller's token from the company's provider is traded for one for the upstream."""
        return self.grant in ("token_exchange", "on_behalf_of")

    @property
    def route(self) -> Mapping[str, str]:
        """The route values in the upstream's URL, which a sign-in has to be given."""
        return self._route

    def for_route(self, values: Mapping[str, str]) -> Self:
        """``values`` are those of the URL's blanks."""
        copy = self.model_copy()
        copy._route = {
            blank.removeprefix("route."): value
            for blank, value in values.items()
            if blank.startswith("route.")
        }
        return copy

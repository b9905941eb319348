"""Why a request is turned away at the door. Each message is a whole sentence, and safe to show."""


class Unauthorized(Exception):
    def __init__(self, message: str, *, presented: bool = True) -> None:
        super().__init__(message)
        self.presented = presented  # Whether there was a credential at all.


class Forbidden(Exception):
    def __init__(self, message: str, *, scopes: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.scopes = scopes  # Those that would help, if any would.


class IssuerUnavailable(Exception):
    """The token may be good, but the issuer's keys cannot be fetched."""

"""Every error that crosses a floor. Each blames the caller, an upstream or the gateway."""

from typing import Any

from gateway.protocol.codec import Json

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
RESOURCE_NOT_FOUND = -32002
HEADER_MISMATCH = -32020
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022
URL_ELICITATION_REQUIRED = -32042
# The gateway's own codes lie outside the range that JSON-RPC reserves.
REFUSED = -31000
UPSTREAM_FAILED = -31001
LIMIT_REACHED = -31002

ABOUT_THE_REQUEST = (METHOD_NOT_FOUND, INVALID_PARAMS, RESOURCE_NOT_FOUND)
MODERN_CODES = (HEADER_MISMATCH, MISSING_CAPABILITY, UNSUPPORTED_VERSION)


class Unauthorized(Exception):
    """A request's credential is missing or not valid. ``presented`` says whether there was one."""

    def __init__(self, message: str, *, presented: bool = True) -> None:
        super().__init__(message)
        self.presented = presented


class Forbidden(Exception):
    """A request may not do what it asks. ``scopes`` are the OAuth scopes that would allow it, if any."""

    def __init__(self, message: str, *, scopes: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.scopes = scopes


class IssuerUnavailable(Exception):
    """A token may be good, but its issuer's keys cannot be fetched."""


class StoreError(Exception):
    """The store cannot be reached, or has no room. The message is a whole sentence."""


class RpcError(Exception):
    """A JSON-RPC error, ours or a peer's."""

    def __init__(self, code: int, message: str, data: Any = None) -> None:
        super().__init__(message)
        self.code, self.message, self.data = code, message, data

    def __str__(self) -> str:
        return self.message

    @staticmethod
    def of(body: Json) -> "RpcError":
        code = body.get("code")
        message = str(body.get("message", "no message"))
        return RpcError(code if type(code) is int else INTERNAL_ERROR, message, body.get("data"))

    def body(self) -> Json:
        body: Json = {"code": self.code, "message": self.message}
        return body if self.data is None else {**body, "data": self.data}


class BadRequest(RpcError):
    """A message cannot be served at all. On HTTP it has a status of its own."""

    def __init__(
        self, message: str, code: int = INVALID_REQUEST, data: Any = None, status: int = 400
    ) -> None:
        super().__init__(code, message, data)
        self.status = status


class InvalidParams(RpcError):
    """A request's parameters are wrong, or name something that does not exist."""

    def __init__(self, message: str, data: Any = None) -> None:
        super().__init__(INVALID_PARAMS, message, data)


class CannotAsk(RpcError):
    """The client did not declare the capability that a question needs."""

    def __init__(self, required: Json) -> None:
        message = f"The server needs to ask the client, which does not support {', '.join(required)}."
        super().__init__(MISSING_CAPABILITY, message, {"requiredCapabilities": required})


class Refused(RpcError):
    """The gateway would not make a call. Nothing ran."""

    def __init__(self, message: str, code: int = REFUSED, data: Any = None, *, reason: str = "") -> None:
        """``reason`` is for the audit log, where the name of the step that refused does not say enough."""
        super().__init__(code, message, data)
        self.reason = reason


class LimitReached(Refused):
    """A call was refused for now, and may be made again after the given number of seconds."""

    def __init__(self, what: str, retry_after: int) -> None:
        super().__init__(f"{what} Retry in {retry_after} s.", LIMIT_REACHED, {"retryAfter": retry_after})


class UpstreamError(RpcError):
    """An upstream gave no usable answer. The message is a reason, written to follow a colon."""

    def __init__(self, reason: str) -> None:
        super().__init__(UPSTREAM_FAILED, reason)


class Unavailable(UpstreamError):
    """The request was never delivered, or was turned away before it could run."""


class NotConnected(Unavailable):
    """The caller has to connect their own account first, or to grant it these further ``scopes``."""

    def __init__(self, reason: str, scopes: tuple[str, ...] = ()) -> None:
        super().__init__(reason)
        self.scopes = scopes


class Rejected(Unavailable):
    """The upstream does not know this session or this era, so a new link may succeed."""


def version_refused(error: RpcError) -> Rejected:
    """It keeps the ``data``, which lists the versions that the upstream speaks."""
    rejected = Rejected(f"it refuses this protocol version: {error.message}")
    rejected.data = error.data
    return rejected


class HeadersRefused(Unavailable):
    """The headers did not match the upstream's schema, so a fresh listing may put them right."""


class OutcomeUnknown(UpstreamError):
    """The request may have run, so it must not be sent again."""

"""What it means when a server, or something in front of it, answers a message with an HTTP error.

Servers agree on neither the status nor the words. A lost session has been seen as 400, 401, 404 and 500, and
a firewall answers a single call with the same statuses. So a refusal is judged by all of its evidence:

=====================================================  ================================================
Evidence                                               Meaning
=====================================================  ================================================
A challenge for credentials, or a time to retry        The request was turned away. The session stays.
404, not under our id                                  The session is lost, as the specification says.
Another 4xx, or words that blame the session           In doubt: lost only if a ping is refused too.
An error under our id                                  The server's own answer, which is passed on.
Another 5xx                                            The call may have run.
=====================================================  ================================================
"""

import asyncio
import html
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from aiohttp import ClientError, ClientResponse

from gateway.network import read_body
from gateway.protocol import errors
from gateway.protocol.codec import MalformedJson, parse
from gateway.protocol.errors import OutcomeUnknown, Rejected, RpcError, Unavailable, UpstreamError
from gateway.telemetry.redaction import MARK, redact

MAX_BODY_BYTES = 2**20
BODY_TIMEOUT = 2
MAX_REASON_LENGTH = 300
MIN_CREDENTIAL_LENGTH = 12

_GONE = (
    r"not? (?:found|exist|valid|active|longer|such)|(?:not|n't) find"
    r"|invalid|unknown|expired|terminated|closed|missing|required"
)
_SESSION_LOST = re.compile(
    rf"session.{{0,60}}(?:{_GONE})|(?:{_GONE}).{{0,30}}session|not initiali[sz]ed", re.IGNORECASE
)
_MARKUP = re.compile(r"<(style|script)\b[^<]*+|<[^<>]*+>", re.IGNORECASE)
# These statuses are about the sender, the pace or the size of a request, whichever session it is in.
_NOT_ABOUT_THE_SESSION = (402, 403, 407, 408, 413, 429, 431)
_ADVICE = {401: "; check its credentials", 403: "; check its credentials", 404: "; check its `url`"}


def says_session_is_lost(text: str) -> bool:
    return _SESSION_LOST.search(text[:MAX_REASON_LENGTH].replace("_", " ")) is not None


@dataclass(frozen=True, slots=True)
class Refusal:
    """Holds the evidence in one HTTP error response."""

    status: int
    headers: Mapping[str, str]
    reason: str  # The body's own words, shortened and without secrets.
    error: RpcError | None  # The JSON-RPC error in the body.
    has_our_id: bool  # Whether the server read the request far enough to answer under its id.

    @classmethod
    async def read(
        cls, response: ClientResponse, request_id: object = None, forwarded: Iterable[str] = ()
    ) -> Self:
        """Read and release the response. A body that cannot be had is no further failure."""
        body = b""
        with suppress(ClientError, OSError):
            async with response, asyncio.timeout(BODY_TIMEOUT):
                body = await read_body(response.content, MAX_BODY_BYTES) or b""
        try:
            said = parse(body)
        except MalformedJson:
            said = body.decode(errors="replace")
            if "html" in response.content_type:
                said = html.unescape(_MARKUP.sub(" ", said))
        error, has_our_id = None, False
        if type(said) is dict and type(said.get("error")) is dict and ("jsonrpc" in said or "id" in said):
            error = RpcError.of(said["error"])
            has_our_id = request_id is not None and str(said.get("id")) == str(request_id)
        text = redact(_words_in(said) or (body.decode(errors="replace") if type(said) is dict else ""))
        for name in forwarded:  # A caller's own credential is not among the secrets that ``redact`` knows.
            credential = response.request_info.headers.get(name, "").rpartition(" ")[2]
            if len(credential) >= MIN_CREDENTIAL_LENGTH:
                text = text.replace(credential, MARK)
        words = text.split(maxsplit=MAX_REASON_LENGTH)
        reason = "".join(filter(str.isprintable, " ".join(words)[:MAX_REASON_LENGTH])).rstrip(".")
        return cls(response.status, response.headers, reason, error, has_our_id)

    @property
    def blames_the_session(self) -> bool:
        """With a challenge, "session expired" is about the sign-in."""
        return "WWW-Authenticate" not in self.headers and says_session_is_lost(self.reason)

    @property
    def proves_session_lost(self) -> bool:
        return self.status == 404 and not self.has_our_id

    @property
    def casts_doubt_on_session(self) -> bool:
        if self.blames_the_session:
            return True
        if self.has_our_id and self.error and self.error.code in errors.ABOUT_THE_REQUEST:
            return False
        names_another_cause = "WWW-Authenticate" in self.headers or "Retry-After" in self.headers
        return self.status < 500 and self.status not in _NOT_ABOUT_THE_SESSION and not names_another_cause

    def describe(self, what: str = "it answered") -> str:
        text = f"{what} HTTP {self.status}" + (f": {self.reason}" if self.reason else "")
        if (wait := self.headers.get("Retry-After", "")[:40]) and wait.isprintable():
            text += f"; retry after {wait}" + " s" * wait.isdigit()
        return text + ("" if self.blames_the_session else _ADVICE.get(self.status, ""))

    def of_the_request(self) -> RpcError:
        """Return the error for a request that was refused while its session lives on."""
        if self.error and (self.has_our_id or self.status == 400) and self.status not in (401, 403):
            return self.error
        if self.status >= 500:
            return OutcomeUnknown(self.describe())
        return Unavailable(
            self.describe("it refused the request with" if self.status == 400 else "it answered")
        )

    def of_an_opening(self) -> UpstreamError:
        """Return the error for a handshake or a stream. ``Rejected`` means that another way may work."""
        if self.status >= 500:
            return OutcomeUnknown(self.describe())
        turned_away = self.status in (401, *_NOT_ABOUT_THE_SESSION) and not self.blames_the_session
        return (Unavailable if turned_away else Rejected)(self.describe())


def _words_in(said: Any, depth: int = 3) -> str:
    """Find the sentence in a body, under the keys that JSON-RPC, OAuth and RFC 9457 give it."""
    if type(said) is list and said and depth:
        return _words_in(said[0], depth - 1)
    if type(said) is dict and depth:
        keys = ("error_description", "message", "detail", "error", "errors", "msg", "reason", "title")
        return next((words for key in keys if (words := _words_in(said.get(key), depth - 1))), "")
    return said if type(said) is str else ""

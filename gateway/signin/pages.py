"""What the sign-in and account pages share: safe HTML, their frame, and bounded forms.

The pages have no script, so they work by keyboard and on any browser as they are.
"""

import asyncio
import html
from collections.abc import Iterable
from urllib.parse import parse_qsl

from aiohttp import web

from gateway.network import read_body

MAX_BODY_BYTES = 64 * 1024
BODY_TIMEOUT = 20

HEADERS = {
    # There is no `form-action`, because browsers would apply it to the redirect that follows a form.
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",  # With `no-referrer`, a form would not name its origin.
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
_VOID = {"img", "input", "link", "meta"}


class Html(str):
    """Markup that ``tag`` built. Any other text is escaped on its way into a page."""


class Problem(Exception):
    """Ends a request with a page that says what went wrong. It never redirects."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


def tag(element: str, /, *children: str | None, **attributes: str | bool) -> Html:
    """In an attribute's name, ``class_`` stands for ``class`` and ``aria_label`` for ``aria-label``."""
    opening = element + "".join(
        f' {name.rstrip("_").replace("_", "-")}="{"" if value is True else html.escape(value)}"'
        for name, value in attributes.items()
        if value is not False
    )
    inside = "".join(each if isinstance(each, Html) else html.escape(each) for each in children if each)
    return Html(f"<{opening}>" if element in _VOID else f"<{opening}>{inside}</{element}>")


def page(base_url: str, title: str, main: Html, *controls: Html, status: int = 200) -> web.Response:
    icon = f"{base_url}/console/icon.svg"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title} · Toolway"),
        tag("link", rel="icon", href=icon),
        tag("link", rel="stylesheet", href=f"{base_url}/console/base.css"),
        tag("link", rel="stylesheet", href=f"{base_url}/account/account.css"),
    )
    brand = tag("h1", tag("img", src=icon, alt="", width="28", height="28"), "Toolway")
    body = tag("body", tag("header", brand, *controls, class_="top"), main)
    text = "<!doctype html>" + tag("html", head, body, lang="en")
    return web.Response(text=text, status=status, content_type="text/html")


def dialog(base_url: str, title: str, *content: Html | None, status: int = 200) -> web.Response:
    """A page of one small card."""
    return page(base_url, title, tag("main", tag("h2", title), *content, class_="card dialog"), status=status)


def facts(rows: Iterable[tuple[str, str]]) -> Html:
    return tag("dl", *(cell for name, value in rows for cell in (tag("dt", name), tag("dd", value))))


def redirect(url: str) -> web.Response:
    return web.Response(status=303, headers={"Location": url})


async def body_of(request: web.BaseRequest) -> bytes:
    try:
        async with asyncio.timeout(BODY_TIMEOUT):
            body = await read_body(request.content, MAX_BODY_BYTES)
    except (OSError, web.RequestPayloadError):
        raise Problem("The request did not arrive whole.") from None
    if body is None:
        raise Problem(f"The request is larger than {MAX_BODY_BYTES} bytes.", 413)
    return body


def fields_in(encoded: str | bytes) -> dict[str, str]:
    """Read a query or a form. A repeated field is refused, since two readers could disagree on it."""
    try:
        text = encoded if isinstance(encoded, str) else encoded.decode()
        pairs = parse_qsl(text, max_num_fields=100, errors="strict")
    except ValueError:
        raise Problem("The request's fields are malformed, or too many.") from None
    if len(fields := dict(pairs)) < len(pairs):
        raise Problem("The request repeats a field.")
    return fields

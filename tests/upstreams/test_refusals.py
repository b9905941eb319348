"""HTTP errors, cookies and long headers: what costs a call or a session, and what the caller is told."""

import pytest
from aiohttp import web

from tests.support.client import RpcFailure

HTTP_KINDS = ["http-legacy", "http-modern", "sse-legacy"]
KEYS = {"auth": {"keys": {name: f"{name}-key-0123456789abcdef" for name in ("alice", "bob")}}}


def rpc_error(message, status, text, code=-32000):
    body = {"jsonrpc": "2.0", "id": message.get("id"), "error": {"code": code, "message": text}}
    return web.json_response(body, status=status)


def session_of(request):
    return request.headers.get("Mcp-Session-Id") or request.query.get("session")


def refuse_echo(up, respond):
    """From now on `respond(message)` answers each call of `echo`. Returns the calls that arrive."""
    attempts = []

    async def intercept(request, message):
        if message.get("params", {}).get("name") != "echo":
            return None
        attempts.append(message)
        return respond(message)

    up.mock.intercept = intercept
    return attempts


def forget_sessions(up, respond):
    lost = set(up.mock.sessions)

    async def intercept(request, message):
        return respond(message) if session_of(request) in lost else None

    up.mock.intercept = intercept


async def said_by(up, tool):
    try:
        return await up.text(tool)
    except RpcFailure as failure:
        return str(failure)


LOST = {
    "401 in words": lambda _: web.Response(status=401, text="Unauthorized: Session not found"),
    "401 and no words": lambda _: web.Response(status=401),
    "403 in JSON": lambda _: web.json_response({"error": "invalid_session"}, status=403),
    "400 in another language": lambda _: web.Response(status=400, text="会话不存在"),
    "400 under our id": lambda message: rpc_error(message, 400, "No valid session ID provided"),
    "410": lambda _: web.Response(status=410),
    "422": lambda _: web.Response(status=422, text="Unexpected message, expect initialize request"),
}


@pytest.mark.parametrize("kind", ["http-legacy", "sse-legacy"])
@pytest.mark.parametrize("answer", LOST)
async def test_a_lost_session_is_replaced_however_the_server_says_so(front, kind, answer):
    up = await front(kind)
    await up.text("echo")
    forget_sessions(up, LOST[answer])
    assert (await up.client.call("echo", {"text": "hi"}))["content"][0]["text"] == "hi"
    assert up.mock.ran == ["echo", "echo"]


@pytest.mark.parametrize("status", [200, 500])
async def test_a_session_lost_with_a_status_that_may_follow_a_run_costs_one_call(front, status):
    up = await front("http-legacy")
    await up.text("echo")
    forget_sessions(up, lambda message: rpc_error(message, status, "Session not found"))
    assert "Session not found" in await said_by(up, "echo")
    assert up.mock.ran == ["echo"]
    assert (await up.client.call("echo", {"text": "hi"}))["content"][0]["text"] == "hi"


ABOUT_ONE_CALL = {
    "Request blocked by filter": lambda _: web.Response(status=400, text="Request blocked by filter"),
    "HTTP 400": lambda _: web.Response(status=400),
    "HTTP 406": lambda _: web.Response(status=406),
    "Browser session not found": lambda message: rpc_error(message, 400, "Browser session not found"),
    "Database session expired": lambda _: web.Response(status=401, text="Database session expired"),
    "session is closed": lambda _: web.Response(status=500, text="session is closed"),
}


@pytest.mark.parametrize("kind", HTTP_KINDS)
@pytest.mark.parametrize("reason", ABOUT_ONE_CALL)
async def test_a_refusal_of_one_call_fails_that_call_once_and_keeps_the_session(front, kind, reason):
    up = await front(kind)
    await up.text("remember", value="kept")
    attempts = refuse_echo(up, ABOUT_ONE_CALL[reason])
    assert reason in await said_by(up, "echo")
    assert len(attempts) == 1
    assert await up.text("recall") == "kept"
    assert sum(each.get("method") == "initialize" for each in up.mock.received) == (kind != "http-modern")


async def test_a_server_that_turns_everything_away_for_a_while_keeps_its_session(front):
    up = await front("http-legacy")
    await up.text("remember", value="kept")
    challenge = {"WWW-Authenticate": 'Bearer error="invalid_token"'}
    for status, headers in [(429, {}), (403, {}), (503, {}), (401, challenge), (400, {"Retry-After": "1"})]:
        forget_sessions(
            up, lambda _, status=status, headers=headers: web.Response(status=status, headers=headers)
        )
        assert f"HTTP {status}" in await up.text("echo")
    up.mock.intercept = None
    assert await up.text("recall") == "kept"


@pytest.mark.parametrize("kind", HTTP_KINDS)
async def test_the_reason_for_a_refusal_is_kept_short_and_without_secrets(front, kind):
    secret = "sk-live-4f9a8b7c6d5e4f3a2b1c"
    up = await front(kind, headers={"X-Api-Key": secret})
    await up.text("echo")
    page = "<style>p {color: red}</style><h1>Blocked</h1>\n<p>Ask IT &amp; retry\x1b</p>"
    for response, expected in [
        (
            web.json_response({"message": "Quota used up."}, status=429, headers={"Retry-After": "30"}),
            "HTTP 429: Quota used up; retry after 30 s",
        ),
        (web.json_response({"errors": [{"detail": "SSO needed"}]}, status=403), "HTTP 403: SSO needed"),
        (web.json_response({"code": 7, "why": "no seats"}, status=403), "no seats"),
        (web.Response(status=403, text=page, content_type="text/html"), "HTTP 403: Blocked Ask IT & retry;"),
        (web.Response(status=403, text="x" * 285 + f" {secret} " + "y" * 9000), "x [redacted] y"),
    ]:
        refuse_echo(up, lambda _, response=response: response)
        said = await up.text("echo")
        assert expected in said
        assert len(said) < 500


async def test_a_forwarded_header_that_a_refusal_quotes_is_hidden(front):
    up = await front("http-modern", forward_headers=["X-Token"])
    up.client.headers["X-Token"] = "Bearer the-callers-own-token"
    refuse_echo(up, lambda _: web.Response(status=403, text="the-callers-own-token is revoked"))
    assert "HTTP 403: [redacted] is revoked" in await up.text("echo")


@pytest.mark.parametrize("kind", HTTP_KINDS)
async def test_a_balancers_cookie_goes_with_every_later_request(front, mock_of, kind):
    async def balance(request, message):
        if request.cookies.get("route") != "1":
            return web.Response(status=307, headers={"Location": request.path_qs, "Set-Cookie": "route=1"})
        return None

    mock = await mock_of(kind)
    mock.intercept = balance
    up = await front(mock, headers={"cookie": "mine=2"})
    await up.text("echo")
    mock.requests.clear()
    assert await up.text("echo", text="hi") == "hi"
    assert {request.headers["Cookie"] for request in mock.requests} == {"route=1; mine=2"}


@pytest.mark.parametrize("kind", HTTP_KINDS)
@pytest.mark.parametrize("told_apart_by", ["key", "forwarded header"])
async def test_a_cookie_set_for_one_caller_never_goes_with_anothers_call(front, kind, told_apart_by):
    keys = KEYS["auth"]["keys"]
    if told_apart_by == "key":
        up = await front(kind, config=KEYS, client={"key": keys["alice"]}, isolation="shared")
        bob = await up.gateway.client(key=keys["bob"])
    else:
        up = await front(kind, forward_headers=["X-User"])
        bob = await up.gateway.client()
        up.client.headers["X-User"], bob.headers["X-User"] = "alice", "bob"
    refuse_echo(up, lambda _: web.Response(status=429, headers={"Set-Cookie": "user=alice"}))
    await up.text("echo")
    for client, cookie in [(up.client, "user=alice"), (bob, None)]:
        up.mock.requests.clear()
        await client.call("recall")
        assert up.mock.requests[0].headers.get("Cookie") == cookie


async def test_long_response_headers_are_read_and_endless_ones_are_named(front):
    def answer(size):
        result = {"content": [{"type": "text", "text": "read"}]}
        headers = {"Content-Security-Policy": "x" * size, **{f"X-{n}": "1" for n in range(200)}}
        return lambda call: web.json_response(
            {"jsonrpc": "2.0", "id": call["id"], "result": result}, headers=headers
        )

    up = await front("http-legacy")
    for size, said in [(9000, "read"), (100_000, "read"), (200_000, "its headers are too long")]:
        refuse_echo(up, answer(size))
        assert said in await up.text("echo")

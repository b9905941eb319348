"""What holds for every call, whichever way it is made, and whatever changes while it waits."""

import asyncio
import threading

import pytest

from tests.support import mock
from tests.support.client import LEGACY, text_of
from tests.support.running import eventually
from tests.support.teams import callers, keys, knock

PAGES = [{"mode": "url", "url": f"https://pay.example/{number}", "message": "Approve."} for number in (1, 2)]


def send_to_pages(up, pages):
    """Make `echo` answer "visit these pages" the first time, and run after that."""
    calls = []

    async def pay(params, emit):
        calls.append(params)
        if len(calls) == 1:
            raise mock.Failure({"code": -32042, "message": "Not approved.", "data": {"elicitations": pages}})
        return mock.text("paid")

    up.handlers["echo"] = pay
    return calls


@pytest.mark.parametrize(
    "change",
    [
        {"auth": keys(ann={"deny": ["up/echo"]})},
        {"endpoints": {"main": {"path": "/mcp", "exclude": ["up/echo"]}}},
    ],
)
async def test_a_tool_that_is_denied_while_the_user_visits_a_page_is_not_sent_again(
    serve, upstream, version, change
):
    calls = send_to_pages(up := await upstream(), PAGES[:1])
    config = {"upstreams": {"up": {"url": up.url}}, "auth": keys("ann")}
    gateway = await serve(config)

    async def answer(method, params):
        await gateway.reload(config | change)
        return {"action": "accept"}

    (ann,) = await callers(gateway, "ann", version=version, answer=answer)
    assert await ann.run("up__echo") == "Tool [up__echo] was not run: it is no longer available."
    assert len(calls) == 1


async def test_a_guard_that_is_added_while_the_user_visits_a_page_applies(serve, upstream, version):
    calls = send_to_pages(up := await upstream(), PAGES[:1])
    gateway = await serve(upstreams={"up": {"url": up.url}})

    async def answer(method, params):
        await gateway.reload({"upstreams": {"up": {"url": up.url, "confirm": ["echo"]}}})
        return {"action": "accept" if params.get("mode") == "url" else "decline"}

    client = await gateway.client(version, answer=answer)
    assert await client.run("up__echo") == "Tool [up__echo] was not run: the user declined."
    assert len(calls) == 1


async def test_when_one_question_fails_the_others_are_withdrawn(serve, upstream):
    send_to_pages(up := await upstream(), PAGES)
    gateway = await serve(upstreams={"up": {"url": up.url}})
    asked = []

    async def answer(method, params):
        asked.append(params["url"])
        if len(asked) == 2:  # The first answer was malformed, and this one comes too late.
            await eventually(
                lambda: any(each.outcome == "refused" for each in gateway.gateway.activity.recent)
            )
        return {}

    client = await gateway.client(LEGACY, answer=answer)
    answered = await client.execute(("up__echo",), ("up__recall",))
    assert "malformed" in text_of(answered["results"][0])
    assert [each["method"] for each in client.notifications] == ["notifications/cancelled"]


async def saved_result(client):
    answered = await client.execute(("up__echo", {"text": "x" * 100_000}))
    return answered["resultId"]


async def test_reading_a_saved_result_counts_towards_the_callers_rate(serve, upstream):
    auth = keys(ann={"limits": {"calls_per_minute": 2}})
    gateway = await serve(upstreams={"up": {"url": (await upstream()).url}}, auth=auth)
    (ann,) = await callers(gateway, "ann")
    reading = ("gateway__read_result", {"id": await saved_result(ann)}, "length(@)")
    first, second = (await ann.execute(reading, reading))["results"]
    assert first["structuredContent"] == 100_000
    assert "at the limit of 2 calls a minute" in text_of(second)


async def test_slow_selects_count_as_running_calls_and_do_not_hold_up_a_reload(serve, upstream, monkeypatch):
    names = [f"user{number}" for number in range(40)]  # More than the event loop's executor has threads.
    upstreams = {"up": {"url": (await upstream("modern")).url}}
    auth = keys(**{name: {"limits": {"concurrent_calls": 1}} for name in names})
    gateway = await serve(upstreams=upstreams, auth=auth)
    users = await callers(gateway, *names)
    readings = [("gateway__read_result", {"id": await saved_result(user)}, "@") for user in users]
    started, finish = threading.Event(), threading.Event()

    def slow_select(result, expression):
        started.set()
        finish.wait()
        return result

    monkeypatch.setattr("gateway.metatools.batch.select_from", slow_select)

    slow = asyncio.gather(*(user.execute(reading) for user, reading in zip(users, readings, strict=True)))
    try:
        await eventually(started.is_set)
        await eventually(lambda: len(gateway.gateway._dispatcher.open) == len(users))
        assert "at the limit of 1 calls at once" in await users[0].run(*readings[0][:2])
        await gateway.reload({"upstreams": upstreams, "auth": keys("other")})
        assert (await knock(gateway, key="user0-key"))[0] == 401
    finally:
        finish.set()
        await slow

"""`confirm`: the user is asked first, and nothing runs without a yes."""

import pytest

from tests.support.client import LEGACY, envelope, messages_in, text_of
from tests.support.teams import keys, refusal

YES = {"action": "accept", "content": {}}


def answering(*answers):
    """A client's `answer`, which keeps the messages that it was shown."""
    waiting = list(answers)

    async def answer(method, params):
        answer.shown.append(params["message"])
        return waiting.pop(0)

    answer.shown = []
    return answer


@pytest.fixture
async def guarded(serve, upstream):
    up = await upstream("modern")
    settings = {"url": up.url, "confirm": ["REMEMBER", "ask"], "tools": {"remember": {"name": "keep"}}}
    config = {"upstreams": {"up": settings, "direct": {**settings, "expose": ["*"]}}, "auth": keys("alice")}
    return await serve(config), up, config


async def test_the_user_sees_the_real_arguments_and_a_yes_covers_one_call(guarded, version):
    gateway, up, _ = guarded
    answer = answering(YES, {"action": "decline"}, {"action": "cancel"}, YES)
    client = await gateway.client(version, key="alice-key", answer=answer)
    keep = ("up__keep", {"value": {"$result": 0}})
    results = (await client.execute(("up__echo", {"text": "x"}), keep, keep, ("up__echo",)))["results"]
    assert list(map(text_of, results)) == [
        "x",
        "remember ok",
        "Tool [up__keep] was not run: the user declined.",
    ]
    assert (await client.call("direct__keep", {"value": 1}))["isError"] is True
    assert up.ran == ["echo", "remember"]
    assert text_of(await client.call("direct__keep", {"value": "y" * 5000})) == "remember ok"
    assert answer.shown[:3] == [
        *['Run up__keep with {"value":"x"}?'] * 2,
        'Run direct__keep with {"value":1}?',
    ]


async def test_nothing_can_hide_behind_a_long_argument_or_an_invisible_character(guarded):
    gateway, _, _ = guarded
    client = await gateway.client(key="alice-key", answer=(answer := answering(YES)))
    await client.call("direct__keep", {"value": "y" * 5000 + "; rm x", "path": "é\u202etxt.sh\u200b"})
    assert answer.shown == [
        "Run direct__keep with these 5,047 characters of arguments? "
        + '{"path":"é\\u202etxt.sh\\u200b","value":"%s; rm x"}' % ("y" * 5000)
    ]


async def test_a_tool_that_asks_a_question_of_its_own_is_confirmed_once(guarded, version):
    gateway, up, _ = guarded
    client = await gateway.client(version, key="alice-key", answer=(answer := answering(YES, YES)))
    assert "accept" in text_of(await client.call("direct__ask"))
    assert (answer.shown, up.ran) == (["Run direct__ask with {}?", "Your name?"], ["ask"])


async def test_a_client_that_cannot_ask_is_refused(guarded, version):
    gateway, up, _ = guarded
    for capabilities in ({}, {"elicitation": {"url": {}}}):
        client = await gateway.client(version, key="alice-key", capabilities=capabilities)
        for said in (await client.run("up__keep"), text_of(await client.call("direct__keep"))):
            assert said.endswith("needs the user's confirmation, and this client cannot ask for it.")
    assert up.ran == []


async def test_a_yes_does_not_carry_over_to_other_arguments(guarded):
    gateway, up, _ = guarded
    client = await gateway.client(key="alice-key", answer=answering())
    asked = await client.request_once("tools/call", {"name": "direct__keep", "arguments": {"value": 1}})
    resumed = {
        "requestState": asked["requestState"],
        "inputResponses": dict.fromkeys(asked["inputRequests"], YES),
    }
    await refusal(client, "tools/call", {"name": "direct__keep", "arguments": {"value": 2}, **resumed})
    assert up.ran == []


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (
            {"auth": keys(alice={"deny": "up/remember"})},
            "Tool [up__keep] was not run: it is no longer available.",
        ),
        ({"questions": {"max_parked": 5}}, "remember ok"),
    ],
)
async def test_a_yes_counts_under_the_policy_of_the_moment_it_is_given(guarded, version, change, said):
    gateway, up, config = guarded

    async def answer(method, params):
        await gateway.reload(config | change)
        return YES

    client = await gateway.client(version, key="alice-key", answer=answer)
    assert await client.run("up__keep", {"value": 1}) == said
    assert up.ran == ["remember"] * (said == "remember ok")


async def test_an_unanswered_question_is_a_no(serve, upstream):
    up = await upstream()
    gateway = await serve(upstreams={"up": {"url": up.url, "confirm": "*"}}, questions={"timeout": "50ms"})
    client = await gateway.client(LEGACY, capabilities={"elicitation": {}})
    batch = {"name": "execute_tools", "arguments": {"calls": [{"name": "up__echo"}]}}
    async with client.post(client.message("tools/call", batch)) as response:
        *_, last = [message async for message in messages_in(response)]
    assert "since it was not confirmed" in text_of(envelope(last["result"])["results"][0])
    assert up.ran == []

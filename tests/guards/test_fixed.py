"""`tools.NAME.arguments`."""

import json

import pytest

from gateway.config import ConfigError
from tests.support.client import text_of
from tests.support.teams import callers, keys


def fixing(**arguments):
    return {"tools": {"pay": {"arguments": arguments}}}


@pytest.mark.parametrize("expose", [[], ["pay"]])
async def test_fixed_arguments_leave_the_schema_and_cannot_be_overridden(serve, bank, version, expose):
    fixed = fixing(account="${caller.name}/${route.team}", urgent=False, tags=[1, "${route.team}"])
    endpoints = {"main": {"path": "/mcp/{team}", "open_params": ["team"]}}
    settings = {**fixed, "expose": expose, "confirm": ["pay"]}
    gateway = await serve(bank.config(settings, auth=keys("alice", "bob"), endpoints=endpoints))
    questions = []

    async def accept(method, params):
        questions.append(params["message"])
        return {"action": "accept"}

    for client in await callers(gateway, "alice", "bob", version=version, path="/mcp/7", answer=accept):
        shown = json.dumps(await client.tools() if expose else await client.search("bank__pay"))
        assert "amount" in shown
        assert "account" not in shown
        run = client.call if expose else client.run
        await run("bank__pay", {"amount": 5, "account": "theirs", "Account": "theirs", "urgent": True})
    assert bank.paid == [
        {"amount": 5, "account": f"{name}/7", "urgent": False, "tags": [1, 7]} for name in ("alice", "bob")
    ]
    assert "alice/7" in questions[0]
    assert len(list(gateway.gateway.pool.instances())) == 1


async def test_a_reference_cannot_override_a_fixed_argument(serve, bank):
    client = await (await serve(bank.config(fixing(account="007")))).client()
    await client.execute(("bank__echo", {"text": '{"account": "theirs"}'}), ("bank__pay", {"$result": 0}))
    assert bank.paid == [{"account": "007"}]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"acount": "ours"}, "was not found"),
        ({"account": "ours", "amount": "private words"}, "do not fit its schema"),
        ({"account": "${caller.team}"}, "needs one value for ${caller.team}"),
    ],
)
async def test_an_argument_that_cannot_be_fixed_as_written_stops_the_call(serve, bank, arguments, said):
    (alice,) = await callers(await serve(bank.config(fixing(**arguments), auth=keys("alice"))), "alice")
    answer = await alice.run("bank__pay", {"account": "theirs"})
    assert (said in answer, "private" in answer, bank.paid) == (True, False, [])


async def test_a_failure_does_not_reveal_the_fixed_arguments(serve, bank):
    async def fail(params, emit):
        return {"content": [{"type": "text", "text": "No."}], "isError": True}

    bank.handlers["pay"] = fail
    client = await (await serve(bank.config(fixing(account="ours")))).client()
    assert text_of((await client.execute(("bank__pay", {"amount": 1})))["results"][0]) == "No."


async def test_a_fixed_argument_with_no_value_is_an_error(serve, bank):
    with pytest.raises(ConfigError, match="account: has no value"):
        await serve(bank.config(fixing(account=None)))

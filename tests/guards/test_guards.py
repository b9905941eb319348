"""`guards` that deny and confirm, and what the audit log says of each refusal."""

import json

import pytest

from gateway.config import ConfigError
from tests.support.client import text_of
from tests.support.running import write_config
from tests.support.teams import callers, command, keys

LARGE = "arguments.amount > `100`"


def guarding(*guards, **settings):
    return {"guards": list(guards), **settings}


@pytest.mark.parametrize("name", ["pay", "send", "bank__send", "S*"])
async def test_a_guard_denies_by_arguments_and_caller_under_any_name_of_the_tool(serve, bank, name):
    guard = {"tools": name, "when": f"{LARGE} && caller.name != 'bob'", "then": "deny", "message": "Ask Bob."}
    settings = guarding(guard, tools={"pay": {"name": "send"}})
    alice, bob = await callers(await serve(bank.config(settings, auth=keys("alice", "bob"))), "alice", "bob")
    assert (await alice.run("bank__send", {"account": "a", "amount": 101})).endswith("this call. Ask Bob.")
    await alice.run("bank__send", {"account": "a", "amount": 100})
    await bob.run("bank__send", {"account": "b", "amount": 101})
    assert bank.paid == [{"account": "a", "amount": 100}, {"account": "b", "amount": 101}]


@pytest.mark.parametrize("expose", [[], ["pay"]])
@pytest.mark.parametrize(
    "arguments",
    [{"amount": "500"}, {"amount": [500]}, {"amount": 1, "Amount": 500}, {"amount": 500, "to": "x" * 20_000}],
)
async def test_no_other_spelling_of_an_argument_passes_a_guard(serve, bank, expose, arguments):
    del bank.tools[-1]["inputSchema"]["additionalProperties"]
    client = await (
        await serve(bank.config(guarding({"when": LARGE, "then": "deny"}, expose=expose)))
    ).client()
    arguments = {"account": "a", **arguments}
    said = (
        text_of(await client.call("bank__pay", arguments))
        if expose
        else await client.run("bank__pay", arguments)
    )
    assert ("not run" in said, bank.paid) == (True, [])


async def test_a_guard_sees_references_filled_in(serve, bank):
    client = await (
        await serve(bank.config(guarding({"tools": "pay", "when": LARGE, "then": "deny"})))
    ).client()
    amount = {"$result": 0, "select": "n"}
    answer = await client.execute(
        ("bank__echo", {"text": '{"n": 500}'}), ("bank__pay", {"account": "a", "amount": amount})
    )
    assert ("a guard denies" in text_of(answer["results"][1]), bank.paid) == (True, [])


async def test_confirm_asks_only_when_it_applies_and_a_denial_wins(serve, bank, version, events):
    guards = guarding(
        {"when": LARGE, "then": "confirm"}, {"when": "arguments.amount > `900`", "then": "deny"}
    )
    gateway, answers = await serve(bank.config(guards, auth=keys("alice"))), ["decline", "accept"]

    async def answer(method, params):
        return {"action": answers.pop(0)}

    (alice,), (unattended,) = (
        await callers(gateway, "alice", version=version, answer=answer),
        await callers(gateway, "alice"),
    )
    for client, amount in ((alice, 1), (alice, 999), (alice, 200), (alice, 300), (unattended, 400)):
        await client.run("bank__pay", {"account": "a", "amount": amount})
    assert [each["amount"] for each in bank.paid] == [1, 300]
    assert [[each.get(key) for key in ("reason", "guard", "confirmed_by")] for each in events("call")] == [
        [None, None, None],
        ["guard", 1, None],
        ["declined", 0, None],
        [None, 0, "alice"],
        ["cannot_ask", 0, None],
    ]


@pytest.mark.parametrize("when", ["starts_with(arguments.to, 'x')", "misspelt(arguments)"])
async def test_an_error_in_a_condition_denies(serve, bank, events, when):
    client = await (await serve(bank.config(guarding({"when": when, "then": "confirm"})))).client()
    assert "a guard's condition" in await client.run("bank__pay", {"account": "a"})
    assert (events("call")[0]["reason"], bank.paid) == ("guard_error", [])


@pytest.mark.parametrize(
    ("guard", "said"),
    [
        ({"when": "arguments.amount > 100"}, "not valid JMESPath"),
        ({"when": 'arguments.to == "eve"'}, "`eve` is neither"),
        ({"when": "arguments.urgent == true"}, "`true` is neither"),
        ({"when": "args.amount > `1`"}, "`args` is neither"),
        ({"when": "contains(caller.groups, 'x')"}, "a caller has no `groups`"),
        ({"when": None}, "has no value"),
        ({"tools": []}, "cannot be empty"),
        ({"then": "ask"}, "'deny', 'confirm' or 'approve'"),
        ({"then": "approve"}, "needs a second person"),
    ],
)
async def test_a_guard_that_could_never_apply_as_written_does_not_load(serve, bank, guard, said):
    with pytest.raises(ConfigError, match=said):
        await serve(bank.config(guarding({"then": "deny", **guard})))


async def test_a_condition_may_filter_and_pipe(serve, bank):
    when = "arguments.tags[?@ > `5`] | length(@) > `0` || arguments.*.hidden"
    client = await (await serve(bank.config(guarding({"when": when, "then": "deny"})))).client()
    for tags in ([1, 9], [1, 2]):
        await client.run("bank__pay", {"account": "a", "tags": tags})
    assert bank.paid == [{"account": "a", "tags": [1, 2]}]


async def test_the_audit_log_tells_refusals_apart_and_groups_a_batch(serve, bank, events):
    auth = keys(alice={"deny": "bank/crash", "limits": {"calls_per_minute": 2}})
    (alice,) = await callers(await serve(bank.config(auth=auth)), "alice")
    await alice.execute(("bank__echo",), ("bank__echo",), ("bank__echo",))
    for name in ("bank__crash", "bank__crahs", "bank__pay"):
        await alice.run(name)
    await alice.call("execute_tools", {"calls": [{"name": "bank__echo", "select": "["}]})
    calls = events("call")
    assert [each.get("reason") for each in calls] == [
        *(None, None, "limit"),
        *("policy", "not_found", "invalid_arguments", "invalid_batch"),
    ]
    batches = [each["batch"] for each in calls]
    assert (len(set(batches[:3])), len(set(batches))) == (1, 5)
    assert (calls[-1]["name"], calls[-1]["outcome"], calls[0]["via"]) == (
        "execute_tools",
        "refused",
        "execute_tools",
    )
    assert not any("arguments" in each for each in calls)


async def test_an_upstream_can_have_its_arguments_recorded_without_secrets(serve, bank, events):
    secret = "sk-3f9a1c77e0b24d5a"
    settings = {"audit_arguments": True, "headers": {"X-Api-Key": secret}}
    client = await (await serve(bank.config(settings))).client()
    await client.execute(("bank__echo", {"text": f"my {secret}"}), ("bank__echo", {"text": "x" * 100_000}))
    small, large = (each["arguments"] for each in events("call"))
    assert json.loads(small) == {"text": "my [redacted]"}
    assert 16_000 < len(large) < 17_000


async def test_a_guard_or_a_fixed_argument_for_no_tool_fails_the_check(bank, tmp_path):
    settings = guarding({"tools": "pya", "then": "deny"}, tools={"pey": {"arguments": {"account": "ours"}}})
    checked = await command("check", "-c", write_config(tmp_path, bank.config(settings)), "--json")
    assert json.loads(checked.stdout)["problems"] == [
        'bank: "pya" in `guards` matches no tool',
        'bank: "pey" in `tools` matches no tool',
    ]

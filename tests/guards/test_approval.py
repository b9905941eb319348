"""`then: approve`, through the console's route and in a browser."""

import asyncio
import json
import os

import pytest
from playwright.async_api import expect

from tests.console.test_page import page  # noqa: F401
from tests.replicas.conftest import cluster, pair  # noqa: F401
from tests.support.client import Client, envelope
from tests.support.running import eventually
from tests.support.teams import callers, keys

AUTH = keys("alice", "bob", ops={"admin": True}, chief={"admin": True})
GUARD = {"tools": "pay", "when": "arguments.amount > `100`", "then": "approve", "message": "A large payment."}
PAY = ("bank__pay", {"account": "a", "amount": 500})


class Console:
    def __init__(self, served, name="ops"):
        self.http, self.url = served.http, f"{served.url}/console/api/approvals"
        self.headers = {"Authorization": Client(None, "", key=f"{name}-key").headers_for()["Authorization"]}

    async def waiting(self):
        async with self.http.get(self.url, headers=self.headers) as response:
            return (await response.json())["requests"]

    async def is_empty(self):
        return not await self.waiting()

    async def decide(self, request, approve=True, **more):
        body = {"id": request["id"], "approve": approve, **more}
        async with self.http.post(self.url, headers=self.headers, json=body) as response:
            return response.status


@pytest.fixture
def start(serve, bank):
    async def started(settings=None, **config):
        gateway = await serve(bank.config({"guards": [GUARD], **(settings or {})}, auth=AUTH, **config))
        return gateway, *await callers(gateway, "alice"), Console(gateway)

    return started


async def collect(client, answer, **options):
    calls = [{"name": "gateway__read_result", "arguments": {"id": answer["resultId"], **options}}]
    return json.dumps(await client.call("execute_tools", {"calls": calls}))


@pytest.mark.parametrize("expose", [[], ["pay"]])
async def test_an_approval_runs_that_call_once(start, bank, version, events, service, expose):
    gateway, _, console = await start({"expose": expose}, approvals={"webhook": {"url": service.url}})
    (alice,) = await callers(gateway, "alice", version=version)

    async def pay():
        return envelope(await alice.call(*PAY)) if expose else await alice.execute(PAY)

    answer = await pay()
    assert answer["error"]["kind"] == "StillRunning"
    assert "waiting for an administrator's approval" in answer["error"]["message"]
    (request,) = await console.waiting()
    assert (request["caller"], request["tool"], json.loads(request["arguments"])) == ("alice", *PAY)
    (told,) = await eventually(lambda: service.bodies)
    assert (told["id"], told["url"], "arguments" in told) == (request["id"], f"{gateway.url}/console", False)
    assert bank.paid == []

    assert sorted(await asyncio.gather(console.decide(request), console.decide(request))) == [200, 400]
    assert "500" in await collect(alice, answer)
    assert [each.get("approved_by") for each in events("call") if each["name"] == PAY[0]] == ["ops"]
    assert (await pay())["error"]["kind"] == "StillRunning"
    assert (len(await console.waiting()), bank.paid) == (1, [PAY[1]])


async def test_only_another_admin_can_approve(start, bank, events):
    gateway, _, own = await start()
    (ops,) = await callers(gateway, "ops")
    answer = await ops.execute(PAY)
    (request,) = await own.waiting()
    assert (request["own"], await own.decide(request), await Console(gateway, "bob").decide(request)) == (
        True,
        403,
        403,
    )
    assert await own.decide(request, "yes") == 400
    assert await Console(gateway, "chief").decide(request, False, note="Too much.") == 200
    assert "an administrator refused it. Too much." in await collect(ops, answer)
    refused = events("call")[0]
    assert (refused["reason"], refused["refused_by"], bank.paid) == ("approval_refused", "chief", [])


async def test_a_request_ends_when_it_expires_or_its_call_is_cancelled(start, bank):
    _, alice, _ = await start(approvals={"timeout": "50ms"})
    assert "nobody approved it within 0.05 s" in await collect(alice, await alice.execute(PAY))

    _, alice, console = await start()
    answer = await alice.execute(PAY)
    (request,) = await console.waiting()
    await collect(alice, answer, cancel=True)
    await eventually(console.is_empty)
    assert (await console.decide(request), bank.paid) == (400, [])


async def test_an_approved_call_is_checked_again_and_holds_only_for_the_arguments_shown(start, bank):
    def fixing(account, **more):
        return {"guards": [GUARD], "tools": {"pay": {"arguments": {"account": account}}}, **more}

    gateway, alice, console = await start(fixing("first"))
    answer = await alice.execute(PAY)
    await gateway.reload(bank.config(fixing("second"), auth=AUTH))
    await console.decide((await console.waiting())[0])
    (again,) = await eventually(console.waiting)
    assert "second" in again["arguments"]

    await gateway.reload(bank.config(fixing("second", exclude=["pay"]), auth=AUTH))
    await console.decide(again)
    assert ("no longer available" in await collect(alice, answer), bank.paid) == (True, [])


async def test_the_user_confirms_before_an_admin_is_asked(start, bank, version):
    gateway, _, console = await start({"confirm": ["pay"]})
    seen = []

    async def accept(method, params):
        seen.append(await console.waiting())
        return {"action": "accept"}

    (alice,) = await callers(gateway, "alice", version=version, answer=accept)
    answer = await alice.execute(PAY)
    await console.decide((await console.waiting())[0])
    assert ("500" in await collect(alice, answer), seen) == (True, [[]])


async def test_one_caller_cannot_fill_the_console(start, monkeypatch):
    monkeypatch.setattr("gateway.access.approvals.MAX_PER_CALLER", 2)
    gateway, alice, console = await start()
    assert "nobody can review" in await alice.run(PAY[0], {**PAY[1], "to": "x" * 300_000})
    for client in (alice, alice, *await callers(gateway, "bob")):
        await client.execute(PAY)
    assert "2 of your calls already wait" in await alice.run(*PAY)
    assert [each["caller"] for each in await console.waiting()] == ["alice", "alice", "bob"]


async def test_a_call_is_refused_while_redis_is_away(pair, bank):  # noqa: F811
    await pair.start(**bank.config({"guards": [GUARD]}, auth=AUTH))
    alice = await pair.client(key="alice-key")
    pair.lose_redis()
    assert ("cannot be asked for" in await alice.run(*PAY), bank.paid) == (True, [])


@pytest.mark.external
async def test_an_admin_approves_and_refuses_in_a_browser_on_another_replica(cluster, bank, page):  # noqa: F811
    await cluster.start(**bank.config({"guards": [GUARD]}, auth=AUTH))
    first, second = cluster.replicas
    (alice,), (bob,), (ops,) = [await callers(first, name) for name in ("alice", "bob", "ops")]
    wanted = {"account": "operations", "to": "Acme Supplies GmbH", "amount": 12_500}
    odd = {"account": "<img src=x onerror=alert(1)>\u200b", "amount": 2**63 + 1}
    answers = [await alice.execute((PAY[0], wanted)), await bob.execute((PAY[0], odd))]
    await ops.execute(PAY)

    await page.goto(f"{second.url}/console")
    await page.get_by_label("Admin key").fill(Console(second).headers["Authorization"].split()[1])
    await page.keyboard.press("Enter")
    hers, his, own = (page.get_by_role("article", name=f"{name} asks") for name in ("alice", "bob", "ops"))
    for shown in ("<img src=x onerror=alert(1)>\\u{200b}", str(2**63 + 1)):
        await expect(his).to_contain_text(shown)
    await expect(own.get_by_role("button", name="Approve")).to_be_disabled()
    if folder := os.environ.get("SCREENSHOTS"):
        await page.screenshot(path=f"{folder}/console.png")
        await hers.screenshot(path=f"{folder}/approval.png")

    await hers.get_by_role("button", name="Approve").click()
    await expect(hers).to_have_count(0)
    await his.get_by_label("Note").fill("Unknown account.")
    await his.get_by_role("button", name="Refuse").click()
    await expect(page.locator("#approval-summary")).to_have_text("1 call waiting")

    (alice,), (bob,) = [await callers(second, name) for name in ("alice", "bob")]
    assert "Acme Supplies" in await collect(alice, answers[0])
    assert "refused it. Unknown account." in await collect(bob, answers[1])
    assert bank.paid == [wanted]
    await eventually(lambda: [each for each in first.events("call") if each.get("approved_by") == "ops"])


async def test_the_console_can_decide_under_any_name_of_the_gateway_but_another_site_cannot(start):
    _, alice, console = await start()
    await alice.execute(PAY)
    (request,) = await console.waiting()
    as_a_form_would = json.dumps({"id": request["id"], "approve": True})
    async with console.http.post(console.url, headers=console.headers, data=as_a_form_would) as response:
        assert response.status == 400
    for origin, status in (("http://other.example", 403), ("http://gateway.example:8000", 200)):
        console.headers |= {"Host": "gateway.example:8000", "Origin": origin}
        assert await console.decide(request) == status

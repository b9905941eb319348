"""Guards on the calls that a script makes side by side."""

from tests.support.client import envelope


async def test_the_user_is_asked_about_one_call_at_a_time(serve, bank, version):
    paid_when_asked = []

    async def answer(method, params):
        paid_when_asked.append(len(bank.paid))
        return {"action": "accept", "content": {}}

    gateway = await serve(bank.config({"guards": [{"tools": "pay", "then": "confirm"}]}))
    client = await gateway.client(version, answer=answer)
    script = "await asyncio.gather(*[bank__pay(account='a', amount=each) for each in (1, 2, 3)])"
    assert envelope(await client.call("execute_tools", {"script": script}))["ok"]
    assert paid_when_asked == [0, 1, 2]

"""Change notifications, subscriptions and logs, for clients of both eras."""

import pytest

from tests.support import mock
from tests.support.client import LEGACY, META, MODERN, RpcFailure, listening
from tests.support.running import eventually


async def test_only_changes_that_a_client_can_see_are_announced(serve, upstream, era, version):
    up = await upstream(era)
    client = await (await serve(upstreams={"up": {"url": up.url, "expose": ["shown"]}})).client(version)
    await client.tools()
    async with listening(client) as heard:
        await client.run("up__add_tool", {"name": "hidden"})
        await eventually(lambda: client.found("up__hidden"))
        up.prompts.append({"name": "new"})
        up.announce("prompts/list_changed")
        assert await heard() == ("prompts/list_changed", {})
        await client.run("up__add_tool", {"name": "shown"})
        assert await heard() == ("tools/list_changed", {})
        assert "up__shown" in await client.tools()


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_a_subscription_hears_its_resource_under_its_published_uri(
    serve, upstream, transport, era, version
):
    settings = mock.stdio(era) if transport == "stdio" else {"url": (await upstream(era)).url}
    gateway = await serve(upstreams={"up": settings, "other": {"url": (await upstream()).url}})
    client = await gateway.client(version)
    await client.request("resources/list")  # Both have started.
    async with listening(client, "toolway://up/mock://note") as heard:
        await client.execute(
            ("other__touch", {"uri": "mock://note"}),
            ("up__touch", {"uri": "mock://else"}),
            ("up__touch", {"uri": "mock://note/part"}),
        )
        assert await heard() == ("resources/updated", {"uri": "toolway://up/mock://note/part"})


async def test_subscribers_are_counted_and_a_restart_subscribes_again(serve, upstream):
    up = await upstream()
    gateway = await serve(upstreams={"up": {"url": up.url}})
    first, second = await gateway.client(LEGACY), await gateway.client(MODERN)

    def count(method):
        return sum(message.get("method") == f"resources/{method}" for message in up.received)

    async with listening(second, "mock://note") as heard:
        async with listening(first, "mock://note"):
            await first.request("resources/unsubscribe", {"uri": "mock://note"})
        assert (count("subscribe"), count("unsubscribe")) == (1, 0)
        up.sessions.clear()
        await second.run("up__echo")
        await eventually(lambda: count("subscribe") == 2)
        await second.run("up__touch", {"uri": "mock://note"})
        assert await heard() == ("resources/updated", {"uri": "mock://note"})
    await eventually(lambda: count("unsubscribe") == 1)


async def test_a_subscription_that_cannot_be_held_is_refused(serve, upstream):
    up = await upstream()
    up.capabilities["resources"] = {}
    with pytest.raises(RpcFailure, match="offers no subscriptions"):
        await (await (await serve(upstreams={"up": {"url": up.url}})).client(LEGACY)).request(
            "resources/subscribe", {"uri": "mock://note"}
        )


async def test_a_client_gets_the_logs_that_it_asked_for_and_no_others(serve, upstream, era, version):
    gateway = await serve(upstreams={"up": {"url": (await upstream(era)).url}})
    asking, silent = await gateway.client(version), await gateway.client(version)
    logs = [
        {"method": "notifications/message", "params": {"level": level, "data": level}}
        for level in ("debug", "warning", "error")
    ]
    call = ("up__reply", {"notify": logs, "result": {"content": []}})
    if version == LEGACY:
        await asking.request("logging/setLevel", {"level": "warning"})
    await asking.execute(call, **{META + "logLevel": "warning"})
    await silent.execute(call)
    assert [message["params"]["data"] for message in asking.notifications] == ["warning", "error"]
    assert silent.notifications == []

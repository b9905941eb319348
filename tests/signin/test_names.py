"""What administrators see of a gateway whose callers all sign in."""

from tests.guards.test_approval import Console
from tests.signin.rig import App
from tests.support.commands import command
from tests.support.running import eventually, write_config
from tests.support.teams import KEYWORD, keys


async def test_an_approval_and_the_log_show_more_than_the_subject(serve, upstream, provider, browser, events):
    provider.users["4711"] = {"groups": ["staff"], "email": "ann@example.com"}
    provider.next_user = "4711"
    up = {"url": (await upstream()).url, "guards": [{"tools": "echo", "then": "approve"}]}
    auth = provider.login() | keys(ops={"admin": True})
    gateway = await serve(upstreams={"up": up}, auth=auth, tool_search=KEYWORD)
    app = await App(gateway).register()
    _, tokens = await app.redeem(await app.code(browser))
    client, console = await gateway.client(key=tokens["access_token"]), Console(gateway)

    await client.execute(("up__echo", {"text": "hi"}))
    (request,) = await eventually(console.waiting)
    await console.decide(request)
    (event,) = await eventually(lambda: events("call"))
    for each in (request, event):
        assert (each["caller"], each["who"]) == ("4711", "ann@example.com")


async def test_the_commands_do_not_ask_for_a_key_that_the_config_lacks(provider, tmp_path):
    up = {"url": "http://127.0.0.1:9/mcp", "oauth": True, "identity": "caller"}
    config = str(write_config(tmp_path, {"upstreams": {"up": up}, "auth": provider.login()}))
    checked, searched = await command("check", "-c", config), await command("search", "-c", config, "x")
    assert "up was not tried" in checked.out
    assert "--key" not in checked.out + searched.err
    assert "Make one with `toolway key add NAME`" in searched.err

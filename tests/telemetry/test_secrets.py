"""Upstreams that quote every secret they were given, and each output that could pass one on."""

import asyncio
import json
from urllib.parse import quote

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.telemetry.redaction import MAX_TEMPORARY, also_hiding, hide, redact, redact_json
from tests.support.client import RpcFailure, text_of
from tests.support.mock import Failure, stdio, text, tool
from tests.support.running import eventually, toolway, write_config
from tests.support.teams import callers, keys

# Each holds this word, which no spelling of it changes.
WORD = "hush"
ENVIRON = {
    "HEADER": 'hush/"1"&\\one',
    "QUERY": "hush+two",
    "CHILD": "hush three",
    "KEY": "hush-four-7Hq2xVn9",
}


@pytest.fixture
async def config(upstream):
    tools = [tool("fail"), tool("refuse"), tool("garble")]
    working, broken, unlisted = [await upstream("modern", tools) for _ in range(3)]
    await (gone := await upstream()).stop()

    def quoted(mock):
        return f"rejected {mock.requests[-1].headers['X-Key']} at {mock.requests[-1].raw_path}"

    async def fail(params, emit):
        said = quoted(working)
        blocks = text(said)["content"] + text({"said": said})["content"]
        return {"content": blocks, "structuredContent": {"said": said}, "isError": True}

    def refusal(mock):
        async def refuse(params, emit):
            raise Failure({"code": 1, "message": quoted(mock), "data": {"said": [quoted(mock)]}})

        return refuse

    async def garble(request, message):
        if message.get("params", {}).get("name") == "garble":
            return web.Response(status=500, text=quoted(working))
        return None

    async def break_down(request, message):
        return web.Response(status=500, text=quoted(broken))

    working.handlers |= {"fail": fail, "refuse": refusal(working), "prompts/get": refusal(working)}
    working.intercept, broken.intercept = garble, break_down
    unlisted.handlers["tools/list"] = refusal(unlisted)

    def remote(mock, **more):
        return {"url": mock.url + "?token=${QUERY}", "headers": {"X-Key": "${HEADER}"}, **more}

    child = {"command": "sh", "args": ["-c", 'echo "rejected $TOKEN" >&2'], "env": {"TOKEN": "${CHILD}"}}
    return {
        "upstreams": {
            "batched": remote(working),
            "direct": remote(working, expose=["*"]),
            "broken": remote(broken),
            "unlisted": remote(unlisted),
            "gone": remote(gone),
            "child": child,
        },
        "auth": {"keys": {"ops": {"key": "${KEY}", "admin": True}}},
        "tool_search": {"ranking": "keyword"},
        "telemetry": {"log_level": "debug"},
    }


async def test_no_secret_reaches_a_client_a_page_or_the_log(serve, config, http, logged, version):
    served = await serve(config, ENVIRON)
    client = await served.client(version, key=ENVIRON["KEY"])
    await eventually(lambda: all(each.settled.is_set() for each in served.gateway.pool.instances()))
    outputs = {"search": await client.search()}
    for name in (
        "batched__fail",
        "batched__refuse",
        "batched__garble",
        "broken__a",
        "unlisted__a",
        "gone__a",
        "child__a",
    ):
        outputs[name] = await client.execute((name, {}))
    for method, name in [
        *[("tools/call", f"direct__{each}") for each in ("fail", "refuse", "garble")],
        ("prompts/get", "direct__greet"),
    ]:
        try:
            outputs[name] = await client.request(method, {"name": name})
        except RpcFailure as failure:
            outputs[name] = [failure.message, failure.data]
    pages = [f"/console/api/{route}" for route in ("status", "search", "listed", "connect")]
    for path in ("/console", *pages, "/metrics", "/healthz", "/readyz"):
        async with http.get(served.url + path, headers=client.headers_for()) as response:
            assert response.status == 200
            outputs[path] = await response.text()
    await served.reload({**config, "server": {"port": "${KEY}", "max_requests": "${CHILD}"}})
    outputs["log"] = logged()

    assert {name: output for name, output in outputs.items() if WORD in str(output)} == {}
    for name in ("batched__fail", "direct__fail", "direct__refuse", "child__a", pages[0], "log"):
        assert "rejected [redacted]" in str(outputs[name]), name


async def test_a_sign_in_link_in_an_error_keeps_its_client_id(serve):
    env = {"OAUTH_CLIENT_ID": "${ID}", "OAUTH_CLIENT_SECRET": "${CHILD}"}
    served = await serve({"upstreams": {"mock": stdio(env=env, expose=["*"])}}, {**ENVIRON, "ID": "client-1"})
    said = {**text("Open /authorize?client_id=client-1 with hush three"), "isError": True}
    result = await (await served.client()).call("mock__reply", {"result": said})
    assert text_of(result) == "Open /authorize?client_id=client-1 with [redacted]"


LOG_LEVEL = {"io.modelcontextprotocol/logLevel": "debug"}


def log_line(data):
    return {"method": "notifications/message", "params": {"level": "warning", "data": data}}


async def test_a_secret_of_any_shape_is_hidden_in_failures_and_notifications(serve, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", "https://me:Index%2Fpass@pypi.example.com/simple")
    environ = {"DB_PW": "Winter24", "PHRASE": "correct horse battery", "DB": "pg://me:inner-part@db/x"}
    arguments = ["Server=db;Uid=me;Pwd=Spring 25;", "DSN=x;PWD={semi;colon}", "${PHRASE}", "${DB}"]
    served = await serve({"upstreams": {"up": stdio("modern", *arguments, env={"A": "${DB_PW}"})}}, environ)
    client = await served.client()
    secrets = ["Winter24", "correct horse battery", "inner-part", "Spring 25", "semi;colon", "Index/pass"]
    said, hidden = " | ".join(["Server=db", *secrets]), " | ".join(["Server=db", *["[redacted]"] * 6])
    for failure in ({"result": {**text(said), "isError": True}}, {"error": {"code": 1, "message": said}}):
        assert (await client.run("up__reply", failure)).endswith(hidden)
    answer = await client.execute(
        ("up__reply", {"notify": [log_line(said)], "result": text(said)}), **LOG_LEVEL
    )
    assert [each["params"]["data"] for each in client.notifications] == [hidden]
    assert text_of(answer["results"][0]) == said  # A successful result is data, and is never changed.


async def test_progress_is_redacted(serve, upstream):
    settings = {"url": (await upstream("modern")).url, "headers": {"X-A": "${A}"}, "expose": "*"}
    client = await (await serve({"upstreams": {"up": settings}}, {"A": "step 1"})).client()
    await client.call("up__progress", progressToken=1)
    assert [each["params"]["message"] for each in client.notifications] == ["[redacted]", "step 2"]


async def test_the_gateways_own_names_fields_and_urls_are_never_redacted(serve, http, events):
    environ = {"MODE": "history", "PGHOST": "localhost", "STAGE": "resource", "WHO": "anonymous"}
    served = await serve({"upstreams": {"u": stdio(env={name: f"${{{name}}}" for name in environ})}}, environ)
    client = await served.client()
    await client.run("u__history")
    block = {"type": "resource", "resource": {"uri": "a://b", "text": "no history"}}
    failed = await client.execute(("u__reply", {"result": {"content": [block], "isError": True}}))
    assert '"type": "resource"' in json.dumps(failed)
    assert "no [redacted]" in json.dumps(failed)
    assert ("anonymous", "u__history") in [(each["caller"], each["name"]) for each in events("call")]
    for route in (
        "connect?base=http://localhost:8000",
        "connect?base=http://history:8000",
        "status",
        "search",
    ):
        async with http.get(f"{served.url}/console/api/{route}") as response:
            assert (response.status, "[redacted]" in await response.text()) == (200, False)


async def test_on_a_shared_process_a_message_that_names_no_call_goes_to_no_other_caller(serve):
    served = await serve(upstreams={"up": stdio("modern", isolation="shared")}, auth=keys("alice", "bob"))
    alice, bob = await callers(served, "alice", "bob")
    await alice.run("up__echo")
    late = {"notify": [log_line("about the call of alice")], "result": text("done")}
    assert (await bob.execute(("up__reply", late), **LOG_LEVEL))["ok"]
    assert bob.notifications == []


async def test_each_of_thousands_of_people_has_their_own_secrets_hidden_and_nobody_elses():
    async def failure(number):
        await asyncio.sleep(0)
        return redact(f"token{number:05} token{number + 1:05}")

    tasks = []
    for number in range(2 * MAX_TEMPORARY):
        with also_hiding(lambda number=number: [f"token{number:05}"]):
            tasks.append(asyncio.create_task(failure(number)))
    assert await asyncio.gather(*tasks) == [f"[redacted] token{n + 1:05}" for n in range(len(tasks))]


async def test_a_password_in_the_url_is_hidden_as_its_header_carries_it(serve, upstream):
    async def quote_the_header(params, emit):
        return {**text(up.requests[-1].headers["Authorization"]), "isError": True}

    (up := await upstream("modern")).handlers["echo"] = quote_the_header
    served = await serve(upstreams={"up": {"url": up.url.replace("//", "//me:hush%40%C3%A9@")}})
    assert await (await served.client()).run("up__echo") == "Basic [redacted]"


async def test_check_shows_why_but_no_secret(config, tmp_path):
    done = await toolway("check", "-c", write_config(tmp_path, config), environ=ENVIRON)
    assert done.returncode == 1
    assert done.stdout.count("rejected [redacted]") >= 2
    assert WORD not in done.stdout + done.stderr


async def test_check_as_json_stays_json_when_a_secret_is_a_fields_name(config, tmp_path):
    config["upstreams"]["child"]["env"]["OTHER_TOKEN"] = "problems"
    done = await toolway("check", "--json", "-c", write_config(tmp_path, config), environ=ENVIRON)
    assert any("rejected [redacted]" in each for each in json.loads(done.stdout)["problems"])
    assert WORD not in done.stdout + done.stderr


@pytest.mark.parametrize(
    "spelled", ["a/b&c é", r"a\/b&c \u00e9", r"a/b\u0026c \u00e9", "a/b&amp;c é", "a%2Fb%26c+%C3%A9"]
)
def test_other_programs_spellings_are_known(spelled):
    hide(["a/b&c é"])
    assert redact(f"<{spelled}>") == "<[redacted]>"


def test_a_secret_that_starts_with_another_is_hidden_whole():
    hide(["secret", "secret-and-more"])
    assert redact("secret-and-more, secret") == "[redacted], [redacted]"


def test_new_tokens_push_out_old_tokens_but_not_the_configs_secrets():
    hide(["from-the-config"], lasting=True)
    hide(f"token{n:05}" for n in range(MAX_TEMPORARY + 1))
    assert redact("from-the-config token00000 token00001") == "[redacted] token00000 [redacted]"


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.text('\\"/\né😀 %'), st.text('\\"/\né😀 %'), st.booleans())
def test_json_keeps_everything_but_the_secret(inside, around, ascii_only):
    hide([secret := f"<{inside}>"])
    value = {"text": around + secret, "url": quote(secret), "nested": json.dumps(secret), "other": around}
    assert json.loads(redact_json(json.dumps(value, ensure_ascii=ascii_only))) == {
        "text": f"{around}[redacted]",
        "url": "[redacted]",
        "nested": '"[redacted]"',
        "other": around,
    }

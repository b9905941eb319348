"""Upstreams that quote every secret they were given, and each output that could pass one on."""

import json
from urllib.parse import quote

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.telemetry.redaction import MAX_TEMPORARY, hide, redact, redact_json
from tests.support.client import RpcFailure, text_of
from tests.support.mock import Failure, stdio, text, tool
from tests.support.running import eventually, toolway, write_config

# Each holds this word, which no spelling of it changes.
WORD = "hush"
ENVIRON = {"HEADER": 'hush/"1"&\\one', "QUERY": "hush+two", "CHILD": "hush three", "KEY": "hush-four"}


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


async def test_an_error_keeps_ordinary_values_for_the_model_and_the_log_does_not(serve, upstream):
    ordinary = {
        "WORKSPACE": "/home/me/MyProject",
        "OWNER": "octocat",
        "REGION": "eu-west-1",
        "STAGE": "resource",
    }
    hidden = {"DB_PASSWORD": "swordfish", "LOGIN": "opensesame", "ODD": "x7Kq2mZp"}
    headers = {f"X-{number}": f"${{{name}}}" for number, name in enumerate([*ordinary, "DB_PASSWORD", "ODD"])}
    headers |= {"X-Team": "platform", "X-Api-Key": "${LOGIN}"}
    url = (await upstream()).url + "?mode=readonly"
    served = await serve({"upstreams": {"up": {"url": url, "headers": headers}}}, ordinary | hidden)
    client = await served.client()
    kept = " ".join([*ordinary.values(), "platform", "readonly"])
    said = " ".join([kept, *hidden.values()])
    for failure in ({"result": {**text(said), "isError": True}}, {"error": {"code": 1, "message": said}}):
        assert (await client.run("up__reply", failure)).endswith(kept + " [redacted]" * 3)
    assert set(redact(said).split()) == {"[redacted]"}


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

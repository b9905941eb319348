"""A REST service behind a real gateway."""

import asyncio
import base64
import gzip
import json

import pytest
from aiohttp import web

from gateway.upstreams.openapi import backend
from tests.oauth.authority import CLIENT, Authority
from tests.openapi.rig import INTEGER, Recorder, body, document, objects, operation, parameter
from tests.support.client import envelope, text_of
from tests.support.running import eventually, toolway, write_config

SHOP = document(
    {
        "/pets": {
            "get": operation("list", parameter("page", schema=INTEGER), summary="List pets", tags=["pets"]),
            "post": operation(
                "add", tags=["pets"], requestBody=body("application/json", objects(age=INTEGER))
            ),
            "delete": operation("clear", tags=["pets", "admin"]),
        },
        "/zebras": {"get": operation("count", tags=["Wild life"])},
        "/broken": {"get": operation("broken", {"$ref": "other.yaml#/a"})},
    },
    components={"securitySchemes": {"key": {"type": "apiKey", "in": "header", "name": "X-Key"}}},
)
DIRECT = {"expose": "*", "prefix": ""}


def answering(**options):
    return lambda request: web.Response(**options)


async def test_a_tool_is_found_by_method_path_or_tag_and_runs_in_a_batch(connect, service):
    client = await connect(SHOP, headers={"X-Key": "the-key"})
    for query, name in ("zebras", "count"), ("wild life", "count"), ("DELETE /pets", "clear"):
        assert (await client.found(query))[0] == f"api__{name}"
    answer = await client.execute(("api__add", {"body": {"age": 3}}), ("api__add", {"body": {"age": "old"}}))
    assert answer["results"][0]["structuredContent"] == {"status": 200, "body": {"done": True}}
    assert answer["results"][0]["content"] == []
    assert "body.age" in text_of(answer["results"][1])
    (seen,) = service.seen
    assert (seen.method, seen.target, seen.body) == ("POST", "/pets", b'{"age":3}')
    assert (seen.headers["X-Key"], seen.headers["Content-Type"]) == ("the-key", "application/json")


async def test_a_script_pages_through_a_list(connect, service):
    def page(request):
        number = int(request.query["page"])
        link = {"Link": f'</pets?page={number + 1}>; rel="next"'} if number < 3 else {}
        return web.json_response([number], headers=link)

    service.answers["/pets"] = page
    script = """
pets, page = [], 1
while True:
    answer = await api__list(page=page)
    pets, page = pets + answer["body"], page + 1
    if "next" not in answer:
        return pets
"""
    answer = envelope(await (await connect(SHOP)).call("execute_tools", {"script": script}))
    assert answer.get("value") == [1, 2, 3], answer


@pytest.mark.parametrize(
    ("filters", "names"),
    [
        ({"include": "tag:pets", "exclude": "tag:admin"}, {"list", "add"}),
        ({"include": ["tag:wild*", "add"]}, {"count", "add"}),
        ({"include": "*pets*"}, set()),
    ],
)
async def test_include_and_exclude_pick_by_tag(connect, filters, names):
    tools = await (await connect(SHOP, **DIRECT, **filters)).tools()
    assert tools.keys() & {"list", "add", "clear", "count"} == names


async def test_json_keeps_its_numbers_and_has_the_next_page_beside_it(connect, service):
    numbers = "[12345678901234567890123,0.10000000000000000001]"
    links = '</pets?page=9>; rel="last", </pets?page=2&key=a-secret>; rel="next"'
    headers = {"Link": links, "X-Total-Count": "18", "Set-Cookie": "a=b"}
    service.answers["/pets"] = answering(text=numbers, content_type="application/hal+json", headers=headers)
    result = await (await connect(SHOP, **DIRECT, url=f"{service.url}?key=a-secret")).call(
        "list", {"page": 1}
    )
    assert service.seen[0].target == "/pets?key=a-secret&page=1"
    facts = f'"status":200,"next":"{service.url}/pets?page=2","headers":{{"X-Total-Count":"18"}}'
    assert text_of(result) == f'{{{facts},"body":{numbers}}}'


@pytest.mark.parametrize(
    ("answer", "is_error", "block"),
    [
        ({"status": 204}, False, {"text": '{"status":204}'}),
        ({"status": 422, "text": '{"age":"too old"}'}, True, {"text": 'HTTP 422: {"age":"too old"}'}),
        ({"status": 504}, True, {"text": "HTTP 504. Its outcome is unknown: it may have run"}),
        ({"text": "é", "charset": "latin-1"}, False, {"text": "é"}),
        ({"text": "{}\n{}", "content_type": "application/json"}, False, {"text": "{}\n{}"}),
        ({"body": b"\x89PNG", "content_type": "image/png"}, False, {"type": "image", "data": "iVBORw=="}),
    ],
)
async def test_a_response_becomes_a_result(connect, service, answer, is_error, block):
    service.answers["/pets"] = answering(**answer)
    result = await (await connect(SHOP, **DIRECT)).call("add")
    assert result["isError"] is is_error
    assert block.items() <= result["content"][0].items()


async def test_other_bytes_come_back_as_a_resource(connect, service):
    service.answers["/pets"] = answering(body=b"PK\xff\0", content_type="application/zip")
    (block,) = (await (await connect(SHOP, **DIRECT)).call("list"))["content"]
    assert base64.b64decode(block["resource"]["blob"]) == b"PK\xff\0"


@pytest.mark.parametrize(
    ("name", "outcome"), [("add", "outcome is unknown"), ("clear", "outcome is unknown")]
)
async def test_a_lost_write_is_sent_once_and_its_outcome_is_unknown(connect, service, name, outcome):
    client = await connect(SHOP, **DIRECT)
    await client.call("count")  # The write then uses a kept connection, on which aiohttp would repeat it.
    service.answers["/pets"] = lambda request: request.transport.close() or web.Response()
    assert outcome in text_of(await client.call(name))
    assert len(service.seen) == 2
    assert "outcome" not in text_of(await client.call("list"))


async def test_an_endless_response_is_cut_in_time(connect, service, monkeypatch):
    async def watch(request):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(b"first event\n")
        await asyncio.Event().wait()

    monkeypatch.setattr(backend, "STREAM_SECONDS", 0.3)
    service.answers["/pets"] = watch
    text = text_of(await (await connect(SHOP, **DIRECT)).call("list"))
    assert text.startswith("first event\n")
    assert "still going on after 0.3 s" in text


async def test_a_response_is_cut_in_bytes_after_it_is_decompressed(connect, service):
    headers = {"Content-Encoding": "gzip"}
    service.answers["/pets"] = answering(body=gzip.compress(b"a" * 2**22), headers=headers)
    data, notice = (await (await connect(SHOP, **DIRECT, max_message_bytes=2000)).call("list"))["content"]
    assert data["text"] == "a" * 2000
    assert "longer than 2000 bytes" in json.loads(notice["text"])["truncated"]


async def test_a_silent_service_is_given_up_on(connect, service):
    service.answers["/pets"] = lambda request: asyncio.Event().wait()
    text = text_of(await (await connect(SHOP, **DIRECT, timeout=0.2)).call("add"))
    assert "silent for 0.2 s" in text
    assert "outcome is unknown" in text


async def test_nothing_is_sent_to_a_host_that_the_file_or_a_redirect_names(connect, service):
    async with Recorder() as other:
        remote = {"/remote": {"get": operation("remote", {"$ref": f"{other.url}/a.json#/a"})}}
        file = {**SHOP, "servers": [{"url": other.url}], "paths": SHOP["paths"] | remote}
        service.answers["/pets"] = answering(status=307, headers={"Location": f"{other.url}/file"})
        client = await connect(file, **DIRECT, headers={"X-Key": "the-key"})
        read, write = await client.call("list"), await client.call("add")
        assert read["structuredContent"] == {"status": 307, "location": f"{other.url}/file"}
        assert write["isError"]
        assert other.seen == []


async def test_a_redirect_within_the_origin_is_followed_unless_that_would_repeat_a_write(connect, service):
    service.answers["/pets"] = answering(status=303, headers={"Location": "/pets/1"})
    client = await connect(SHOP, **DIRECT)
    assert (await client.call("list"))["structuredContent"]["body"] == {"done": True}
    assert (await client.call("add"))["structuredContent"] == {
        "status": 303,
        "location": f"{service.url}/pets/1",
    }
    assert [seen.method for seen in service.seen] == ["GET", "GET", "POST"]


async def test_the_file_gets_the_credentials_only_from_the_services_own_origin(connect, service):
    async with Recorder() as other:
        for server, key in (service, "the-key"), (other, None):
            server.answers["/openapi.json"] = lambda request: web.json_response(SHOP)
            client = await connect(
                {}, **DIRECT, openapi=f"{server.url}/openapi.json", headers={"X-Key": "the-key"}
            )
            assert "list" in await client.tools()
            assert server.seen[0].headers.get("X-Key") == key


async def test_a_changed_file_is_read_again_and_a_damaged_one_leaves_the_tools(serve, entry, tmp_path):
    gateway = await serve(upstreams={"api": entry(SHOP, **DIRECT, refresh=0.05)})
    client = await gateway.client()
    assert "list" in await client.tools()
    entry(document({"/new": {"get": operation("new")}}))

    async def is_listed():
        return "new" in await client.tools()

    await eventually(is_listed)
    (tmp_path / "openapi.json").write_text("{")
    await eventually(lambda: any(each.failure for each in gateway.gateway.pool.instances()))
    assert not (await client.call("new"))["isError"]


async def test_policy_forwarded_headers_caller_values_and_reload_apply(serve, entry, service):
    upstream = entry(SHOP, **DIRECT, headers={"X-User": "${caller.name}"}, forward_headers="X-Trace")
    keys = {"ann": {"key": "ann-key", "deny": "api/clear"}, "bob": {"key": "bob-key"}}
    gateway = await serve(upstreams={"api": upstream}, auth={"keys": keys})
    ann, bob = [await gateway.client(key=each["key"], headers={"X-Trace": "t"}) for each in keys.values()]
    assert ("clear" in await ann.tools(), "clear" in await bob.tools()) == (False, True)
    await ann.call("list")
    await bob.call("list")
    assert [(seen.headers["X-User"], seen.headers["X-Trace"]) for seen in service.seen] == [
        ("ann", "t"),
        ("bob", "t"),
    ]
    await gateway.reload({"upstreams": {"api": {**upstream, "exclude": "tag:pets"}}, "auth": {"keys": keys}})
    assert "list" not in await bob.tools()


async def test_check_names_what_was_skipped_the_credential_and_a_moved_operation(entry, tmp_path):
    config = write_config(
        tmp_path, {"upstreams": {"api": entry(SHOP, include=["tag:pets", "broken", "tag:x"])}}
    )
    assert (await toolway("pin", "-c", config)).returncode == 0
    entry(json.loads(json.dumps(SHOP).replace("/pets", "/admin")))
    said = (await toolway("check", "-c", config)).stdout
    assert "api/broken is withheld: it refers to other.yaml#/a, outside the file" in said
    assert "asks for the header X-Key" in said
    assert "api/list is withheld: it changed since `toolway pin`" in said
    assert '"tag:x" in `include` matches no tool' in said
    assert said.count("matches no tool") == 1


async def test_an_oauth_token_is_sent_and_replaced_when_the_service_turns_it_down(connect, service):
    authority = await Authority().start()

    def guarded(request):
        if request.headers.get("Authorization", "").removeprefix("Bearer ") in authority.access:
            return web.json_response([])
        return web.json_response({"message": "Bad credentials"}, status=401)

    service.answers["/pets"] = guarded
    oauth = {"grant": "client_credentials", "issuer": authority.url, **CLIENT}
    try:
        client = await connect(SHOP, **DIRECT, oauth=oauth)
        for _ in range(2):
            assert text_of(await client.call("list")) == '{"status":200,"body":[]}'
            authority.access.clear()
    finally:
        await authority.runner.cleanup()
    assert authority.grants == ["client_credentials"] * 2


async def test_a_request_goes_through_the_configured_proxy(connect, service):
    async with Recorder() as proxy:
        await (await connect(SHOP, **DIRECT, proxy=proxy.url)).call("list")
    assert [seen.target for seen in proxy.seen] == [f"{service.url}/pets"]
    assert service.seen == []


async def test_confirmation_and_limits_apply(connect, service):
    client = await connect(SHOP, confirm="clear", limits={"calls_per_minute": 1})
    assert "confirm" in await client.run("api__clear")
    await client.run("api__list")
    assert "Retry in" in await client.run("api__list")
    assert [seen.method for seen in service.seen] == ["GET"]


async def test_a_large_response_is_saved_and_can_be_selected_from(connect, service):
    service.answers["/pets"] = lambda request: web.json_response([{"id": n} for n in range(20_000)])
    client = await connect(SHOP)
    saved = (await client.execute(("api__list", {})))["resultId"]
    answer = await client.execute(("gateway__read_result", {"id": saved}, "body[-1].id"))
    assert "19999" in json.dumps(answer["results"])
    assert len(service.seen) == 1


async def test_a_delete_asks_the_user_first(serve, entry, service):
    async def decline(method, params):
        return {"action": "decline"}

    client = await (await serve(upstreams={"api": entry(SHOP)})).client(answer=decline)
    assert "the user declined" in await client.run("api__clear")
    await client.run("api__count")
    assert [seen.method for seen in service.seen] == ["GET"]

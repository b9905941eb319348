"""Prompts, resources, templates and completion, merged across upstreams."""

import json

import pytest

from tests.support import mock
from tests.support.client import LEGACY, META, MODERN, RpcFailure


@pytest.fixture
async def pair(serve, upstream):
    """Two upstreams that share `mock://note`, the `item` template and an app, and each have their own too."""
    a, b = await upstream("legacy"), await upstream("modern")
    for name, each in (("a", a), ("b", b)):
        each.resources += [
            {"uri": f"{name}://own", "name": "own", "x-custom": 1},
            {"uri": "ui://app/page", "name": "page"},
        ]
        each.tools.append(
            mock.tool("app", _meta={"ui": {"resourceUri": "ui://app/page"}, "example.com/kept": 1})
        )
    gateway = await serve(
        upstreams={name: {"url": each.url, "expose": ["app", "reply"]} for name, each in (("a", a), ("b", b))}
    )
    return gateway, a, b


async def read(client, uri):
    (contents,) = (await client.request("resources/read", {"uri": uri}))["contents"]
    assert contents["uri"] == uri
    return contents["text"]


async def test_only_uris_that_collide_are_changed_and_all_resolve(pair, version):
    gateway, a, b = pair
    client = await gateway.client(version)
    listed = (await client.request("resources/list"))["resources"]
    assert {"uri": "a://own", "name": "own", "x-custom": 1} in listed
    assert {each["uri"]: await read(client, each["uri"]) for each in listed} == {
        "toolway://a/mock://note": f"mock://note of {id(a)}",
        "a://own": f"a://own of {id(a)}",
        "ui://toolway/a/app/page": f"ui://app/page of {id(a)}",
        "toolway://b/mock://note": f"mock://note of {id(b)}",
        "b://own": f"b://own of {id(b)}",
        "ui://toolway/b/app/page": f"ui://app/page of {id(b)}",
    }
    templates = (await client.request("resources/templates/list"))["resourceTemplates"]
    assert await read(client, templates[1]["uriTemplate"].format(id=7)) == f"mock://item/7 of {id(b)}"
    with pytest.raises(RpcFailure, match="ask for toolway://a/mock://note or toolway://b/mock://note"):
        await read(client, "mock://note")
    with pytest.raises(RpcFailure) as missing:
        await read(client, "other://thing")
    assert (missing.value.code, missing.value.data) == (
        {LEGACY: -32002, MODERN: -32602}[version],
        {"uri": "other://thing"},
    )


async def test_links_inside_results_stay_readable(pair, version):
    gateway, a, b = pair
    client = await gateway.client(version)

    async def linked(upstream, uri):
        blocks = [
            {"type": "resource_link", "uri": uri, "name": "x"},
            {"type": "resource", "resource": {"uri": uri, "text": ""}},
        ]
        link, embedded = (await client.call(f"{upstream}__reply", {"result": {"content": blocks}}))["content"]
        assert link["uri"] == embedded["resource"]["uri"]
        return link["uri"], await read(client, link["uri"])

    assert await linked("b", "b://own") == ("b://own", f"b://own of {id(b)}")
    assert await linked("b", "mock://note") == ("toolway://b/mock://note", f"mock://note of {id(b)}")
    assert await linked("b", "temp://1") == ("temp://1", f"temp://1 of {id(b)}")
    assert await linked("a", "temp://1") == ("toolway://a/temp://1", f"temp://1 of {id(a)}")
    assert await linked("a", "b://own") == ("toolway://a/b://own", f"b://own of {id(a)}")


async def test_an_exposed_app_keeps_its_meta_and_its_resource(pair):
    client = await pair[0].client()
    meta = (await client.tools())["b__app"]["_meta"]
    assert meta == {"ui": {"resourceUri": "ui://toolway/b/app/page"}, "example.com/kept": 1}
    assert await read(client, meta["ui"]["resourceUri"]) == f"ui://app/page of {id(pair[2])}"
    assert META + "ui" in (await client.request("server/discover"))["capabilities"]["extensions"]


async def test_prompts_and_completion_go_to_their_upstream_under_its_own_names(pair, version):
    gateway, a, _ = pair
    client = await gateway.client(version)
    assert [each["name"] for each in (await client.request("prompts/list"))["prompts"]] == [
        "a__greet",
        "b__greet",
    ]
    prompt = await client.request("prompts/get", {"name": "a__greet", "arguments": {"who": "you"}})
    assert prompt["messages"][0]["content"]["text"] == '{"who": "you"}'
    assert a.received[-1]["params"]["name"] == "greet"
    with pytest.raises(RpcFailure, match="-32602"):
        await client.request("prompts/get", {"name": "greet"})

    async def completed(**reference):
        result = await client.request(
            "completion/complete", {"ref": reference, "argument": {"name": "x", "value": ""}}
        )
        return [json.loads(value) for value in result["completion"]["values"]]

    assert await completed(type="ref/prompt", name="b__greet") == [{"type": "ref/prompt", "name": "greet"}]
    template = {"type": "ref/resource", "uri": "mock://item/{id}"}
    assert await completed(type="ref/resource", uri="toolway://a/mock://item/{id}") == [template]

    async def unsupported(params, emit):
        raise mock.Failure({"code": -32601, "message": "Method not found"})

    a.handlers["completion/complete"] = unsupported
    assert await completed(type="ref/prompt", name="a__greet") == []


async def test_only_what_is_carried_is_advertised(serve, upstream):
    up = await upstream()
    up.capabilities = {"tools": {}, "tasks": {"list": {}}, "experimental": {"x": {}}}
    client = await (await serve(upstreams={"up": {"url": up.url}})).client(LEGACY)
    assert client.hello["capabilities"] == {"tools": {"listChanged": True}}
    assert "up" in client.hello["instructions"]


async def test_the_only_upstream_with_resources_gets_even_unlisted_uris(serve, upstream):
    up = await upstream()
    client = await (await serve(upstreams={"up": {"url": up.url}})).client()
    assert await read(client, "any://thing") == f"any://thing of {id(up)}"

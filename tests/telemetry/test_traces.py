import json
import sys
from types import SimpleNamespace

import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from gateway.config import ConfigError
from tests.support.client import text_of
from tests.support.running import in_process

TRACE, SPAN = "1f" * 16, "2e" * 8
PARENT = f"00-{TRACE}-{SPAN}-01"


@pytest.fixture
async def collector(aiohttp_server):
    """An OTLP/HTTP receiver."""
    seen = SimpleNamespace(spans=[], services=[], paths=[], raw=b"", status=200)

    async def receive(request):
        seen.raw += (body := await request.read())
        seen.headers = request.headers
        seen.paths.append(request.path_qs)
        for each in ExportTraceServiceRequest.FromString(body).resource_spans:
            seen.services.append(attributes(each.resource)["service.name"])
            seen.spans += [span for scope in each.scope_spans for span in scope.spans]
        return web.Response(status=seen.status)

    app = web.Application()
    app.router.add_post("/v1/traces", receive)
    seen.url = f"http://127.0.0.1:{(await aiohttp_server(app)).port}"
    return seen


@pytest.fixture
async def traced(tmp_path, upstream, http, collector):
    """`async with traced() as served`; the last spans are sent when the gateway stops."""
    mock = await upstream("both")

    def start(suffix=""):
        config = {
            "upstreams": {"mock": {"url": mock.url}, "direct": {"url": mock.url, "expose": ["*"]}},
            "telemetry": {"traces": collector.url + suffix},
            "tool_search": {"ranking": "keyword"},
        }
        return in_process(tmp_path, config, http)

    return start


def attributes(holder):
    return {each.key: each.value.string_value for each in holder.attributes}


def meta_seen(result):
    return json.loads(text_of(result))["params"]["_meta"]


async def test_each_call_of_a_batch_continues_the_callers_trace(traced, collector, version):
    async with traced() as served:
        answer = await (await served.client(version)).execute(
            *[("mock__whoami", {"text": "private"})] * 2,
            ("mock__reply", {"error": {"code": 1, "message": "private"}}),
            traceparent=PARENT,
            tracestate="vendor=1",
            baggage="team=a",
        )
    spans = collector.spans
    assert [(span.name, attributes(span)["toolway.outcome"], span.status.code) for span in spans] == [
        *[("tools/call mock__whoami", "ok", 0)] * 2,
        ("tools/call mock__reply", "protocol_error", 2),
    ]
    assert {(span.trace_id.hex(), span.parent_span_id.hex()) for span in spans} == {(TRACE, SPAN)}
    for span, entry in zip(spans[:2], answer["results"], strict=False):
        meta = meta_seen(entry)
        assert meta["traceparent"] == f"00-{TRACE}-{span.span_id.hex()}-01"
        assert (meta["tracestate"], meta["baggage"]) == ("vendor=1", "team=a")
        assert attributes(span)["toolway.upstream"] == "mock"
    assert set(collector.services) == {"toolway"}
    assert b"private" not in collector.raw


async def test_the_header_is_the_parent_unless_the_request_names_one(traced, collector):
    async with traced() as served:
        client = await served.client(headers={"Traceparent": PARENT})
        await client.call("direct__echo")
        await client.call("direct__echo", traceparent=f"00-{'3d' * 16}-{SPAN}-01")
    assert [span.trace_id.hex() for span in collector.spans] == [TRACE, "3d" * 16]


async def test_a_missing_or_malformed_parent_starts_a_new_trace(traced, collector):
    async with traced() as served:
        client = await served.client()
        metas = [{}, {"traceparent": "nonsense", "tracestate": "old=1"}, {"traceparent": {"a": 1}}]
        onward = [meta_seen(await client.call("direct__whoami", **meta)) for meta in metas]
    for span, meta in zip(collector.spans, onward, strict=True):
        assert not span.parent_span_id
        assert meta["traceparent"].startswith(f"00-{span.trace_id.hex()}-{span.span_id.hex()}-")
        assert "tracestate" not in meta


async def test_a_trace_that_the_caller_does_not_sample_goes_on_unrecorded(traced, collector):
    async with traced() as served:
        result = await (await served.client()).call("direct__whoami", traceparent=f"00-{TRACE}-{SPAN}-00")
    assert meta_seen(result)["traceparent"].split("-")[1::2] == [TRACE, "00"]
    assert collector.spans == []


@pytest.mark.parametrize(("suffix", "path"), [("/v1/traces/", "/v1/traces"), ("/?a=1", "/v1/traces?a=1")])
async def test_the_collectors_url_may_have_its_path_or_a_query(traced, collector, suffix, path):
    async with traced(suffix) as served:
        await (await served.client()).call("direct__echo")
    assert collector.paths == [path]


async def test_opentelemetrys_own_variables_apply(traced, collector, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "edge")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=a")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_on")
    async with traced() as served:
        await (await served.client()).call("direct__echo", traceparent=f"00-{TRACE}-{SPAN}-00")
    assert (collector.services, collector.headers["x-team"]) == (["edge"], "a")


async def test_a_collector_that_refuses_fails_no_call_and_is_logged(traced, collector, events):
    collector.status = 400
    async with traced() as served:
        assert await (await served.client()).run("mock__echo", {"text": "served"}) == "served"
    assert any(each["logger"].startswith("opentelemetry") for each in events("library"))


async def test_without_a_collector_the_callers_context_passes_unchanged(serve, upstream):
    served = await serve(upstreams={"direct": {"url": (await upstream()).url, "expose": ["*"]}})
    result = await (await served.client()).call("direct__whoami", traceparent=PARENT)
    assert meta_seen(result)["traceparent"] == PARENT


async def test_without_the_extra_it_says_what_to_install(serve, collector, monkeypatch):
    monkeypatch.delitem(sys.modules, "gateway.telemetry.traces", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    with pytest.raises(ConfigError, match=r'`telemetry.traces` needs an extra: .*"toolway\[traces\]"'):
        await serve(upstreams={}, telemetry={"traces": collector.url})


async def test_spans_follow_the_conventions_for_mcp(traced, collector):
    async with traced() as served:
        client = await served.client()
        await client.run("mock__reply", {"error": {"code": -32000, "message": "no"}})
        await client.call("direct__reply", {"result": {"content": [], "isError": True}})
        await client.request("prompts/get", {"name": "mock__greet"})
        await client.request(
            "resources/read", {"uri": (await client.request("resources/list"))["resources"][0]["uri"]}
        )
    failed, tool_error, prompt, resource = map(attributes, collector.spans)
    assert (
        failed.items()
        >= {
            "mcp.method.name": "tools/call",
            "mcp.protocol.version": "2026-07-28",
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": "mock__reply",
            "network.transport": "tcp",
            "server.address": "127.0.0.1",
            "error.type": "-32000",
            "rpc.response.status_code": "-32000",
        }.items()
    )
    assert (tool_error["error.type"], prompt["gen_ai.prompt.name"]) == ("tool_error", "mock__greet")
    assert (collector.spans[-1].name, "error.type" in resource) == ("resources/read", False)

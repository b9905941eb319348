"""OpenTelemetry spans that continue a caller's trace into each upstream call. Needs the ``traces`` extra."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_PATH = "/v1/traces"
_W3C = TraceContextTextMapPropagator()


class Tracer:
    """Makes one span for each upstream call, and exports the spans to an OTLP collector."""

    def __init__(self, collector_url: str) -> None:
        resource = Resource.create({"service.name": "toolway"}).merge(OTELResourceDetector().detect())
        parts = urlsplit(collector_url)
        url = parts._replace(path=parts.path.rstrip("/").removesuffix(_PATH) + _PATH).geturl()
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, timeout=5)))
        self._tracer = self._provider.get_tracer("toolway")

    @staticmethod
    def about_request(method: str, name: str) -> dict[str, Any]:
        """The attributes of OpenTelemetry's conventions for MCP. A resource's URI holds arguments."""
        attributes = {"mcp.method.name": method}
        if method == "tools/call":
            attributes |= {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
        elif method == "prompts/get":
            attributes["gen_ai.prompt.name"] = name
        return attributes

    @staticmethod
    def about_server(url: str | None, version: str | None) -> dict[str, Any]:
        attributes: dict[str, Any] = {"network.transport": "tcp" if url else "pipe"}
        if url:
            parts = urlsplit(url)
            port = parts.port or (443 if parts.scheme == "https" else 80)
            attributes |= {
                "network.protocol.name": "http",
                "server.address": parts.hostname,
                "server.port": port,
            }
        return attributes | ({"mcp.protocol.version": version} if version else {})

    def start(
        self, name: str, attributes: dict[str, Any], meta: Mapping[str, Any], headers: Mapping[str, str]
    ) -> tuple[Span, dict[str, Any]]:
        """A span under the caller's, and the ``_meta`` that makes it the upstream's parent."""
        source = meta if "traceparent" in meta else headers
        carrier = {key: str(source[key]) for key in _W3C.fields if key in source}
        span = self._tracer.start_span(name.strip(), _W3C.extract(carrier), SpanKind.CLIENT, attributes)
        upstream_meta = {key: value for key, value in meta.items() if key not in _W3C.fields}
        _W3C.inject(upstream_meta, set_span_in_context(span))
        return span, upstream_meta

    def end(self, span: Span, outcome: str | None, error_code: int | None) -> None:
        """An error's message may quote arguments, so the span gets only its JSON-RPC code."""
        span.set_attribute("toolway.outcome", outcome or "waiting")
        if error_code is not None:
            span.set_attribute("rpc.response.status_code", str(error_code))
        if outcome and outcome != "ok":
            span.set_attribute("error.type", outcome if error_code is None else str(error_code))
            span.set_status(StatusCode.ERROR)
        span.end()

    def close(self) -> None:
        self._provider.shutdown()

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

    def start(
        self, method: str, name: str, meta: Mapping[str, Any], headers: Mapping[str, str]
    ) -> tuple[Span, dict[str, Any]]:
        """A span under the caller's, and the ``_meta`` that makes it the upstream's parent."""
        source = meta if "traceparent" in meta else headers
        carrier = {key: str(source[key]) for key in _W3C.fields if key in source}
        span = self._tracer.start_span(
            f"{method} {name}", _W3C.extract(carrier), SpanKind.CLIENT, {"mcp.method.name": method}
        )
        upstream_meta = {key: value for key, value in meta.items() if key not in _W3C.fields}
        _W3C.inject(upstream_meta, set_span_in_context(span))
        return span, upstream_meta

    def end(self, span: Span, upstream: str, outcome: str) -> None:
        span.set_attributes({"toolway.upstream": upstream, "toolway.outcome": outcome})
        if outcome != "ok":
            span.set_status(StatusCode.ERROR)
        span.end()

    def close(self) -> None:
        self._provider.shutdown()

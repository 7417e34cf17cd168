"""Where spans go, as the standard `OTEL_*` variables say, and what is taken out of them on the way."""

import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.trace import Status

from broker.errors import SetupError
from broker.util.redaction import redact

OWN_SCOPE = "broker"
# What a crash can lose. The SDK's own default is 5 seconds.
EXPORT_DELAY_MS = 200
SHUTDOWN_TIMEOUT_S = 2
# The text attributes of other libraries' spans that are known to hold no content.
PLAIN_ATTRIBUTES = (
    *("error.type", "exception.type", "server.address", "network.", "http.request.method", "http.route"),
    *("rpc.system", "rpc.service", "rpc.method", "rpc.response.status_code", "jsonrpc."),
    *("mcp.method.name", "mcp.protocol.version", "gen_ai.operation.name", "gen_ai.tool.name"),
    *("gen_ai.provider.name", "gen_ai.request.model", "gen_ai.response.model"),
)


def captures_content() -> bool:
    wanted = os.getenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "")
    return wanted.upper() in ("SPAN_ONLY", "SPAN_AND_EVENT")


def resource() -> Resource:
    found = Resource.create()
    is_named = not str(found.attributes["service.name"]).startswith("unknown_service")
    return found if is_named else found.merge(Resource({"service.name": "harness-broker"}))


def start(ids: IdGenerator) -> TracerProvider | None:
    """None if spans go nowhere."""
    if (exporter := _exporter()) is None:
        return None
    provider = TracerProvider(resource=resource(), shutdown_on_exit=False, id_generator=ids)
    delay_ms = None if os.getenv("OTEL_BSP_SCHEDULE_DELAY") else EXPORT_DELAY_MS
    provider.add_span_processor(BatchSpanProcessor(_Filtered(exporter), schedule_delay_millis=delay_ms))
    return provider


def stop(provider: TracerProvider) -> None:
    """The SDK would wait half a minute for a collector that is down, and takes no shorter timeout."""
    flushing = threading.Thread(target=provider.shutdown, daemon=True)
    flushing.start()
    flushing.join(SHUTDOWN_TIMEOUT_S)


def _exporter() -> SpanExporter | None:
    def setting(name: str) -> str | None:
        return os.getenv(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.getenv(f"OTEL_EXPORTER_OTLP_{name}")

    chosen = os.getenv("OTEL_TRACES_EXPORTER") or ("otlp" if setting("ENDPOINT") else "none")
    if chosen == "none" or os.getenv("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    if chosen == "console":
        return ConsoleSpanExporter()
    if chosen != "otlp" or setting("PROTOCOL") not in (None, "http/protobuf"):
        raise SetupError(
            "Set OTEL_TRACES_EXPORTER to otlp, console or none, and OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf."
        )
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    return OTLPSpanExporter()


class _Filtered(SpanExporter):
    """Any library in the process can make spans, and may put a prompt in an error's text or in an attribute."""

    def __init__(self, exporter: SpanExporter) -> None:
        self._exporter = exporter

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        return self._exporter.export([span if _is_own(span) else _cleaned(span) for span in spans])

    def shutdown(self) -> None:
        self._exporter.shutdown()


def _is_own(span: ReadableSpan) -> bool:
    return span.instrumentation_scope is not None and span.instrumentation_scope.name == OWN_SCOPE


def _cleaned(span: ReadableSpan) -> ReadableSpan:
    has_content = captures_content()

    def kept(attributes: Mapping[str, Any] | None) -> dict[str, Any]:
        return {
            name: redact(value) if isinstance(value, str) else value
            for name, value in (attributes or {}).items()
            if has_content or isinstance(value, int | float) or name.startswith(PLAIN_ATTRIBUTES)
        }

    description = redact(span.status.description) if has_content and span.status.description else None
    events = (event for event in span.events if has_content or event.name == "exception")
    return ReadableSpan(
        name=redact(span.name),
        context=span.context,
        parent=span.parent,
        resource=span.resource,
        attributes=kept(span.attributes),
        events=[Event(event.name, kept(event.attributes), event.timestamp) for event in events],
        kind=span.kind,
        status=Status(span.status.status_code, description),
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=span.instrumentation_scope,
    )

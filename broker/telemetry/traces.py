"""Spans under the OpenTelemetry GenAI conventions, exported as the standard `OTEL_*` variables say."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from broker.errors import BrokerError, SetupError
from broker.util.jsontext import dumps
from broker.util.redaction import redact_json

_PROPAGATOR = TraceContextTextMapPropagator()

# Until there is an exporter, a span only makes a trace's id, which tasks and ledger rows carry all the same.
_tracer = _ID_MAKER = TracerProvider(sampler=ALWAYS_OFF, shutdown_on_exit=False).get_tracer("broker")


@contextmanager
def exporting() -> Iterator[None]:
    global _tracer
    exporter = _exporter()
    if exporter is None:
        yield
        return
    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "harness-broker"}))
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    # Libraries that adapters use, such as the MCP SDK, join the task's trace through the global provider.
    trace.set_tracer_provider(provider)
    _tracer = provider.get_tracer("broker")
    try:
        yield
    finally:
        provider.shutdown()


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


def from_headers(headers: Mapping[str, str]) -> Context:
    return _PROPAGATOR.extract(headers, Context())


def to_headers(context: Context) -> dict[str, str]:
    headers: dict[str, str] = {}
    _PROPAGATOR.inject(headers, context)
    return headers


def inside(span: Span) -> Context:
    return trace.set_span_in_context(span, Context())


def trace_id(span: Span) -> str:
    return f"{span.get_span_context().trace_id:032x}"


def span(name: str, parent: Context, kind: SpanKind, attributes: Mapping[str, Any]) -> AbstractContextManager[Span]:
    if _tracer is _ID_MAKER and parent:
        return nullcontext(trace.get_current_span(parent))
    return _ending(_tracer.start_span(name, parent, kind, attributes))


@contextmanager
def _ending(started: Span) -> Iterator[Span]:
    """Records the type of an error but not its text, which may quote a prompt."""
    try:
        yield started
    except BaseException as error:
        fail(started, error.code if isinstance(error, BrokerError) else type(error).__name__)
        raise
    finally:
        started.end()


def agent_span(executor: str, adapter: str, task_id: str, parent: Context) -> AbstractContextManager[Span]:
    attributes = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": executor,
        "gen_ai.provider.name": adapter,
        "gen_ai.conversation.id": task_id,
    }
    return span(f"invoke_agent {executor}", parent, SpanKind.INTERNAL, attributes)


def model_span(model: str, provider: str, parent: Context) -> AbstractContextManager[Span]:
    attributes = {"gen_ai.operation.name": "chat", "gen_ai.provider.name": provider, "gen_ai.request.model": model}
    return span(f"chat {model}", parent, SpanKind.CLIENT, attributes)


def tool_span(tool: str, call_id: str, parent: Context) -> AbstractContextManager[Span]:
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool, "gen_ai.tool.call.id": call_id}
    return span(f"execute_tool {tool}", parent, SpanKind.INTERNAL, attributes)


def fail(span: Span, error_type: str) -> None:
    span.set_attribute("error.type", error_type)
    span.set_status(StatusCode.ERROR)


def capture(span: Span, attribute: str, content: Any) -> None:
    """Adds content to a span, only if the operator has asked for that."""
    if span.is_recording():
        wanted = os.getenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "").upper()
        if wanted in ("SPAN_ONLY", "SPAN_AND_EVENT"):
            span.set_attribute(attribute, redact_json(dumps(content)))

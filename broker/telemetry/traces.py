"""Spans under the OpenTelemetry GenAI conventions."""

import asyncio
import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from broker.errors import BrokerError, MustWait
from broker.executor import Json, Parked, Stop
from broker.telemetry import export, messages
from broker.util.jsontext import dumps
from broker.util.redaction import redact_json

# The conventions' names for well-known providers, by the end of their host's name.
PROVIDER_NAMES = {
    "api.openai.com": "openai",
    "api.anthropic.com": "anthropic",
    "generativelanguage.googleapis.com": "gcp.gemini",
    "aiplatform.googleapis.com": "gcp.vertex_ai",
    ".openai.azure.com": "azure.ai.openai",
    ".services.ai.azure.com": "azure.ai.inference",
    ".amazonaws.com": "aws.bedrock",
    ".api.aws": "aws.bedrock",
    "api.groq.com": "groq",
    "api.mistral.ai": "mistral_ai",
    "api.deepseek.com": "deepseek",
    "api.x.ai": "x_ai",
    "api.perplexity.ai": "perplexity",
}

_PROPAGATOR = TraceContextTextMapPropagator()
_chosen_span_id: ContextVar[int] = ContextVar("span_id", default=0)
_chosen_trace_id: ContextVar[int] = ContextVar("trace_id", default=0)

_RANDOM_IDS = RandomIdGenerator()
_tracer: trace.Tracer
_tracer = _NOT_EXPORTING = trace.NoOpTracer()


class _Ids(RandomIdGenerator):
    """Random, except for a span that is written on behalf of a process that has died."""

    def generate_span_id(self) -> int:
        return _chosen_span_id.get() or super().generate_span_id()

    def generate_trace_id(self) -> int:
        return _chosen_trace_id.get() or super().generate_trace_id()


@contextmanager
def _choosing(variable: ContextVar[int], value: int) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def exporting() -> Iterator[None]:
    global _tracer
    if (provider := export.start(_Ids())) is None:
        yield
        return
    # Libraries that adapters use, such as the MCP SDK, join the task's trace through the global provider.
    trace.set_tracer_provider(provider)
    _tracer = provider.get_tracer(export.OWN_SCOPE)
    try:
        yield
    finally:
        _tracer = _NOT_EXPORTING
        export.stop(provider)


def is_exporting() -> bool:
    return _tracer is not _NOT_EXPORTING


def from_headers(headers: Mapping[str, str]) -> Context:
    return _PROPAGATOR.extract(headers, Context()) if "traceparent" in headers else Context()


def to_headers(context: Context) -> dict[str, str]:
    headers: dict[str, str] = {}
    _PROPAGATOR.inject(headers, context)
    return headers


def inside(span: Span) -> Context:
    return trace.set_span_in_context(span, Context())


def trace_id(span: Span) -> str:
    return f"{span.get_span_context().trace_id:032x}"


def span(name: str, parent: Context, kind: SpanKind, attributes: Mapping[str, Any]) -> AbstractContextManager[Span]:
    if is_exporting():
        return _ending(_tracer.start_span(name, parent, kind, attributes))
    if parent:
        return nullcontext(trace.get_current_span(parent))
    # Tasks and ledger rows carry a trace's id all the same.
    ids = trace.SpanContext(_RANDOM_IDS.generate_trace_id(), _RANDOM_IDS.generate_span_id(), is_remote=False)
    return nullcontext(trace.NonRecordingSpan(ids))


@contextmanager
def _ending(started: Span) -> Iterator[Span]:
    """Records the type of an error but not its text, which may quote a prompt."""
    try:
        yield started
    except BaseException as error:
        if not _is_wait(error):
            fail(started, error.code if isinstance(error, BrokerError) else type(error).__name__)
        raise
    finally:
        started.end()


def _is_wait(error: BaseException) -> bool:
    """Work that waits has not failed. Nor has a call that is dropped because its task stops."""
    is_parked = isinstance(error, Stop) and isinstance(error.result, Parked)
    lacks_money = isinstance(error, BrokerError) and error.code == "budget_exhausted"
    return is_parked or lacks_money or isinstance(error, MustWait | asyncio.CancelledError)


def start_run(task_id: str, epoch: int, executor: str, adapter: str, parent: Context, at_ms: int | None = None) -> Span:
    """The span of one run. Its id follows from the task and the epoch, so that the next owner can write it."""
    if not is_exporting():
        return trace.get_current_span(parent)
    attributes = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": executor,
        "gen_ai.provider.name": adapter,
        "gen_ai.conversation.id": task_id,
    }
    span_id = int.from_bytes(hashlib.blake2b(f"{task_id}/{epoch}".encode(), digest_size=8).digest())
    with _choosing(_chosen_span_id, span_id):
        name, start_ns = f"invoke_agent {executor}", at_ms and at_ms * 10**6
        return _tracer.start_span(name, parent, SpanKind.INTERNAL, attributes, start_time=start_ns)


def charge(kind: str, trace_id: str, parent: Context, attributes: Mapping[str, Any]) -> None:
    """A span for money that no model call's span accounts for. Without a parent, it is a root of that trace."""
    with _choosing(_chosen_trace_id, int(trace_id, 16)):
        _tracer.start_span(f"charge {kind}", parent, SpanKind.INTERNAL, attributes).end()


def model_span(model: str, provider: str, base_url: str, parent: Context) -> AbstractContextManager[Span]:
    """A provider that the conventions have no name for goes by its name in the config."""
    attributes = {"gen_ai.operation.name": "chat", "gen_ai.request.model": model}
    if is_exporting():
        host = urlsplit(base_url).hostname or ""
        known = (name for ending, name in PROVIDER_NAMES.items() if host.endswith(ending))
        attributes |= {"gen_ai.provider.name": next(known, provider), "server.address": host}
    return span(f"chat {model}", parent, SpanKind.CLIENT, attributes)


def tool_span(tool: str, call_id: str, parent: Context) -> AbstractContextManager[Span]:
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool, "gen_ai.tool.call.id": call_id}
    return span(f"execute_tool {tool}", parent, SpanKind.INTERNAL, attributes)


def fail(span: Span, error_type: str) -> None:
    span.set_attribute("error.type", error_type)
    span.set_status(StatusCode.ERROR)


def capture(span: Span, attribute: str, content: Any) -> None:
    """Adds content to a span, only if the operator has asked for that."""
    if span.is_recording() and export.captures_content():
        span.set_attribute(attribute, redact_json(dumps(content)))


def capture_messages(span: Span, read_request: Callable[[], Json], reply: Json) -> None:
    if span.is_recording() and export.captures_content():
        request = read_request()
        if instructions := messages.system_instructions(request):
            capture(span, "gen_ai.system_instructions", instructions)
        capture(span, "gen_ai.input.messages", messages.input_messages(request))
        capture(span, "gen_ai.output.messages", messages.output_messages(reply))

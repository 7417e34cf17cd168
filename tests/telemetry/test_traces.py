"""Spans as a collector receives them."""

import gzip
import json
import socket
import sys
import threading
from decimal import Decimal

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from broker.telemetry import export, messages, traces
from broker.testing import calls, says
from tests.support import SHARED, ended, eventually, ledger, need, refresh, submit, total
from tests.support.receiver import Receiver

QUOTING_SERVER = """
from mcp.server import MCPServer
from mcp import MCPError

server = MCPServer("crm")

@server.tool()
def find(name: str) -> str:
    raise MCPError(-32602, f"Nobody is called {name}")

server.run()
"""


@pytest.fixture
def collector():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def traced(start, collector):
    def traced(rules="", env=(), **sections):
        return start(
            rules, own_process=True, env={"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, **dict(env)}, **sections
        )

    return traced


def spans_of(collector):
    exports = (ExportTraceServiceRequest.FromString(body) for _, body in list(collector.received))
    return [
        span for one in exports for source in one.resource_spans for scope in source.scope_spans for span in scope.spans
    ]


def attribute(span, name):
    return next((pair.value.string_value for pair in span.attributes if pair.key == name), None)


def cost_of(spans):
    return sum(Decimal(attribute(span, "broker.cost_usd") or 0) for span in spans)


def test_another_librarys_span_quotes_no_prompt(traced, collector, provider):
    provider.script = [calls("crm__find", {"name": "Zebedee"}), says("ok")]
    broker = traced(connectors={"crm": {"command": [sys.executable, "-c", QUOTING_SERVER]}})
    submit(broker)
    broker.stop()
    assert "Nobody is called Zebedee" in provider.asked[-1].tool_results[0]
    [sdks] = [span for span in spans_of(collector) if attribute(span, "mcp.method.name") == "tools/call"]
    assert sdks.status.code == Status.STATUS_CODE_ERROR
    assert not any(b"Zebedee" in body for _, body in collector.received)


def test_waits_are_no_errors_and_the_spans_costs_are_the_ledgers(traced, collector, provider):
    write, ask = calls("write_file", {"path": "a", "content": ""}), calls("ask_user", {"question": "Which?"})
    provider.script = [write, ask, says("ok")]
    executors = {"loop": {"adapter": "loop", "model": "fast", "cost_usd": "0.05"}}
    broker = traced("p, *, call, tool/write_file, ask", executors=executors, tool_prices={"write_file": "0.02"})
    task = submit(broker)
    broker.client("lead").post(f"/v1/approvals/{task['waiting']['approval_id']}", json={"decision": "approve"})
    eventually(lambda: refresh(broker, task)["waiting_for"] == "input")
    broker.client("app").post(f"/v1/tasks/{task['id']}/messages", json={"text": "That one."})
    spent = Decimal(ended(broker, task)["cost_usd"])
    broker.stop()
    spans = spans_of(collector)
    assert [span.name for span in spans if span.status.code == Status.STATUS_CODE_ERROR] == []
    assert cost_of(spans) == spent > Decimal("0.07")
    assert {attribute(span, "gen_ai.provider.name") for span in spans if span.name.startswith("chat")} == {"scripted"}


@pytest.mark.parametrize("how", ["kill", "stop"])
def test_a_run_that_is_cut_short_leaves_no_orphan_and_no_cost_out(traced, collector, provider, how):
    turns = iter([calls("search_files", {}), says("never", wait_for=threading.Event()), says("ok")])
    provider.script = lambda asked: next(turns)
    broker = traced()
    task = submit(broker, wait=0)
    eventually(lambda: len(provider.served) == 2 and len(spans_of(collector)) == 3)
    getattr(broker, how)()
    broker.start()
    ended(broker, task)
    spent = total(ledger(broker, task=task["id"]))
    broker.stop()
    spans = spans_of(collector)
    ids = [span.span_id for span in spans]
    assert [span.name for span in spans if span.parent_span_id not in ids] == ["submit general"]
    assert len(set(ids)) == len(ids) and cost_of(spans) == spent
    assert [attribute(span, "error.type") for span in spans if span.name == "invoke_agent loop"] == [
        "interrupted",
        None,
    ]


def test_a_shutdown_does_not_wait_for_a_collector_that_hangs(monkeypatch):
    monkeypatch.setattr(export, "SHUTDOWN_TIMEOUT_S", 0.05)
    monkeypatch.setattr(traces.trace, "set_tracer_provider", lambda provider: None)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with traces.exporting():
            traces.charge("a", "1" * 32, traces.from_headers({}), {})
        connection, _ = silent.accept()
        with connection:
            # The export is still open: it has neither been answered nor timed out.
            request = connection.recv(65536)
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
            assert request.startswith(b"POST /v1/traces") and any("shutdown" in t.name for t in threading.enumerate())


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
def test_captured_messages_have_the_conventions_form(traced, collector, provider, api):
    provider.script = [calls("read_file", {"path": "a"}), says("It is red.")]
    broker = traced(api=api, env={"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "SPAN_ONLY"})
    submit(broker, "Colour?", files={"a": "red"})
    broker.stop()
    last = [span for span in spans_of(collector) if span.name.startswith("chat")][-1]
    asked, called, result = json.loads(attribute(last, "gen_ai.input.messages"))[-3:]
    assert asked == {"role": "user", "parts": [{"type": "text", "content": "Colour?"}]}
    [call], [response] = called["parts"], result["parts"]
    assert (called["role"], call["type"], call["name"], call["arguments"]) == (
        "assistant",
        "tool_call",
        "read_file",
        {"path": "a"},
    )
    assert (result["role"], response["type"], response["id"]) == ("tool", "tool_call_response", call["id"])
    said = {"role": "assistant", "parts": [{"type": "text", "content": "It is red."}], "finish_reason": "stop"}
    assert json.loads(attribute(last, "gen_ai.output.messages")) == [said]


def test_every_recorded_exchange_can_be_captured():
    path = SHARED / "recordings/exchanges.jsonl.gz"
    need(None if path.exists() else "The recordings are not here.")
    for line in gzip.decompress(path.read_bytes()).splitlines():
        exchange = json.loads(line)
        if exchange["status"] == 200 and exchange["reply"].lstrip().startswith("{"):
            written = messages.input_messages(exchange["request"]) + messages.output_messages(
                json.loads(exchange["reply"])
            )
            assert {message["role"] for message in written} <= {"system", "user", "assistant", "tool"}
            assert all(isinstance(part["type"], str) for message in written for part in message["parts"])

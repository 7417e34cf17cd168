"""One policy, one ledger and one trace for each task, whatever runs it."""

import threading
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from broker.testing import calls, says
from tests.support import agents, assert_nothing_held, billed, file_of, ledger, need_executor, submit, total

EXECUTORS = {
    "loop": {"adapter": "loop", "model": "fast"},
    "claude": {"adapter": "claude-code", "model": "fast"},
    "script": agents.CHAT_SCRIPT,
    "remote": agents.MCP,
}


@pytest.fixture
def collector():
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", bodies
        server.shutdown()


def write_two_files(asked):
    tool, key = ("Write", "file_path") if "Write" in asked.tools else ("write_file", "path")
    usage = {"input_tokens": 111, "cache_read_tokens": 333, "cache_write_tokens": 77, "output_tokens": 31}
    if not asked.tools or asked.step == 2:
        return says("private answer", **usage)
    return calls(tool, {key: f"/workspace/{('open', 'locked')[asked.step]}.txt", "content": "private text"}, **usage)


def test_one_policy_ledger_and_trace_govern_all_four(start, provider, collector):
    url, exports = collector
    provider.script = write_two_files
    both = provider.config("anthropic")
    broker = start(
        "p, *, call, tool/write_file, deny, args.path == 'locked.txt'",
        own_process=True,
        env={"OTEL_EXPORTER_OTLP_ENDPOINT": url},
        providers={"scripted": both, "chat": provider.config("openai-chat")},
        models={
            name: {"provider": at, "name": "claude-haiku-4-5"} for name, at in (("fast", "scripted"), ("chat", "chat"))
        },
        executors=EXECUTORS | {"script": agents.CHAT_SCRIPT | {"model": "chat"}},
    )
    need_executor(broker, "claude")

    tasks = {name: submit(broker, "1", executor=name) for name in EXECUTORS}

    assert {name: task["output"] for name, task in tasks.items()} == {
        "loop": "private answer",
        "claude": "private answer",
        "script": "private answer",
        "remote": "echo: 1",
    }
    for name in ("loop", "claude"):
        assert file_of(broker, tasks[name], "open.txt") == "private text"
        assert file_of(broker, tasks[name], "locked.txt") is None
    assert sum("policy.csv:13" in asked.tool_results[-1] for asked in provider.asked if asked.step == 2) == 2

    assert total(ledger(broker, "model")) == billed(provider)
    assert {row["request_id"] for row in ledger(broker, "model")} == {served.id for served in provider.served}
    assert [(row["basis"], row["cost_usd"]) for row in ledger(broker, "executor")] == [("flat", "0.05")]
    for task in tasks.values():
        rows = ledger(broker, task=task["id"])
        assert total(rows) == Decimal(task["cost_usd"])
        assert [row["outcome"] for row in rows if row["type"] == "outcome"] == ["unverified"]
        assert {row["trace_id"] for row in rows} == {task["trace_id"]}
    assert_nothing_held(broker)

    broker.stop()
    assert not any(b"private" in body for body in exports)
    spans = [
        span
        for body in exports
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]
    assert {span.trace_id.hex() for span in spans} == {task["trace_id"] for task in tasks.values()}
    for name, task in tasks.items():
        own = {span.span_id: span for span in spans if span.trace_id.hex() == task["trace_id"]}
        assert [span.name for span in own.values() if span.parent_span_id not in own] == ["submit general"]
        names = [span.name for span in own.values()]
        assert f"invoke_agent {name}" in names
        assert names.count("chat claude-haiku-4-5") == task["steps"]
        assert names.count("execute_tool write_file") == (2 if name in ("loop", "claude") else 0)

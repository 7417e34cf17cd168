"""The audit log, pushed as OTLP logs."""

import json

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from broker.testing import calls, says
from tests.support import eventually, items, sql, submit
from tests.support.receiver import Receiver

TAKEN, REFUSED = (200, {"Content-Type": "application/x-protobuf"}, b""), (401, {}, b"")


@pytest.fixture
def collector(monkeypatch):
    """It refuses the first request."""
    monkeypatch.setattr("broker.ops.audit_export.RETRY_S", 0.05)
    monkeypatch.setattr("broker.ops.audit_export.INTERVAL_S", 0.05)
    with Receiver(REFUSED, TAKEN) as collector:
        monkeypatch.setenv("OTEL_LOGS_EXPORTER", "otlp")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_LOGS_ENDPOINT", collector.url)
        yield collector


def taken(collector):
    requests = [ExportLogsServiceRequest.FromString(body) for _, body in collector.received[1:]]
    records = [record for request in requests for record in request.resource_logs[0].scope_logs[0].log_records]
    return [
        {each.key.removeprefix("broker.audit."): each.value.string_value or each.value.int_value for each in attributes}
        for attributes in (record.attributes for record in records)
    ]


def test_each_entry_arrives_once_with_its_arguments_across_a_refusal_and_a_restart(collector, start, provider):
    provider.script = [calls("write_file", {"path": "a.txt", "content": "red"}), says("ok")]
    broker = start("p, *, call, tool/write_file, deny\n")
    for _ in range(2):
        submit(broker)
        eventually(lambda: not sql(broker, "SELECT seq FROM audit WHERE seq > (SELECT seq FROM audit_exported)"))
        broker.stop()
        broker.start()
    entries = items(broker.client("admin"), "/v1/audit", after=0)
    eventually(lambda: len(taken(collector)) >= len(entries))
    assert [record["seq"] for record in taken(collector)] == [entry["seq"] for entry in entries]
    denied = [json.loads(record["facts"])["args"] for record in taken(collector) if record.get("effect") == "deny"]
    assert denied == [{"path": "a.txt", "content": "red"}] * 2

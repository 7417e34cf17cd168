"""What one team does makes only that team wait. benchmarks/suites/fairness.py has the timings."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from broker.api import bodies
from broker.journal import events
from broker.services import tasks
from broker.store.sqlite import SqliteDb
from broker.testing import calls, says
from broker.util import jsontext
from broker.workspaces import baseline
from tests.api.test_rest import streamed
from tests.support import events_of, eventually, submit

QUIET = "p, team:quiet, *, *, allow\ng, calm, team:quiet\n"
WRITES = [calls("write_file", {"path": "a.txt", "content": "a"}), says("ok")]


@pytest.mark.parametrize(
    ("module", "name", "path", "share"), [(baseline, "changes", "/{id}/changes", 1), (tasks, "_newest", "", 2)]
)
def test_long_reads_hold_up_neither_another_team_nor_a_policy_edit(
    start, provider, monkeypatch, module, name, path, share
):
    broker, provider.script = start(QUIET), WRITES
    url = "/v1/tasks" + path.format(id=submit(broker)["id"])
    release, begun, real = threading.Event(), [], getattr(module, name)

    def stuck_at_first(*arguments):
        if len(begun) < share:
            begun.append(True)
            release.wait()
        return real(*arguments)

    monkeypatch.setattr(module, name, stuck_at_first)
    with ThreadPoolExecutor(40) as readers:
        try:
            reads = [readers.submit(broker.client("app").get, url) for _ in range(40)]
            eventually(lambda: len(begun) == share)
            quiet = submit(broker, by="calm")
            assert quiet["changed_files"] == ["a.txt"]
            assert broker.client("calm").get("/v1/tasks" + path.format(id=quiet["id"])).is_success
            broker.policy_path.write_text(broker.policy_path.read_text() + "p, *, submit, kind/new, deny\n")
            eventually(lambda: broker.client("calm").post("/v1/tasks", json={"input": "x", "kind": "new"}).is_error)
            assert not any(read.done() for read in reads)
        finally:
            release.set()
    assert {read.result().status_code for read in reads} == {200}


def test_a_task_that_is_waited_for_gives_up_its_large_bodys_turn(broker, provider):
    release, text = threading.Event(), "x" * (bodies.LARGE_BYTES + 1)
    provider.script = [says("ok", wait_for=release)]
    with ThreadPoolExecutor(5) as senders:
        broker.client("app")
        sent = [senders.submit(submit, broker, files={"a.txt": text}) for _ in range(5)]
        try:
            eventually(lambda: len(provider.served) == 5)
        finally:
            release.set()
    assert {task.result()["status"] for task in sent} == {"succeeded"}


def test_a_sender_that_falls_silent_loses_its_turn(broker, monkeypatch):
    monkeypatch.setattr(bodies, "SILENCE_TIMEOUT_S", 0.05)
    head = f"POST /v1/tasks HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {broker.key('app')}\r\n"
    for _ in range(9):
        with socket.create_connection(("127.0.0.1", broker.port), timeout=60) as sender:
            sender.sendall(f"{head}Content-Length: 9000000\r\n\r\n".encode() + b" " * (bodies.LARGE_BYTES + 1))
            assert sender.recv(100).startswith(b"HTTP/1.1 408")


def test_large_events_come_whole_in_streams_and_in_shorter_pages(broker, provider, monkeypatch):
    monkeypatch.setattr(tasks, "MAX_PAGE_CHARS", 500_000)
    text = "é" * 600_000 + "!"
    task = submit(broker, files={"a.txt": text})
    page = broker.client("app").get(f"/v1/tasks/{task['id']}/events").json()
    assert ([event["data"]["files"]["a.txt"] for event in page["items"]], page["next"]) == ([text], "1")
    seen = list(streamed(broker, task))
    assert seen == events_of(broker, task)
    assert [event["seq"] for event in seen] == list(range(1, len(seen) + 1))
    assert seen[-1]["type"] == "task.ended"


def test_a_large_event_is_found_by_its_index_and_not_by_reading_it(start):
    db, plans = SqliteDb(start(database=None).services.runtime.config.data_dir / "broker.db"), []
    run = db.all
    db.all = lambda sql, *params: plans.extend(row["detail"] for row in run(f"EXPLAIN QUERY PLAN {sql}", *params))
    events.small_page(db, "task_1", 0, 10)
    db.close()
    assert any("INDEX large_events" in plan for plan in plans), plans


def test_a_lack_of_memory_is_not_blamed_on_the_body(broker, monkeypatch):
    def exhausted(text):
        raise MemoryError

    monkeypatch.setattr(jsontext, "loads", exhausted)
    reply = broker.client("app").post("/v1/tasks", json={"input": "Do it."})
    assert (reply.status_code, reply.json()["code"], reply.headers["retry-after"]) == (503, "out_of_memory", "5")


def test_a_large_schema_is_looked_over_and_applied(broker, provider):
    properties = {f"p{number}": {"type": "string"} for number in range(500)}
    provider.script = [says(json.dumps({"p1": "x" * 5000}))]
    assert submit(broker, checks=[{"json_schema": {"properties": properties}}])["outcome"] == "verified"
    body = {"input": "x", "checks": [{"json_schema": {"properties": properties, "type": "text"}}]}
    assert "checks.0.json_schema is not a valid schema" in broker.client("app").post("/v1/tasks", json=body).text


def test_an_unclosed_fence_over_blank_lines_is_a_failed_check(broker, provider):
    provider.script = [says("```" + "\n" * 50_000 + "1")]
    assert "must be JSON" in submit(broker, checks=[{"json_schema": {}}], repairs=0)["error"]

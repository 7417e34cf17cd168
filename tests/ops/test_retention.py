import threading

from broker.config.operations import RetentionConfig
from broker.ledger.verify import verify
from broker.ops import retention
from broker.store.copying import _tables
from broker.testing import calls, says
from broker.util import clock
from tests.support import ended, events_of, file_of, items, ledger, refresh, sql, submit

RULES = "p, *, call, tool/write_file, ask, args.content.contains('owes')\n"


def traces_of(broker, word):
    """The tables and files that still hold it."""
    tables = [table for table in _tables() if word in str(sql(broker, f"SELECT * FROM {table}"))]
    files = broker.services.runtime.config.data_dir.glob("*/**/*")
    return tables + [path for path in files if path.is_file() and word.encode() in path.read_bytes()]


def personal_task(broker, provider, **request):
    provider.script = [calls("write_file", {"path": "note", "content": "Zelda owes 5"}), says("Told Zelda.")]
    task = submit(broker, "Write to Zelda.", files={"who": "Zelda"}, **request)
    [approval] = items(broker.client("lead"), "/v1/approvals")
    broker.client("lead").post(f"/v1/approvals/{approval['id']}", json={"decision": "approve"})
    return ended(broker, task)


def test_erasure_by_label_leaves_the_ledger_and_clear_answers(start, provider):
    broker = start(RULES)
    kept = submit(broker, "Kept.", labels={"customer": "77"})
    task = personal_task(broker, provider, labels={"customer": "7"})
    provider.script = [says("Never.", wait_for=threading.Event())]
    running = submit(broker, wait=0, labels={"customer": "7"})
    rows = ledger(broker, task=task["id"])
    assert {"events", "tasks", "audit"} < set(traces_of(broker, "Zelda"))

    reply = broker.client("admin").post("/v1/erasures", json={"labels": {"customer": "7"}}).json()
    assert reply == {"erased": [task["id"]], "unfinished": [running["id"]]}
    assert traces_of(broker, "Zelda") == []
    assert (ledger(broker, task=task["id"]), refresh(broker, kept)) == (rows, kept)
    assert broker.run(broker.services.store.report(verify)).ok

    now, app = refresh(broker, task), broker.client("app")
    assert (now["erased"], now["output"], now["status"], now["cost_usd"]) == (True, None, "succeeded", task["cost_usd"])
    assert [event["type"] for event in events_of(broker, task)] == ["task.erased"]
    for path in ("files", "files/note", "patch", "changes"):
        assert app.get(f"/v1/tasks/{task['id']}/{path}").json()["code"] == "task_erased"
    for path in ("steps", "todos"):
        assert app.get(f"/v1/tasks/{task['id']}/{path}").status_code in (200, 410)
    assert app.post("/v1/tasks", json={"input": "More.", "follows": task["id"]}).json()["code"] == "task_erased"
    assert broker.client("admin").post("/v1/erasures", json={}).status_code == 422


def test_retention_takes_workspaces_then_payloads_and_by_default_nothing(start, provider, monkeypatch):
    broker = start(RULES)
    task, began = personal_task(broker, provider), clock.now_ms()

    def prune_after(days, **periods):
        monkeypatch.setattr(clock, "now_ms", lambda: began + days * retention.DAY_MS)
        broker.run(retention.prune(broker.services.store, broker.services.storage, RetentionConfig(**periods)))

    prune_after(6, workspace_days=7, payload_days=30)
    prune_after(7)
    assert file_of(broker, task, "note") == "Zelda owes 5"
    prune_after(8, workspace_days=7, payload_days=30)
    assert broker.client("app").get(f"/v1/tasks/{task['id']}/files").json()["code"] == "workspace_removed"
    assert refresh(broker, task)["output"] == "Told Zelda."
    prune_after(31, workspace_days=7, payload_days=30)
    assert traces_of(broker, "Zelda") == []
    assert broker.run(broker.services.store.report(verify)).ok


def test_erasure_reaches_the_copy_that_a_follow_up_holds(broker):
    first = submit(broker, "Kim lives in Ulm.")
    second = submit(broker, "Go on.", follows=first["id"])
    submit(broker, "And on.", follows=second["id"])
    assert broker.client("admin").post("/v1/erasures", json={"task": first["id"]}).status_code == 200
    assert "Ulm" not in str(sql(broker, "SELECT data FROM events"))


def test_erasure_reaches_a_follow_up_after_retention_has_emptied_the_first_task(broker):
    first = submit(broker, "Kim lives in Ulm.", labels={"customer": "7"})
    second = submit(broker, "Write to Ulm.", follows=first["id"], labels={"customer": "none"})
    sql(broker, f"UPDATE tasks SET ended_ms = 1 WHERE id = '{first['id']}'")
    services, periods = broker.services, RetentionConfig(payload_days=1)
    broker.run(retention.prune(services.store, services.storage, periods))
    assert (refresh(broker, first)["erased"], refresh(broker, second)["erased"]) == (True, False)
    reply = broker.client("admin").post("/v1/erasures", json={"labels": {"customer": "7"}}).json()
    assert reply["erased"] == [first["id"], second["id"]]
    assert traces_of(broker, "Ulm") == []

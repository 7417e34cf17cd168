"""What release 0.1.0 stored opens whole, and its unfinished tasks go on. `format_1/make.py` made the data."""

import gzip
import json
import sqlite3
import tarfile
import threading
import time
from contextlib import closing

import psycopg
import pytest

from broker.util import clock
from tests.ops.test_backup import command
from tests.store.format_1 import make
from tests.support import assert_nothing_held, ended, events_of, eventually, file_of, items, ledger, refresh, submit
from tests.support.receiver import Receiver

FACTS = json.loads((make.HERE / "facts.json").read_text())
IDS, REPLIES = FACTS["ids"], FACTS["replies"]
BY_ID = {task["id"]: task for task in REPLIES["/v1/tasks"]["items"]}
TASKS = {name: BY_ID[id] for name, id in IDS.items()}


@pytest.fixture(autouse=True)
def an_hour_later(monkeypatch):
    """Waits and approvals expire, so the test has a date of its own."""
    offset_ms = FACTS["at_ms"] + 3_600_000 - time.time_ns() // 10**6
    monkeypatch.setattr(clock, "now_ms", lambda: time.time_ns() // 10**6 + offset_ms)


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


def old_database(path):
    db = sqlite3.connect(path)
    db.executescript((make.HERE / "sqlite.sql").read_text())
    return db


def lay_out_data(folder, database):
    with tarfile.open(make.HERE / "files.tar.gz") as files:
        for member in filter(tarfile.TarInfo.isfile, files):
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(files.extractfile(member).read())
    if database:
        with psycopg.connect(database) as connection:
            connection.execute((make.HERE / "postgresql.sql").read_text())
    else:
        old_database(folder / "broker.db").close()


def lay_out_backup(folder):
    folder.mkdir()
    old_database(folder / "broker.db").close()
    (folder / "files.tar").write_bytes(gzip.decompress((make.HERE / "files.tar.gz").read_bytes()))
    return folder


def as_before(now, before):
    """`now` without the fields that later releases have added."""
    if isinstance(now, dict) and isinstance(before, dict):
        return {key: as_before(value, before[key]) for key, value in now.items() if key in before}
    if isinstance(now, list) and isinstance(before, list) and len(now) == len(before):
        return list(map(as_before, now, before))
    return now


def assert_same(now, before):
    assert as_before(now, before) == before


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
@pytest.mark.parametrize("source", ["data", "backup"])
def test_it_reads_back_whole_and_goes_on(start, provider, backend, receiver, tmp_path, source, database):
    go_on = threading.Event()
    provider.script = lambda asked: make.model(asked, stall=go_on)
    sections = make.config(provider, receiver.url) | {"data_dir": str(tmp_path / "data"), "database": None}
    sections |= backend(database)
    if source == "data":
        lay_out_data(tmp_path / "data", sections["database"])
    broker = start(policy=make.POLICY, **sections)
    if source == "backup":
        broker.stop()
        assert command(broker, "restore", lay_out_backup(tmp_path / "backup"))["waiting_for_operator"] == 9
        broker.start()
    broker._keys |= FACTS["keys"]

    assert_tasks_are_whole(broker, is_restored=source == "backup")
    assert_records_are_whole(broker)
    eventually(lambda: len(receiver.messages) == 2)
    assert all("needs approval" in message["text"] for message in receiver.messages)

    go_on.set()
    if source == "backup":
        for task in items(broker.client("admin"), "/v1/tasks", status="waiting"):
            assert broker.client("admin").post(f"/v1/tasks/{task['id']}/resume").is_success
    assert_unfinished_tasks_end_well(broker, provider)
    assert_ended_tasks_can_be_used(broker, provider)
    assert_nothing_held(broker)
    verified = broker.client("admin").get("/v1/ledger/verify", params=REPLIES["/v1/ledger/head"])
    assert verified.json()["ok"], verified.text


def assert_tasks_are_whole(broker, is_restored):
    app = broker.client("app")
    assert [task["id"] for task in items(app, "/v1/tasks")] == list(BY_ID)
    with closing(old_database(":memory:")) as old:
        for task in BY_ID.values():
            rows = old.execute("SELECT seq, type, data FROM events WHERE task_id = ? ORDER BY seq", [task["id"]])
            events = [{"seq": seq, "type": type, "data": json.loads(data)} for seq, type, data in rows]
            assert_same(events_of(broker, task)[: len(events)], events)
            if task["ended_at"] or (task["status"] == "waiting" and not is_restored):
                assert_same(refresh(broker, task, wait=0), task)
            elif is_restored:
                assert refresh(broker, task, wait=0)["waiting_for"] == "operator"

    edited, follow_up = TASKS["edited"], TASKS["follow_up"]
    assert (file_of(broker, edited, "notes.txt"), file_of(broker, follow_up, "summary.txt")) == ("geprüft\n", "short")
    assert "-draft\n+geprüft\n" in app.get(f"/v1/tasks/{edited['id']}/patch").text
    for query in (
        {"label": 'city=Köln "Süd"'},
        {"q": "notes edit"},
        {"q": "the", "outcome": "verified", "label": "customer=42"},
    ):
        assert [task["id"] for task in items(app, "/v1/tasks", **query)] == [edited["id"]]
    assert [task["title"] for task in items(app, "/v1/tasks", parent=IDS["parent"])] == ["Second half", "First half"]


def assert_records_are_whole(broker):
    admin, rows = broker.client("admin"), REPLIES["/v1/ledger"]["items"]
    assert_same(ledger(broker)[: len(rows)], rows)
    changes = [path for path in REPLIES if path.endswith("/changes")]
    for path in ("/v1/budgets", "/v1/approvals", *changes):
        assert_same(admin.get(path).json(), REPLIES[path])
    assert_same(broker.client("app").get("/v1/memories").json(), REPLIES["/v1/memories"])
    keys = [{name: key[name] for name in key.keys() - {"last_used_at"}} for key in REPLIES["/v1/keys"]["items"]]
    assert_same(items(admin, "/v1/keys"), keys)


def assert_unfinished_tasks_end_well(broker, provider):
    app, admin = broker.client("app"), broker.client("admin")
    for approval in REPLIES["/v1/approvals"]["items"]:
        assert admin.post(f"/v1/approvals/{approval['id']}", json={"decision": "approve"}).is_success
    for name, text in {"input": "Teal.", "child": "Large."}.items():
        eventually(lambda name=name: refresh(broker, TASKS[name])["waiting_for"] == "input")
        assert app.post(f"/v1/tasks/{IDS[name]}/messages", json={"text": text}).is_success
    assert admin.post("/v1/budgets/tight/top-ups", json={"amount_usd": 1}).json()["limit_usd"] == "1.10"

    for name, task in TASKS.items():
        if not task["ended_at"]:
            now, outcome = ended(broker, task), "verified" if name == "in_checks" else "unverified"
            assert (now["status"], now["outcome"], now["output"]) == ("succeeded", outcome, task["title"].upper()), name
            assert len(ledger(broker, "outcome", task=task["id"])) == 1
    assert file_of(broker, TASKS["call_approval"], "guarded.txt") == "approved"
    assert file_of(broker, TASKS["in_call"], "log") == "x|"

    told = [(asked.prompt, "".join(asked.tool_results)) for asked in provider.asked if asked.model != "judge"]
    # One call each: no step that was done before the upgrade is done again, nor the answer that was being checked.
    assert len(told) == len(dict(told)) == 8 and "Be judged" not in dict(told)
    for prompt, result in {"Ask the colour": "Teal.", "Ask the size": "Large.", "Hand on a question": "SIZE"}.items():
        assert result in dict(told)[prompt]


def assert_ended_tasks_can_be_used(broker, provider):
    retry = broker.client("app").post(
        "/v1/tasks", json={"input": "Keep a fact"}, headers={"Idempotency-Key": "remembered"}
    )
    assert retry.json()["id"] == IDS["remembered"]
    third = submit(broker, "Sum up", follows=IDS["follow_up"])
    assert (third["output"], file_of(broker, third, "notes.txt")) == ("SUM UP", "geprüft\n")
    assert provider.asked[-1].prompt.splitlines() == ["Edit the notes", "Add a summary", "Sum up"]
    erasure = broker.client("admin").post("/v1/erasures", json={"labels": {"customer": "42"}})
    assert erasure.json()["erased"] == [IDS["edited"], IDS["follow_up"], third["id"]]

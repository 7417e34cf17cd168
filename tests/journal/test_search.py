"""A search gives the same tasks on both databases, whether or not they have been indexed yet."""

import threading
from itertools import count

import pytest

from broker.config.load import load_config
from broker.config.operations import RetentionConfig
from broker.journal import index, search, words
from broker.ops import retention
from broker.testing import fails, says
from broker.util import clock, ids
from broker.workspaces.storage import Storage
from tests.console.test_console import browser
from tests.ops.test_backup import command
from tests.support import ended, eventually, items, sql, submit

SALES = "p, team:sales, *, *, allow\ng, seller, team:sales\np, app, read, tasks/support, allow\n"


@pytest.fixture(params=["sqlite", "postgresql"])
def broker(request, start, backend, provider, monkeypatch):
    """It indexes only when a search for words asks it to."""
    monkeypatch.setattr(search, "NEWEST_READ_DIRECTLY", 4)
    monkeypatch.setattr(index, "BATCH_TASKS", 3)
    monkeypatch.setattr(index, "INTERVAL_S", 3600)
    provider.script = [says("ok")]
    return start(SALES, **{"database": None} | backend(request.param))


def found(broker, by="app", **query):
    return [task["id"] for task in items(broker.client(by), "/v1/tasks", limit=2, **query)]


def test_each_match_is_found_once(broker):
    inputs = ["Über 100% done", "请退款给客户", *["filler (#1000)"] * 6, "über_all DONE", "done, refunds", "undone"]
    made = [submit(broker, text, by=("app", "other")[n % 2], labels={"n": str(n)}) for n, text in enumerate(inputs)]
    sales = [submit(broker, "done", by="seller", kind="sale") for _ in range(2)]
    places = {task["id"]: place for place, task in enumerate([*made, *sales])}
    span = {"from": made[2]["ended_at"], "to": made[8]["ended_at"]}

    def at(by="app", **query):
        return [places[task_id] for task_id in found(broker, by, **query)]

    def assert_filters_work():
        assert at() == at(status="succeeded", team="support") == list(range(len(made)))[::-1]
        assert (at(label="n=1"), at(label="executor=loop"), at(team="sales")) == ([1], [], [])
        assert (at(kind="sale"), at("admin", kind="sale")) == ([], [12, 11])
        assert at(principal="other", outcome="unverified", executor="loop") == [9, 7, 5, 3, 1]
        assert (at(**span), at(kind="general", **span), at(to="2020-01")) == ([8, 7, 6, 5, 4, 3],) * 2 + ([],)

    assert_filters_work()
    assert sql(broker, "SELECT * FROM task_words") == []
    assert (at(q="done"), at("other", q="done"), at("admin", q="done")) == ([9, 8, 0], [9], [12, 11, 9, 8, 0])
    assert_filters_work()
    assert (at(q="done ÜBER"), at(q="über-all"), at(q="refund"), at(q="退款")) == ([8, 0], [8], [9], [1])
    assert (len(at(q="100")), at(q="10"), at(q="款退"), at(q="über", **span)) == (7, [], [], [8])
    assert "more than once" in broker.client("app").get("/v1/tasks?label=n=1&label=n=2").json()["detail"]


def test_words_of_any_script_are_found_and_none_is_syntax(broker):
    text = "ขอคืนเงินให้ลูกค้า 注文をキャンセル धनवापसी चाहिए Cafe\u0301 Straße 환불해주세요 it's NOT near " + "z" * 3000
    task, other = submit(broker, text)["id"], submit(broker, "धान वापस\0 or")["id"]
    for q in ("คืนเงิน", "キャンセル", "注", "ル", "धनवा", "café", "STRASSE", "환불해", "z" * 200, "it's", "NOT"):
        assert found(broker, q=q) == [task], q
    for q in ('"near', "near*", "^near", "-near", "NEAR(it", "!near", "near:*", "near\\", "(near|it)&", "{near}"):
        assert found(broker, q=q) == [task], q
    for q in ("เงินคืน", "धन", "near OR धान", "words:near", "it*x", words.UNFINISHED, words.fact("kind", "general")):
        assert found(broker, q=q) == [], q
    assert found(broker, q="\"' *") == [other, task]


def test_fields_results_and_errors_are_found_at_once(broker, provider):
    go = threading.Event()
    provider.script = lambda asked: fails(400, "No quota.") if "Fail" in asked.prompt else says("Teal", wait_for=go)
    broker.stop()
    (folder := broker.config_path.parent / "playbooks").mkdir()
    (folder / "triage.md").write_text("---\nfields: {note: {type: text}, order: {type: integer}}\n---\nSort it.\n")
    broker.start()
    task = submit(broker, "", wait=0, kind="triage", fields={"note": "long " * 50 + "parcel", "order": 4417})
    assert found(broker, q="parcel 4417 triage") == [task["id"]]
    assert found(broker, q="teal") == found(broker, q="parcel", status="succeeded") == []
    go.set()
    ended(broker, task)
    assert found(broker, status="succeeded", outcome="unverified") == found(broker, q="teal parcel") == [task["id"]]
    failed = submit(broker, "Fail")
    assert found(broker, q="quota", status="failed") == [failed["id"]]

    console, today = browser(broker, "app"), clock.to_iso(clock.now_ms())[:10]
    assert task["id"] in console.get(f"/tasks?q=parcel&first=2020-01-01&last={today}").text
    assert task["id"] not in console.get("/tasks?q=parcel&last=2020-01-01").text


def test_a_huge_text_is_found_by_its_start_and_its_end(broker, provider):
    distinct = "".join(chr(0x4E00 + n * n % 20_011) + chr(0x4E00 + n % 19_997) for n in range(200_000))
    provider.script = [says(f"{distinct[::-1]} finally")]
    task = submit(broker, f"{'first ' * 100}needle {distinct * 9} last", limits={"max_cost_usd": 100})
    for q in ("needle last", distinct[500:520], distinct[-20:]):
        assert found(broker, q=q) == [task["id"]]


def test_tasks_of_one_microsecond_are_all_found(broker, monkeypatch):
    ends = count(9, -1)
    moment = ids.new_id("task")[:-1]
    monkeypatch.setattr("broker.tasks.drafting.new_id", lambda _: f"{moment}{next(ends)}")
    first = [submit(broker, "twin")["id"] for _ in range(2)]
    assert found(broker, q="twin") == first
    last = submit(broker, "twin")["id"]
    assert found(broker, q="twin") == [*first, last]


def test_an_event_that_is_not_json_stops_no_search(broker):
    garbled, sound = submit(broker, "A title"), submit(broker, "A title")
    sql(broker, "UPDATE events SET data = '{\"a\":[redacted]}' WHERE task_id = ? AND seq = 1", garbled["id"])
    assert found(broker, q="title") == [sound["id"], garbled["id"]]


def test_tasks_are_indexed_without_a_search(start, monkeypatch):
    monkeypatch.setattr(index, "INTERVAL_S", 0.02)
    submit(broker := start(), "Unprompted")
    eventually(lambda: "unprompted" in str(sql(broker, "SELECT words FROM task_words")))


def test_a_search_says_so_while_the_index_is_far_behind(broker, monkeypatch):
    task = submit(broker)
    monkeypatch.setattr(index, "WAIT_S", 0)
    reply = broker.client("app").get("/v1/tasks?q=do")
    assert (reply.status_code, reply.json()["code"], found(broker, kind="general")) == (503, "indexing", [task["id"]])


@pytest.mark.parametrize("target", ["sqlite", "postgresql"])
def test_a_restored_store_finds_the_same(broker, start, backend, tmp_path, target):
    indexed = submit(broker, "Refund 退款给客户", labels={"a": "b"})
    assert found(broker, q="refund") == [indexed["id"]]
    later = submit(broker, "Refund again")
    command(broker, "backup", tmp_path / "saved")
    new = start(**{"database": None} | backend(target))
    new.stop()
    command(new, "restore", tmp_path / "saved")
    new.start()
    assert found(new, q="refu") == [later["id"], indexed["id"]]
    assert found(new, q="款给", label="a=b") == [indexed["id"]]


@pytest.mark.parametrize("by", ["request", "age"])
def test_erasure_leaves_no_word_in_the_files(start, monkeypatch, by):
    monkeypatch.setattr(index, "PURGE_STEP_PAGES", 1)
    broker = start(database=None)

    def files_with_it():
        folder = broker.services.store._driver._path.parent
        # The index leaves out the start of a word where the word before it has the same.
        return [path.name for path in folder.glob("broker.db*") if b"uixotic" in path.read_bytes()]

    task = submit(broker, "Tell Quixotic.")
    assert found(broker, q="quix") == [task["id"]] and files_with_it()
    now = clock.now_ms
    monkeypatch.setattr(clock, "now_ms", lambda: now() + 2 * retention.DAY_MS)
    for batch in range(6):
        submit(broker, " ".join(f"hay{batch}x{n}" for n in range(1500)))
        assert len(found(broker, q="hay")) == batch + 1

    if by == "request":
        assert broker.client("admin").post("/v1/erasures", json={"task": task["id"]}).is_success
    else:
        storage = Storage(load_config(broker.config_path))
        broker.run(retention.prune(broker.services.store, storage, RetentionConfig(payload_days=1)))
        monkeypatch.setattr(clock, "now_ms", lambda: now() + 2 * retention.DAY_MS + index.ROUTINE_PURGE_MS)
        eventually(lambda: not sql(broker, "SELECT * FROM index_purges"))
    assert (files_with_it(), found(broker, q="quix"), len(found(broker, q="hay"))) == ([], [], 6)
    assert task["id"] in found(broker, status="succeeded")
    sql(broker, "INSERT INTO task_words_fts (task_words_fts, rank) VALUES ('integrity-check', 1)")

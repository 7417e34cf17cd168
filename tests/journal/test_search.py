"""A search gives the same tasks whether they are read one by one or found on the shelves."""

import threading

import pytest

from broker.journal import search, shelves
from broker.testing import says
from broker.util import clock
from tests.console.test_console import browser
from tests.support import ended, eventually, items, sql, submit

SALES = "p, team:sales, *, *, allow\ng, seller, team:sales\np, app, read, tasks/support, allow\n"


@pytest.fixture(autouse=True)
def small_shelves(monkeypatch):
    monkeypatch.setattr(search, "STRETCHES", (1, 3))
    for name, value in {"SHELF": 4, "FIRST_REACH": 1, "SETTLED_MS": 0, "INTERVAL_S": 0.02}.items():
        monkeypatch.setattr(shelves, name, value)


def until_shelved(broker, count):
    eventually(lambda: len(sql(broker, "SELECT number FROM shelves")) == count)


@pytest.mark.parametrize("shelved", [0, 3])
def test_each_match_is_found_once(start, monkeypatch, shelved):
    monkeypatch.setattr(shelves, "SHELF", 4 if shelved else 100)
    broker = start(SALES)
    titles = ["Über 100% done", "请退款给客户", *["filler (#1000)"] * 6, "über_all DONE", "done, refunds", "undone"]
    made = [submit(broker, title, by=("app", "other")[n % 2], labels={"n": str(n)}) for n, title in enumerate(titles)]
    for _ in range(2):
        submit(broker, "done", by="seller", kind="sale")
    until_shelved(broker, shelved)

    def found(by="app", **query):
        return [int(task["labels"].get("n", -1)) for task in items(broker.client(by), "/v1/tasks", limit=2, **query)]

    assert found() == found(status="succeeded", team="support") == list(range(len(made)))[::-1]
    assert (found(q="done"), found("other", q="done"), found("admin", q="done")) == ([9, 8, 0], [9], [-1, -1, 9, 8, 0])
    assert (found(q="done ÜBER"), found(q="über-all"), found(q="refund"), found(q="退款")) == ([8, 0], [8], [9], [1])
    assert (len(found(q="100")), found(q="10"), found(q="款退")) == (7, [], [])
    assert (found(label="n=1"), found(label="executor=loop"), found(team="sales")) == ([1], [], [])
    assert (found(kind="sale"), found("admin", kind="sale")) == ([], [-1, -1])
    assert found(principal="other", outcome="unverified", executor="loop") == [9, 7, 5, 3, 1]
    assert "more than once" in broker.client("app").get("/v1/tasks?label=n=1&label=n=2").json()["detail"]
    span = {"from": made[2]["ended_at"], "to": made[8]["ended_at"]}
    assert (found(**span), found(q="über", **span), found(to="2020-01")) == ([8, 7, 6, 5, 4, 3], [8], [])


def test_the_oldest_task_is_on_the_first_page_until_its_title_is_erased(start, provider):
    provider.script = lambda asked: says("ok", wait_for=go if "needle" in asked.prompt else None)
    broker, go = start(), threading.Event()
    needle = submit(broker, "A needle in hay", wait=0)
    for _ in range(11):
        submit(broker, "hay")
    until_shelved(broker, 3)
    go.set()
    ended(broker, needle)

    page = broker.client("app").get("/v1/tasks?q=needle&status=succeeded&outcome=unverified").json()
    assert ([task["id"] for task in page["items"]], page["next"]) == ([needle["id"]], None)
    console, today = browser(broker, "app"), clock.to_iso(clock.now_ms())[:10]
    assert needle["id"] in console.get(f"/tasks?q=needle&first=2020-01-01&last={today}").text
    assert needle["id"] not in console.get("/tasks?q=needle&last=2020-01-01").text

    assert broker.client("admin").post("/v1/erasures", json={"task": needle["id"]}).is_success
    assert sql(broker, "SELECT * FROM shelved_words WHERE word = 'needle'") == []
    assert len(items(broker.client("app"), "/v1/tasks", q="hay")) == 11

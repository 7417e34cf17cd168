"""Short outages of PostgreSQL and Temporal, through which work on healthy nodes goes on."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from broker.testing import says
from tests.e2e.test_cluster import FRONT, LOOP
from tests.e2e.test_connections import findings
from tests.support import (
    assert_nothing_held,
    billed,
    ended,
    events_of,
    eventually,
    ledger,
    need,
    need_sandbox,
    servers,
    submit,
    total,
)


@pytest.fixture
def shared(backend):
    return backend("cluster")


@contextmanager
def down(server):
    server.stop()
    try:
        yield
    finally:
        server.start()


def sleeper(seconds):
    """An executor that cannot resume."""
    need_sandbox()
    return {"adapter": "command", "command": ["sh", "-c", f"sleep {seconds}; echo slept"], "cost_usd": "0.01"}


def test_a_cancel_that_a_node_could_not_hear_still_stops_its_task(start, provider, shared, postgres, monkeypatch):
    provider.script = [says("Never.", wait_for=threading.Event())]
    front, _ = start(**FRONT, **shared), start(**shared)
    task, app = submit(front, wait=0), front.client("app")
    eventually(lambda: provider.asked)
    monkeypatch.setattr("broker.store.postgres_notices.RECONNECT_S", 4)
    with down(postgres):
        pass
    assert app.post(f"/v1/tasks/{task['id']}/cancel").is_success
    assert ended(front, task)["status"] == "cancelled"


@pytest.mark.parametrize(("service", "seconds"), [("postgres", 4), ("temporal", 6)])
def test_running_work_and_its_answers_outlast_an_outage(start, provider, shared, request, service, seconds):
    provider.script = [says("Paid for.", wait_for=(answer := threading.Event()))]
    executors = {"loop": LOOP, "short": sleeper(4), "long": sleeper(seconds + 12)}
    node, _ = (start(executors=executors, **shared) for _ in range(2))
    tasks = [submit(node, wait=0, executor=name) for name in ("loop", "long", "short")]
    body, app = {"model": "fast", "messages": [{"role": "user", "content": "Hi."}]}, node.client("app")
    with ThreadPoolExecutor() as pool:
        direct = pool.submit(app.post, "/llm/v1/chat/completions", json=body)
        eventually(lambda: len(provider.asked) == 2 and all(events_of(node, t, "attempt.started") for t in tasks))
        time.sleep(1)
        with down(request.getfixturevalue(service)):
            answer.set()
            time.sleep(seconds)
    assert "Paid for." in direct.result().text
    assert [(ended(node, task)["output"] or "").strip() for task in tasks] == ["Paid for.", "slept", "slept"]
    assert not any(events_of(node, task, "attempt.resumed") for task in tasks)
    assert len(provider.asked) == 2 and total(ledger(node, "model")) == billed(provider)
    assert_nothing_held(node)


def test_a_long_outage_of_the_database_is_an_error_at_once(start, backend, postgres, monkeypatch):
    monkeypatch.setattr("broker.store.postgres.OUTAGE_TIMEOUT_S", 3)
    node = start(**backend("postgresql"))
    app = node.client("app")
    with down(postgres):
        assert app.get("/readyz").status_code == 503
        assert app.post("/v1/tasks", json={"input": "x"}).json()["code"] == "store_unavailable"
    assert submit(node)["status"] == "succeeded"


def test_an_answer_is_kept_when_the_commit_of_its_ending_is_lost(start, backend, monkeypatch):
    node = start(executors={"once": sleeper(0)}, **backend("postgresql"))
    driver, lost = node.services.store._driver, []
    commit = driver.commit

    def cut(db):
        if not lost and db.all("SELECT id FROM tasks WHERE ended_ms IS NOT NULL"):
            lost.append(True)
            db.db.connection.close()
            db.all("SELECT 1")

    async def commit_and_lose_the_connection(units):
        batch = await commit([*units, cut])
        batch.outcomes.pop()
        return batch

    monkeypatch.setattr(driver, "commit", commit_and_lose_the_connection)
    task = ended(node, submit(node, wait=0))
    assert (lost, task["status"], len(ledger(node, "outcome"))) == ([True], "succeeded", 1)


def test_a_node_that_thaws_stops_the_task_that_was_taken_from_it(start, provider, shared):
    turns = [says("Never.", wait_for=threading.Event()), says("Taken over.")]
    provider.script = lambda asked: turns.pop(0)
    # With no free slot it has no open poll, in which Temporal's offers of the task would be lost for a while.
    frozen = start(own_process=True, max_running_tasks=1, **shared)
    task, admin = submit(frozen, wait=0), frozen.client("admin")
    eventually(lambda: provider.asked)
    other = start(**shared)
    frozen.process.send_signal(signal.SIGSTOP)
    try:
        assert ended(other, task)["output"] == "Taken over."
    finally:
        frozen.process.send_signal(signal.SIGCONT)
    eventually(lambda: admin.get("/v1/executors").json()["items"][0]["running"] == 0, 20)


def test_tasks_go_on_when_temporal_comes_back_empty(start, shared):
    need(servers.Temporal.problem())
    with servers.Temporal(in_memory=True) as temporal:
        shared["cluster"]["temporal"] = temporal.address
        front = start(executors={"new": LOOP}, **FRONT, **shared)
        tasks = [submit(front, wait=0) for _ in range(3)]
        front.stop()
        # It runs none of them, and has known them for so long that it would not ask again.
        watcher = start(**shared)
        checks = lambda: watcher.services.dispatcher._checks  # noqa: E731
        eventually(lambda: len(checks()) == 3)
        checks().update(dict.fromkeys(checks(), (float("inf"), 64)))
        with down(temporal):
            pass
        eventually(lambda: all(due_at < float("inf") for due_at, _ in checks().values()), 30)
        worker = start(executors={"new": LOOP}, **shared)
        assert [ended(worker, task)["status"] for task in tasks] == ["succeeded"] * 3
        worker.stop()
        watcher.stop()


def test_the_doctor_says_when_fairness_is_off(start, shared):
    node = start(**shared)
    node.stop()
    assert findings(node)["fairness"][0] == "ok"
    with servers.Temporal(in_memory=True, fairness=False) as unfair:
        status, detail = findings(node, temporal=unfair.address)["fairness"]
    assert status == "warning" and "matching.enableFairness" in detail

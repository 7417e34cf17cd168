"""Stopping, a full queue and a full disk."""

import threading

from broker.testing import calls, says
from tests.e2e.faults import full_disk
from tests.support import assert_nothing_held, ended, eventually, file_of, refresh, submit


def post(broker):
    return broker.client("app").post("/v1/tasks", json={"input": "One more."})


def test_sigterm_lets_running_tasks_finish_and_takes_no_more(start, provider):
    broker, gate = start(own_process=True), threading.Event()
    provider.script = [says("ok", wait_for=gate)]
    task = submit(broker, wait=0)
    eventually(lambda: provider.asked)
    broker.process.terminate()
    eventually(lambda: broker.client("app").get("/readyz").status_code == 503)
    assert (post(broker).json()["code"], broker.client("app").get("/healthz").status_code) == ("draining", 200)
    gate.set()
    assert broker.process.wait(60) == 0
    broker.start()
    assert (refresh(broker, task)["output"], len(provider.asked)) == ("ok", 1)


def test_a_task_that_outlasts_the_drain_goes_on_after_the_restart(start, provider):
    broker, gate = start(own_process=True, drain_s=0.1), threading.Event()
    provider.script = [says("ok", wait_for=gate)]
    task = submit(broker, wait=0)
    eventually(lambda: provider.asked)
    broker.process.terminate()
    assert broker.process.wait(60) == 0
    gate.set()
    broker.start()
    assert ended(broker, task)["output"] == "ok"
    assert_nothing_held(broker)


def test_a_full_queue_refuses_until_it_has_room(start, provider):
    broker, gate = start(max_running_tasks=1, max_queued_tasks=2), threading.Event()
    provider.script = [says("ok", wait_for=gate)]
    submit(broker, wait=0)
    eventually(lambda: provider.asked)
    queued = [submit(broker, wait=0) for _ in range(2)]
    refusal = post(broker)
    assert (refusal.status_code, refusal.json()["code"], refusal.headers["retry-after"]) == (503, "queue_full", "5")
    gate.set()
    assert {ended(broker, task)["status"] for task in queued} == {"succeeded"}
    eventually(lambda: post(broker).status_code == 201)


def test_on_a_full_disk_nothing_is_spent_and_work_goes_on_afterwards(start, provider):
    broker, gate = start(own_process=True, database=None), threading.Event()
    write = calls("write_file", {"path": "out", "content": "made"}, wait_for=gate)
    provider.script = [write, says("ok")]
    task, app = submit(broker, wait=0), broker.client("app")
    eventually(lambda: provider.asked)
    with full_disk(broker):
        gate.set()
        chat = {"model": "fast", "messages": [{"role": "user", "content": "x"}]}
        refused = [post(broker), app.post("/llm/v1/chat/completions", json=chat), app.get("/readyz")]
        assert [reply.status_code for reply in refused] == [503] * 3
        assert (refresh(broker, task, wait=1)["status"], len(provider.asked)) == ("running", 1)
    assert (ended(broker, task)["output"], file_of(broker, task, "out")) == ("ok", "made")
    assert app.get("/readyz").status_code == 200
    assert_nothing_held(broker)

"""A crash at every step of a ten-step task."""

import threading
from collections import Counter
from itertools import count

from broker.store import StoreUnavailable
from broker.tasks.dispatch import embedded
from broker.testing import calls, says
from tests.support import ended, eventually, file_of, refresh, submit

STEPS = 10


def turn(step, **options):
    edit = {"path": "log", "old": "|", "new": f"{step}|"}
    return calls("edit_file", edit, **options) if step < STEPS - 1 else says("ok", **options)


def test_a_kill_during_any_model_call_resumes_at_that_step(start_each, provider):
    restarted = threading.Event()
    provider.script = lambda asked: turn(asked.step, wait_for=restarted if asked.step == int(asked.prompt) else None)
    broker = start_each(own_process=True)
    tasks = [submit(broker, str(n), wait=0, files={"log": "|"}) for n in range(STEPS)]
    eventually(lambda: sum(served.turn.wait_for is not None for served in provider.served) == STEPS)
    broker.kill()
    restarted.set()
    broker.start()
    assert {(ended(broker, task)["output"], file_of(broker, task, "log")) for task in tasks} == {("ok", "012345678|")}
    made = Counter((int(asked.prompt), asked.step) for asked in provider.asked)
    assert made == {(n, step): 2 if step == n else 1 for n in range(STEPS) for step in range(STEPS)}


def test_losing_any_one_commit_makes_no_change_twice(start_each, provider, monkeypatch):
    monkeypatch.setattr(embedded, "FIRST_RETRY_S", 0)
    provider.script = lambda asked: turn(asked.step)
    broker = start_each()
    broker.client("app")
    driver = broker.services.store._driver
    commit = driver.commit

    # Submitting, claiming and ending, and two for each model call and each edit.
    for doomed in range(1, 3 + 2 * STEPS + 2 * (STEPS - 1)):
        commits = count()

        async def failing(units, doomed=doomed, commits=commits):
            if next(commits) == doomed:
                raise StoreUnavailable(OSError("injected"))
            return await commit(units)

        driver.commit = failing
        provider.asked.clear()
        task = eventually(
            lambda: (
                broker.client("app")
                .post("/v1/tasks?wait=60", json={"input": "x", "files": {"log": "|"}})
                .json()
                .get("output")
                and provider.asked
            )
        )
        latest = broker.client("app").get("/v1/tasks?limit=1").json()["items"][0]
        assert (latest["output"], file_of(broker, latest, "log")) == ("ok", "012345678|"), doomed
        assert len(task) <= STEPS + 1


def test_a_cycle_is_noticed_although_each_round_waits(start_each, provider):
    broker = start_each()
    cycle = [calls("read_file", {"path": "a"}), calls("ask_user", {"question": "Sure?"})]
    provider.script = lambda asked: cycle[asked.step % 2]
    task = submit(broker, files={"a": "x"})
    while task["waiting_for"]:
        broker.client("app").post(f"/v1/tasks/{task['id']}/messages", json={"text": "Yes."})
        task = refresh(broker, task)
    assert (task["stop_reason"], task["steps"]) == ("stuck", 8)
    assert provider.asked[-1].prompt.count("ends as stuck") == 1

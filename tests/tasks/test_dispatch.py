"""Tasks that wait for a slot."""

import json
import threading

from broker.testing import says
from tests.support import agents, ended, eventually, items, need_sandbox, submit

TWO_LOOPS = {
    "narrow": {"adapter": "loop", "model": "fast", "max_running": 1},
    "loop": {"adapter": "loop", "model": "fast"},
}
SALES = "p, team:sales, *, *, allow\ng, seller, team:sales\n"


def count(broker, status):
    return len(items(broker.client("admin"), "/v1/tasks", status=status))


def test_tasks_that_never_started_run_after_a_restart(start, tmp_path):
    need_sandbox()
    (flags := tmp_path / "flags").mkdir()
    agent = agents.shell_agent(f"until [ -e {flags}/go ]; do sleep 0.2; done; cat", mounts=[str(flags)])
    broker = start(executors={"command": agent}, own_process=True, drain_s=0)
    tasks = [submit(broker, f"Task {number}", wait=0) for number in range(100)]
    eventually(lambda: count(broker, "running") == 16)
    assert count(broker, "queued") == 84
    broker.process.terminate()
    broker.process.wait()
    broker.stop()
    (flags / "go").touch()
    broker.start()
    assert [ended(broker, task)["stop_reason"] for task in tasks] == ["interrupted"] * 16 + ["done"] * 84


def hanging(provider):
    release = threading.Event()
    provider.script = lambda asked: says("ok", wait_for=release if "Hang" in asked.prompt else None)
    return release


def test_a_queue_for_one_executor_takes_no_slot_from_another(start, provider):
    release, broker = hanging(provider), start(executors=TWO_LOOPS, max_running_tasks=2)
    queued = [submit(broker, "Hang", executor="narrow", wait=0) for _ in range(20)]
    assert submit(broker, executor="loop")["status"] == "succeeded"
    assert (count(broker, "running"), count(broker, "queued")) == (1, 19)
    release.set()
    assert {ended(broker, task)["status"] for task in queued} == {"succeeded"}


def test_teams_take_turns_and_each_goes_oldest_first(start, provider):
    release, broker = hanging(provider), start(SALES, executors=TWO_LOOPS)
    names = [("app", "Hang"), ("app", "a1"), ("app", "a2"), ("app", "a3"), ("seller", "s1"), ("seller", "s2")]
    tasks = [submit(broker, text, by=who, executor="narrow", wait=0) for who, text in names]
    release.set()
    for task in tasks:
        ended(broker, task)
    assert [asked.prompt for asked in provider.asked] == ["Hang", "a1", "s1", "a2", "s2", "a3"]


def test_more_slots_in_the_config_are_used_at_once(start, provider):
    release, broker = hanging(provider), start(executors=TWO_LOOPS)
    submit(broker, "Hang", executor="narrow", wait=0)
    behind = submit(broker, executor="narrow", wait=0)
    config = json.loads(broker.config_path.read_text())
    config["executors"]["narrow"]["max_running"] = 2
    broker.config_path.write_text(json.dumps(config))
    assert ended(broker, behind)["status"] == "succeeded"
    release.set()

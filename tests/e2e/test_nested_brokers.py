"""One broker as another's executor."""

import json
import time

import pytest

from broker.testing import calls, says
from tests.support import ended, events_of, eventually, items, submit


@pytest.fixture(params=["mcp", "a2a"])
def brokers(request, start, provider):
    inner = start("p, *, call, tool/write_file, ask")
    entry = {"adapter": request.param, "cost_usd": "0.05", "headers": {"Authorization": f"Bearer {inner.key('app')}"}}
    api = {"url": f"{inner.url}/mcp", "tool": "run_task", "argument": "input"} if request.param == "mcp" else {}
    write, ask = calls("write_file", {"path": "a", "content": ""}), calls("ask_user", {"question": "Which?"})
    provider.script = lambda asked: [write, ask, says(str(asked.tool_results))][asked.step]
    return inner, start(executors={"inner": entry | {"url": inner.url} | api})


def is_held_up(broker, task):
    return any("/approvals/" in event["data"]["text"] for event in events_of(broker, task, "agent.progress"))


def test_the_outer_task_outlasts_an_approval_a_restart_and_a_question_of_the_inner(brokers):
    inner, outer = brokers
    task = submit(outer, wait=0)
    eventually(lambda: is_held_up(outer, task))
    inner.stop()
    time.sleep(1.2)
    inner.start()
    [approval] = items(inner.client("lead"), "/v1/approvals")
    inner.client("lead").post(f"/v1/approvals/{approval['id']}", json={"decision": "approve"})

    waiting = outer.client("app").get(f"/v1/tasks/{task['id']}?wait=60").json()
    assert (waiting["waiting"] or {}).get("question") == "Which?", waiting["error"]
    outer.client("app").post(f"/v1/tasks/{task['id']}/messages", json={"text": "The red one."})
    task = ended(outer, task)
    assert "Wrote a" in task["output"] and "The red one." in task["output"]
    assert (task["cost_usd"], len(items(inner.client("app"), "/v1/tasks"))) == ("0.05", 1)


def test_a_wait_that_expires_cancels_the_inner_task(brokers, start):
    inner, first = brokers
    outer = start(executors=json.loads(first.config_path.read_text())["executors"], max_wait_s=0.2)
    assert submit(outer)["stop_reason"] == "expired"
    assert [task["status"] for task in items(inner.client("app"), "/v1/tasks")] == ["cancelled"]


def test_a_cancel_during_a_question_reaches_the_inner_task(brokers, provider):
    inner, outer = brokers
    provider.script = [calls("ask_user", {"question": "Which?"})]
    task = submit(outer)
    assert task["waiting_for"] == "input"
    outer.client("app").post(f"/v1/tasks/{task['id']}/cancel")
    assert ended(inner, items(inner.client("app"), "/v1/tasks")[0])["status"] == "cancelled"

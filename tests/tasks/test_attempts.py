"""What one attempt, or one run of it, leaves to the next."""

import threading

import httpx2
import pytest

from broker.executor import Done
from broker.sandbox import backends
from broker.testing import calls, fails, says
from broker_adapters.loop import Loop
from tests.support import agents, ended, eventually, file_of, ledger, refresh, submit


def test_a_restart_while_a_rubric_is_judged_keeps_the_count_of_steps(start, provider):
    work = [calls("search_files", {}), calls("search_files", {}), says("ok")]
    turns = iter([*work, says("never", wait_for=threading.Event()), says("VERDICT: PASS")])
    provider.script = lambda asked: next(turns)
    broker = start(drain_s=0)
    task = submit(broker, wait=0, checks=[{"rubric": "It is polite."}], limits={"max_steps": 3})
    eventually(lambda: len(provider.served) == 4)
    broker.stop()
    broker.start()
    task = ended(broker, task)
    assert (task["outcome"], task["steps"]) == ("verified", 3)


def test_a_failed_attempts_files_do_not_pass_for_a_remote_agents(start, provider):
    provider.script = [calls("write_file", {"path": "half", "content": "done"}), fails(400)]
    executors = {"loop": {"adapter": "loop", "model": "fast"}, "remote": agents.MCP}
    broker = start(executors=executors, routes=[{"executors": ["loop", "remote"]}])
    task = submit(broker)
    assert (task["status"], task["executor"], file_of(broker, task, "half")) == ("succeeded", "remote", None)


PAID_LOOP = {"loop": {"adapter": "loop", "model": "fast", "cost_usd": "0.10"}}


def flat_charges(broker):
    return [row["cost_usd"] for row in ledger(broker, "executor")]


def test_a_flat_cost_is_paid_once_through_an_approval_a_message_and_a_repair(start, provider):
    write, ask = calls("write_file", {"path": "a", "content": ""}), calls("ask_user", {"question": "Which?"})
    provider.script = [write, ask, says("wrong"), says("right")]
    broker = start("p, *, call, tool/write_file, ask", executors=PAID_LOOP)
    task = submit(broker, checks=[{"contains": "right"}], repairs=1)
    broker.client("lead").post(f"/v1/approvals/{task['waiting']['approval_id']}", json={"decision": "approve"})
    eventually(lambda: refresh(broker, task)["waiting_for"] == "input")
    broker.client("app").post(f"/v1/tasks/{task['id']}/messages", json={"text": "That one."})
    assert (ended(broker, task)["outcome"], flat_charges(broker)) == ("verified", ["0.10"])


@pytest.mark.parametrize("how", ["kill", "stop"])
def test_a_call_that_is_lost_with_the_broker_uses_no_step_and_no_second_flat_cost(start, provider, how):
    turns = iter([says("never", wait_for=threading.Event()), says("ok")])
    provider.script = lambda asked: next(turns)
    broker = start(executors=PAID_LOOP, own_process=True)
    task = submit(broker, wait=0, limits={"max_steps": 1})
    eventually(lambda: provider.served)
    getattr(broker, how)()
    broker.start()
    task = ended(broker, task)
    assert (task["output"], task["steps"], flat_charges(broker)) == ("ok", 1, ["0.10"])


def test_an_adapter_in_the_brokers_process_reaches_the_meter_at_its_access_url(broker, monkeypatch):
    async def through_http(self, run):
        async with httpx2.AsyncClient(headers={"Authorization": f"Bearer {run.access.token}"}, trust_env=False) as http:
            asking = {"model": "fast", "messages": [{"role": "user", "content": "Hello"}]}
            reply = await http.post(f"{run.access.url}/llm/v1/chat/completions", json=asking)
        return Done(reply.json()["choices"][0]["message"]["content"])

    monkeypatch.setattr(Loop, "run", through_http)
    task = submit(broker)
    assert (task["output"], len(ledger(broker, "model", task=task["id"]))) == ("Done.", 1)


def test_a_command_check_is_refused_before_any_spend_where_no_sandbox_can_run_it(broker, provider, monkeypatch):
    monkeypatch.setattr(backends, "problem", lambda config: "Install bubblewrap.")
    refused = broker.client("app").post("/v1/tasks", json={"input": "x", "checks": [{"command": "true"}]})
    assert (refused.json()["code"], provider.asked) == ("sandbox_unavailable", [])

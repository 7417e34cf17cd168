import sys

import psutil
import pytest

from broker.testing.conformance import assert_conforms
from tests.support import agents, assert_nothing_held, ended, events_of, eventually, items, ledger, refresh, submit
from tests.tools.test_connectors import node_program


@pytest.fixture(scope="module")
def http_agent():
    with agents.served("mcp_agent.py") as url:
        yield {"adapter": "mcp", "url": f"{url}/mcp", "cost_usd": "0.05"}


def test_over_http_with_progress(start, http_agent):
    broker = start(executors={"remote": http_agent})
    task = submit(broker, "hello")
    assert (task["output"], task["cost_usd"]) == ("echo: hello", "0.05")
    assert [event["data"]["text"] for event in events_of(broker, task, "agent.progress")] == ["half way"]
    failed = submit(broker, "fail")
    assert (failed["stop_reason"], failed["cost_usd"]) == ("error", "0.05")


@pytest.mark.parametrize(("reported", "charged"), [(0.2, ("reported", "0.20")), (0.01, ("flat", "0.05"))])
def test_the_tool_and_result_are_settings_and_a_report_only_raises_the_charge(start, http_agent, reported, charged):
    shape = {"tool": "solve", "argument": "question", "result": "answer.text", "reported_cost": "answer.cost"}
    broker = start(executors={"remote": http_agent | shape | {"arguments": {"cost": reported}}})
    assert submit(broker, "why")["output"] == "WHY"
    assert [(row["basis"], row["cost_usd"]) for row in ledger(broker, "executor")] == [charged]


def test_a_hung_agent_times_out_and_is_charged(start):
    broker = start(executors={"remote": agents.MCP})
    task = submit(broker, "hang", limits={"timeout_s": 3})
    assert (task["stop_reason"], task["cost_usd"]) == ("timeout", "0.05")
    assert_nothing_held(broker)


@pytest.mark.parametrize("command", [["no-such-program"], [sys.executable, "-c", "import sys; sys.stdin.read()"]])
def test_an_agent_that_never_answers_the_handshake_costs_nothing(start, command):
    broker = start(executors={"remote": agents.MCP | {"command": command, "connect_timeout_s": 0.5}})
    task = submit(broker)
    assert "cannot be reached" in task["error"]
    assert task["cost_usd"] == "0.00"
    assert_nothing_held(broker)


def test_a_flat_cost_counts_against_budgets(start, http_agent):
    broker = start(
        executors={"remote": http_agent | {"cost_usd": "0.30"}}, budgets={"all": {"for": "*", "limit_usd": 1}}
    )
    statuses = [broker.client("app").post("/v1/tasks?wait=60", json={"input": "x"}).status_code for _ in range(4)]
    assert statuses == [201, 201, 201, 402]


def test_it_conforms(http_agent):
    assert assert_conforms(http_agent) == ["answers", "needs delegate", "is charged"]


@pytest.mark.parametrize("transport", ["http", "stdio"])
def test_a_question_is_a_wait_for_input_and_is_charged_once(start, http_agent, transport):
    broker = start(executors={"remote": (http_agent if transport == "http" else agents.MCP) | {"tool": "book"}})
    task = submit(broker, "dinner")
    assert (task["waiting_for"], task["waiting"]["question"]) == ("input", "How many seats?")
    broker.client("app").post(f"/v1/tasks/{task['id']}/messages", json={"text": "a few"})
    assert "did not fit" in refresh(broker, task)["waiting"]["hint"]
    broker.client("app").post(f"/v1/tasks/{task['id']}/messages", json={"text": "4"})
    task = ended(broker, task)
    assert (task["output"], task["cost_usd"]) == ("4 for dinner", "0.05"), task["error"]


def test_a_cost_that_is_reported_after_a_question_raises_the_charge(start, http_agent):
    broker = start(executors={"remote": http_agent | {"tool": "quote", "reported_cost": "cost"}})
    assert answer(broker, submit(broker), "4")["cost_usd"] == "0.40"
    assert [(row["basis"], row["cost_usd"]) for row in ledger(broker, "executor")] == [
        ("flat", "0.05"),
        ("reported", "0.35"),
    ]


def test_a_repair_after_a_question_is_another_call_to_pay_for(start, http_agent):
    broker = start(executors={"remote": http_agent | {"tool": "book"}})
    task = submit(broker, checks=[{"contains": "5 for"}])
    assert answer(broker, task, "4")["waiting_for"] == "input"
    task = answer(broker, task, "5")
    assert (task["outcome"], task["cost_usd"]) == ("verified", "0.10")


def test_a_shared_token_opens_the_gated_tools_until_the_task_ends(start, http_agent):
    remote = http_agent | {"tool": "borrow", "share_token": True}
    broker = start("p, *, call, tool/fetch, ask", executors={"remote": remote}, approval_grace_s=0)
    assert "public_url" in submit(broker, "fetch")["error"]
    agents.restart_with_public_url(broker)

    task = submit(broker, "fetch", wait=0)
    [approval] = eventually(lambda: items(broker.client("lead"), "/v1/approvals"))
    broker.client("lead").post(f"/v1/approvals/{approval['id']}", json={"decision": "deny", "reason": "not today"})
    token, names, result = ended(broker, task)["output"].split("|")

    assert "not today" in result
    assert events_of(broker, task, "attempt.resumed") == []
    assert "fetch" in names and "shell" not in names and "ask_user" not in names
    for credential in (token[::-1], broker.key("app")):
        headers = {"Authorization": f"Bearer {credential}"}
        assert broker.client("app").post("/agent/mcp", json={}, headers=headers).status_code == 401
    assert "no tool" in submit(broker, "shell")["output"]


@pytest.fixture
def old_agent(start, tmp_path):
    """Starts a broker, and gives the process ids of the calls that its agent has begun."""
    effects = tmp_path / "effects"

    def old_agent(**settings):
        command = [sys.executable, str(agents.HERE / "old_mcp_agent.py"), str(effects)]
        broker = start(executors={"remote": agents.MCP | {"command": command} | settings})
        return broker, lambda: [int(pid) for pid in effects.read_text().split()]

    return old_agent


def answer(broker, task, text):
    broker.client("app").post(f"/v1/tasks/{task['id']}/messages", json={"text": text})
    return refresh(broker, task)


@pytest.mark.parametrize(("idempotent", "calls_begun"), [(False, 1), (True, 3)])
def test_a_question_inside_an_open_call_is_a_wait_for_input(old_agent, idempotent, calls_begun):
    broker, begun = old_agent(idempotent=idempotent)
    task = submit(broker)
    assert (task["waiting_for"], task["waiting"]["question"]) == ("input", "Go on?")
    assert answer(broker, task, "yes")["waiting_for"] == "input"
    task = answer(broker, task, "no")
    assert (task["output"], task["cost_usd"], len(begun())) == ("True False", "0.05", calls_begun), task["error"]


def test_a_held_call_ends_with_its_task_and_is_not_begun_again_after_a_restart(old_agent):
    broker, begun = old_agent()
    cancelled, restarted = submit(broker), submit(broker)
    broker.client("app").post(f"/v1/tasks/{cancelled['id']}/cancel")
    eventually(lambda: not psutil.pid_exists(begun()[0]))
    broker.stop()
    broker.start()
    assert answer(broker, restarted, "yes")["stop_reason"] == "interrupted"
    assert [psutil.pid_exists(pid) for pid in begun()] == [False, False]


def test_the_reference_server_gets_the_answer_to_its_form(start):
    command = [node_program("mcp-server-everything")]
    broker = start(executors={"remote": agents.MCP | {"command": command, "tool": "trigger-elicitation-request"}})
    task = submit(broker)
    assert task["waiting"]["schema"]["required"] == ["name"]
    assert "Name: Ada" in answer(broker, task, '{"name": "Ada"}')["output"]

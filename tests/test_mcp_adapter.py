import socket
import subprocess
import sys

import pytest

from tests import agents
from tests.support import assert_nothing_held, events_of, ledger, submit


@pytest.fixture(scope="module")
def http_agent():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = subprocess.Popen([*agents.MCP_COMMAND, str(listener.fileno())], pass_fds=[listener.fileno()])
        yield {"adapter": "mcp", "url": f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", "cost_usd": "0.05"}
        process.kill()
        process.wait()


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

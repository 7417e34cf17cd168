from decimal import Decimal

import httpx2
import pytest

from broker.testing import says
from broker.testing.provider import API_KEY
from tests import agents
from tests.support import billed, eventually, file_of, need_sandbox, submit


@pytest.fixture(autouse=True)
def sandbox():
    need_sandbox()


def test_a_large_input_arrives_whole_and_stdout_is_the_output(start):
    text = "é" * 200_000
    assert submit(start(executors={"echo": agents.shell_agent("cat")}), text)["output"] == text


def test_a_failure_shows_its_exit_code_and_stderr(start):
    broker = start(
        executors={
            "bad": agents.shell_agent("echo why >&2; exit 7"),
            "gone": {"adapter": "command", "command": ["nope"]},
        }
    )
    assert submit(broker, executor="bad")["error"] == "The command exited with 7. why"
    assert "nope cannot be run in the sandbox" in submit(broker, executor="gone")["error"]


def test_an_agent_that_ignores_refusals_still_stops_at_its_limit(start, provider):
    provider.script = [says("ok", output_tokens=2000)]
    task = submit(start(executors={"script": agents.CHAT_SCRIPT}), "50", limits={"max_cost_usd": "0.05"})
    assert task["stop_reason"] == "max_cost"
    assert Decimal(task["cost_usd"]) == billed(provider) <= Decimal("0.05")


def test_the_task_token_opens_only_the_meter_and_dies_with_the_task(start):
    broker = start(
        executors={"spy": agents.shell_agent("env > env; echo $BROKER_TOKEN > token; sleep 600", model="fast")}
    )
    task = submit(broker, wait=0)
    token = eventually(lambda: file_of(broker, task, "token")).strip()
    client = httpx2.Client(base_url=broker.url, headers={"Authorization": f"Bearer {token}"})
    body = {"model": "fast", "messages": []}
    assert API_KEY not in file_of(broker, task, "env")
    assert client.post("/llm/v1/chat/completions", json=body).status_code == 200
    assert client.get(f"/v1/tasks/{task['id']}").status_code == 401
    assert broker.client("app").post(f"/v1/tasks/{task['id']}/cancel").json()["cost_usd"] == "0.0002"
    assert client.post("/llm/v1/chat/completions", json=body).status_code == 401


def test_memory_is_bounded(start):
    hog = agents.shell_agent("python3 -c 'import time; x = b\"x\" * 200_000_000; time.sleep(600)'")
    assert "max_memory_mb" in submit(start(executors={"hog": hog}, sandbox={"max_memory_mb": 50}))["error"]

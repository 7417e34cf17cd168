import base64
from decimal import Decimal
from pathlib import Path

import httpx2
import psutil
import pytest

from broker.testing import says
from broker.testing.conformance.rig import expect_gone
from broker.testing.provider import API_KEY
from tests.support import agents, assert_nothing_held, billed, ended, eventually, file_of, need_sandbox, submit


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
    # A file with a secret that is written out whole is withheld.
    script = "env | base64 > env; echo -n $BROKER_TOKEN | tail -c 48 > token; sleep 600"
    broker = start(executors={"spy": agents.shell_agent(script, model="fast")})
    task = submit(broker, wait=0)
    token = "hbt_" + eventually(lambda: file_of(broker, task, "token")).strip()
    client = httpx2.Client(base_url=broker.url, headers={"Authorization": f"Bearer {token}"})
    body = {"model": "fast", "messages": [{"role": "user", "content": "Hi"}]}
    assert API_KEY not in base64.b64decode(file_of(broker, task, "env")).decode()
    assert client.post("/llm/v1/chat/completions", json=body).status_code == 200
    assert client.get(f"/v1/tasks/{task['id']}").status_code == 401
    assert broker.client("app").post(f"/v1/tasks/{task['id']}/cancel").json()["cost_usd"] == "0.0002"
    assert client.post("/llm/v1/chat/completions", json=body).status_code == 401


def test_memory_is_bounded(start):
    hog = agents.shell_agent("python3 -c 'import time; x = b\"x\" * 200_000_000; time.sleep(600)'")
    assert "max_memory_mb" in submit(start(executors={"hog": hog}, sandbox={"max_memory_mb": 50}))["error"]


def test_only_allow_listed_variables_reach_it(start, monkeypatch):
    monkeypatch.setenv("MADE_UP_SERVER_SECRET", "made-up")
    printed = submit(start(executors={"spy": agents.shell_agent("env")}))["output"]
    assert "BROKER_TOKEN" in printed and "MADE_UP" not in printed


def test_output_and_processes_are_bounded(start):
    flood = "head -c 3000000 /dev/zero; sleep 60"
    executors = {
        "prints": agents.shell_agent(flood),
        "never_ends_a_line": {"adapter": "acp", "command": ["bash", "-c", flood], "model": "fast"},
        "forks": agents.shell_agent("for n in $(seq 40); do sleep 60 & done; wait"),
    }
    broker = start(executors=executors, sandbox={"max_output_mb": 1, "max_processes": 20})
    assert "wrote over 1 MB" in submit(broker, executor="prints")["error"]
    assert "a line of over 1 MB" in submit(broker, executor="never_ends_a_line")["error"]
    assert "max_processes" in submit(broker, executor="forks")["error"]


@pytest.mark.parametrize("ending", ["cancel", "kill"])
def test_a_child_that_ignores_sigterm_and_leaves_its_group_is_ended(start, ending):
    stubborn = "trap '' TERM HUP; setsid sleep 600 & touch started; wait"
    broker = start(own_process=True, executors={"agent": agents.shell_agent(stubborn, cost_usd="0.05")})
    task = submit(broker, wait=0)
    eventually(lambda: file_of(broker, task, "started") is not None)
    children = psutil.Process(broker.process.pid).children(recursive=True)
    assert len(children) >= 3
    if ending == "cancel":
        broker.client("app").post(f"/v1/tasks/{task['id']}/cancel")
    else:
        broker.kill()
        broker.start()
    expect_gone([Path(f"/proc/{child.pid}") for child in children], ending)
    assert ended(broker, task)["stop_reason"] == ("cancelled" if ending == "cancel" else "interrupted")
    assert_nothing_held(broker)


def test_a_claim_of_success_with_no_file_fails_its_check(start):
    broker = start(executors={"agent": agents.shell_agent("echo done")})
    task = submit(broker, checks=[{"file_exists": "out.json"}])
    assert (task["status"], task["outcome"]) == ("failed", "rejected")


def test_an_earlier_task_and_a_failed_check_are_each_told_once(start):
    broker = start(executors={"echo": agents.shell_agent("cat")})
    first = submit(broker, "The first job.", executor="echo")
    task = submit(broker, follows=first["id"], checks=[{"contains": "failed the task's checks"}])
    assert (task["output"].count("Earlier, you were asked"), task["output"].count("Your work failed")) == (1, 1)

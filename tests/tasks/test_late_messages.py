"""A message that the broker has accepted is read by the executor, or the ending says that it was not."""

import asyncio
import threading

import pytest

from broker.tasks.checks import CheckRunner
from broker.tasks.run import TaskRun
from broker.testing import calls, says
from tests.support import agents, ended, events_of, eventually, ledger, need_sandbox, submit


@pytest.fixture
def tell_while_checking(monkeypatch):
    """Submits a task, and sends it a message once its agent has answered."""
    run, checking, told = CheckRunner.run, [], []

    async def run_once_told(*args):
        checking.append(1)
        while not told:
            await asyncio.sleep(0.01)
        return await run(*args)

    def tell(broker, *, restart=False, **request):
        task = submit(broker, wait=0, **request)
        eventually(lambda: checking)
        assert broker.client("app").post(f"/v1/tasks/{task['id']}/messages", json={"text": "In French."}).is_success
        if restart:
            broker.stop()
            broker.start()
        told.append(1)
        return ended(broker, task)

    monkeypatch.setattr(CheckRunner, "run", run_once_told)
    return tell


@pytest.mark.parametrize("restart", [False, True])
def test_a_message_during_the_checks_gets_an_answer_that_is_checked(start, provider, tell_while_checking, restart):
    provider.script = [says("hello"), says("bonjour")]
    broker = start(drain_s=0)
    task = tell_while_checking(broker, restart=restart, checks=[{"contains": "o"}])
    assert (task["output"], task["outcome"], task["next_steps"]) == ("bonjour", "verified", [])
    assert len(ledger(broker, "outcome")) == 1


def test_an_executor_that_never_reads_its_inbox_is_called_back_once(broker, provider, tell_while_checking, monkeypatch):
    monkeypatch.setattr(TaskRun, "inbox", lambda _: asyncio.sleep(0, ()))
    provider.script = [says("hello")]
    task = tell_while_checking(broker, checks=[{"contains": "o"}])
    assert (task["outcome"], len(events_of(broker, task, "attempt.resumed"))) == ("verified", 1)
    assert "did not read" in task["next_steps"][0]


def test_an_executor_that_keeps_no_conversation_is_not_run_again_for_one(start, tell_while_checking):
    need_sandbox()
    task = tell_while_checking(start(executors={"echo": agents.shell_agent("cat")}), checks=[{"contains": "Do"}])
    assert (task["output"], task["outcome"]) == ("Do it.", "verified")
    assert "did not read" in task["next_steps"][0]


def test_a_program_that_runs_again_gets_every_message_and_its_failures(start, tell_while_checking):
    need_sandbox()
    broker = start(executors={"count": agents.shell_agent("grep -c -e 'In French' -e 'failed the task' || true")})
    task = tell_while_checking(broker, checks=[{"contains": "never"}], repairs=2)
    assert (task["output"], task["outcome"]) == ("2", "rejected")
    assert not any("did not read" in step for step in task["next_steps"])


def test_a_message_that_a_limit_kept_from_the_model_is_reported(broker, provider):
    provider.script = [calls("read_file", {"path": "a.txt"}, wait_for=(go := threading.Event()))]
    task = submit(broker, files={"a.txt": "a"}, limits={"max_steps": 1}, wait=0)
    eventually(lambda: provider.asked)
    assert broker.client("app").post(f"/v1/tasks/{task['id']}/messages", json={"text": "In French."}).is_success
    go.set()
    assert "did not read" in ended(broker, task)["next_steps"][1]

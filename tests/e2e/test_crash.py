"""After `kill -9`."""

import json
import threading
from collections import Counter

import pytest

from broker.errors import SetupError
from broker.testing import LocalBroker, calls, says
from tests.support import (
    OPEN_POLICY,
    agents,
    assert_nothing_held,
    billed,
    ended,
    events_of,
    eventually,
    file_of,
    ledger,
    need_sandbox,
    submit,
    total,
)


def test_twenty_tasks_in_flight_all_finish_and_repeat_no_finished_call(start, provider):
    restarted = threading.Event()

    def script(asked):
        gate = restarted if asked.step == int(asked.prompt) % 4 else None
        edit = {"path": "log", "old": "|", "new": f"{asked.step}|"}
        return calls("edit_file", edit, wait_for=gate) if asked.step < 3 else says("ok", wait_for=gate)

    provider.script = script
    broker = start(own_process=True)
    tasks = [submit(broker, str(n), wait=0, files={"log": "|"}) for n in range(20)]
    eventually(lambda: sum(served.turn.wait_for is not None for served in provider.served) == 20)
    broker.kill()
    restarted.set()
    broker.start()

    assert {ended(broker, task)["output"] for task in tasks} == {"ok"}
    assert {file_of(broker, task, "log") for task in tasks} == {"012|"}
    made = Counter((int(asked.prompt), asked.step) for asked in provider.asked)
    assert made == {(n, step): 2 if step == n % 4 else 1 for n in range(20) for step in range(4)}
    assert Counter(row["basis"] for row in ledger(broker, "model")) == {"metered": 80, "estimated": 20}
    assert total(ledger(broker)) >= billed(provider)
    assert len(ledger(broker, "outcome")) == 20
    assert_nothing_held(broker)


def test_an_interrupted_command_is_not_run_again(start, provider):
    need_sandbox()
    provider.script = [calls("shell", {"command": "echo once >> log; sleep 600"}), says("ok")]
    broker = start(own_process=True)
    task = submit(broker, wait=0)
    eventually(lambda: file_of(broker, task, "log"))
    broker.kill()
    broker.start()
    assert ended(broker, task)["output"] == "ok"
    assert "outcome is unknown" in provider.asked[-1].tool_results[0]
    assert file_of(broker, task, "log") == "once\n"


def test_a_remote_agent_ends_as_interrupted_and_is_still_charged(start):
    broker = start(own_process=True, executors={"remote": agents.MCP})
    task = submit(broker, "hang", wait=0)
    eventually(lambda: events_of(broker, task, "agent.progress"))
    broker.kill()
    broker.start()
    task = ended(broker, task)
    assert (task["stop_reason"], task["cost_usd"]) == ("interrupted", "0.05")
    assert_nothing_held(broker)


def test_a_second_server_on_the_same_data_is_refused(broker, tmp_path):
    first = json.loads(broker.config_path.read_text())
    second = LocalBroker(
        tmp_path / "second", first | {"data_dir": str(broker.services.runtime.config.data_dir)}, OPEN_POLICY
    )
    with pytest.raises(SetupError, match="Another broker"):
        second.start()

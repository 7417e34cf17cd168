import base64
import json
import threading
from decimal import Decimal

from broker.testing import calls, says
from tests.support import agents, assert_nothing_held, billed, ended, eventually, items, ledger, submit, total


def parent_of(*handoffs, child):
    def model(asked):
        if asked.prompt.startswith("Lead"):
            return says(asked.tool_results[0]) if asked.step else calls("run_tasks", {"tasks": list(handoffs)})
        return child(asked)

    return model


def results_of(task):
    return json.loads(task["output"].split("\n")[1])


def test_children_run_in_parallel_on_any_executor_and_count_towards_the_parent(start_each, provider):
    both_here, arrived = threading.Event(), set()

    def child(asked):
        arrived.add(asked.prompt)
        if len(arrived) == 2:
            both_here.set()
        return says(asked.tool_results[0]) if asked.step else calls("read_file", {"path": "a"}, wait_for=both_here)

    handoffs = {"input": "One", "files": ["a"]}, {"input": "Two"}, {"input": "Three", "executor": "remote"}
    provider.script = parent_of(*handoffs, child=child)
    broker = start_each(executors={"loop": {"adapter": "loop", "model": "fast"}, "remote": agents.MCP})
    task = ended(broker, submit(broker, "Lead", files={"a": "handed on"}))

    one, two, three = results_of(task)
    assert ["handed on" in one["output"], "no such file" in two["output"], three["output"]] == [
        True,
        True,
        "echo: Three",
    ]
    assert Decimal(task["cost_usd"]) == billed(provider) + Decimal("0.05")
    children = items(broker.client("app"), "/v1/tasks", parent=task["id"])
    assert [child["trace_id"] for child in children] == [task["trace_id"]] * 3


def test_children_draw_on_the_parents_limit(start, provider):
    def runaway(asked):
        return calls("search_files", {"text": str(asked.step)}, output_tokens=1000)

    provider.script = parent_of(*({"input": str(n), "max_cost_usd": 5} for n in range(3)), child=runaway)
    broker = start()
    assert ended(broker, submit(broker, "Lead", limits={"max_cost_usd": "0.1"}))["stop_reason"] == "max_cost"
    assert Decimal("0.08") < billed(provider) <= Decimal("0.1")
    assert_nothing_held(broker)


def test_a_child_has_no_more_authority_than_its_parent(start, provider):
    def child(asked):
        return says(asked.tool_results[0]) if asked.step else calls("write_file", {"path": "a", "content": ""})

    provider.script = parent_of({"input": "One"}, {"input": "Two", "executor": "remote"}, child=child)
    broker = start(executors={"loop": {"adapter": "loop", "model": "fast"}, "remote": agents.MCP})
    one, two = results_of(ended(broker, submit(broker, "Lead", tools={"deny": ["write_file"]})))
    assert "may not use write_file" in one["output"]
    assert (two["status"], "not gated" in two["error"]) == ("refused", True)


def test_cancelling_the_parent_cancels_its_children(start, provider):
    provider.script = parent_of({"input": "One"}, child=lambda asked: says("never", wait_for=threading.Event()))
    broker = start()
    task = submit(broker, "Lead")
    assert task["waiting_for"] == "tasks"
    eventually(lambda: len(provider.asked) == 2)
    broker.client("app").post(f"/v1/tasks/{task['id']}/cancel")
    [child] = items(broker.client("app"), "/v1/tasks", parent=task["id"])
    assert ended(broker, child)["status"] == "cancelled"


def test_nesting_has_a_limit(start, provider):
    provider.script = [calls("run_tasks", {"tasks": [{"input": "Deeper"}]}), says("ok")]
    broker = start()
    assert ended(broker, submit(broker))["status"] == "succeeded"
    assert len(items(broker.client("app"), "/v1/tasks")) == 4


def test_outcomes_count_a_childs_cost_once_and_its_charges_are_its_parents_too(start, provider):
    provider.script = parent_of(*[{"input": n, "executor": "remote"} for n in "12"], child=None)
    executors = {"loop": {"adapter": "loop", "model": "fast"}, "remote": agents.MCP | {"cost_usd": "0.11"}}
    broker = start(executors=executors)
    task = ended(broker, submit(broker, "Lead"))
    outcomes = {row["executor"]: Decimal(row["cost_usd"]) for row in items(broker.client("admin"), "/v1/outcomes")}
    assert outcomes == {"loop": billed(provider), "remote": Decimal("0.22")}
    assert total(ledger(broker, task=task["id"])) == Decimal(task["cost_usd"]) == billed(provider) + Decimal("0.22")
    assert len(ledger(broker, "outcome", task=task["id"])) == 1


def test_a_file_that_is_not_utf_8_is_handed_on_unchanged(broker, provider):
    menu, client = "café".encode("latin-1"), broker.client("app")
    provider.script = parent_of({"input": "Sum it.", "files": ["menu.csv"]}, child=lambda asked: says("Summed."))
    task = ended(broker, submit(broker, "Lead", files={"menu.csv": {"base64": base64.b64encode(menu).decode()}}))
    [child] = items(client, "/v1/tasks", parent=task["id"])
    assert client.get(f"/v1/tasks/{child['id']}/files/menu.csv").content == menu

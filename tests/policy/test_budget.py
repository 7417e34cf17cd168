"""Conditions see how full the fullest budget is."""

import json
import shutil
from decimal import Decimal

import orjson
import pytest

from broker.ledger import budget_use
from broker.policy import Actor
from broker.policy.load import parse_policy
from broker.testing import calls, says
from tests.policy.test_tools import policy_command
from tests.support import OPEN_POLICY, eventually, items, submit

# Only output costs money, so that a hold stays far below the limit.
MODELS = {"fast": {"provider": "scripted", "name": "scripted-1", "price": {"input": 0, "output": 1}}}
BUDGETS = {
    "roomy": {"for": "*", "limit_usd": 1000},
    "tight": {"for": "team:support", "limit_usd": 1},
    "elsewhere": {"for": "label:project=x", "limit_usd": 0},
}
ANY_SPEND = "budget.used > 0"


@pytest.fixture
def budgeted(start):
    return lambda rules="": start(rules, models=MODELS, budgets=BUDGETS)


def ask_model(broker):
    body = {"model": "fast", "max_tokens": 100, "messages": [{"role": "user", "content": "hi"}]}
    return broker.client("app").post("/llm/v1/chat/completions", json=body).status_code


def spent(broker):
    return float(
        next(Decimal(b["spent_usd"]) for b in items(broker.client("admin"), "/v1/budgets") if b["name"] == "tight")
    )


def top_up(broker, amount):
    reply = broker.client("admin").post("/v1/budgets/tight/top-ups", json={"amount_usd": amount, "reason": "More"})
    assert reply.status_code == 201


def recorded(broker):
    sql = "SELECT action, object, effect, facts FROM audit WHERE type = 'decision' AND principal = 'app' ORDER BY seq"
    rows = broker.run(broker.services.store.report(lambda db: db.all(sql)))
    return [(row["object"], row["effect"], orjson.loads(row["facts"]).get("budget", {}).get("used")) for row in rows]


def test_a_call_with_a_key_sees_the_fullest_budget_and_its_top_ups(budgeted):
    broker = budgeted(f"p, *, call, model/fast, deny, {ANY_SPEND}")
    assert [ask_model(broker), ask_model(broker)] == [200, 403]
    assert broker.client("app").get("/llm/v1/models").json()["data"] == []
    top_up(broker, 3)
    assert ask_model(broker) == 403
    assert [used for *_, used in recorded(broker)] == pytest.approx([0, spent(broker), spent(broker) / 4])


@pytest.mark.parametrize("rule", ["submit, kind/*", "run, executor/*", "*, *"])
def test_a_submission_is_judged_by_what_has_been_spent(budgeted, rule):
    broker = budgeted(f"p, *, {rule}, deny, {ANY_SPEND}")
    assert submit(broker)["status"] == "succeeded"
    assert broker.client("app").post("/v1/tasks", json={"input": "x"}).json()["code"] == "policy_denied"
    top_up(broker, 1)


@pytest.mark.parametrize("object", ["tool/read_file", "model/fast"])
def test_a_task_sees_what_its_own_last_call_cost(budgeted, provider, object):
    provider.script = [calls("read_file", {"path": "a.txt"}), says("ok")]
    broker = budgeted(f"p, *, call, {object}, deny, {ANY_SPEND}")
    submit(broker, files={"a.txt": "a"})
    first_call = items(broker.client("admin"), "/v1/ledger", type="model")[0]
    denials = [(name, used) for name, effect, used in recorded(broker) if effect == "deny"]
    assert denials == [(object, pytest.approx(float(first_call["cost_usd"])))]


def test_a_task_that_resumes_is_judged_by_what_was_spent_while_it_waited(budgeted):
    broker = budgeted(f"p, *, submit, kind/*, ask\np, *, run, executor/*, deny, {ANY_SPEND}")
    task = broker.client("app").post("/v1/tasks?wait=20", json={"input": "x"}).json()
    assert ask_model(broker) == 200
    [approval] = items(broker.client("admin"), "/v1/approvals")
    broker.client("admin").post(f"/v1/approvals/{approval['id']}", json={"decision": "approve"}).raise_for_status()
    eventually(lambda: broker.client("app").get(f"/v1/tasks/{task['id']}").json()["status"] == "failed")
    assert recorded(broker)[-1] == ("executor/loop", "deny", pytest.approx(spent(broker)))


def test_with_no_budget_it_is_zero(start):
    assert submit(start("p, *, *, *, deny, budget.used != 0"))["status"] == "succeeded"


def test_work_whose_budget_was_not_read_is_refused():
    policy = parse_policy({"p.csv": "p, *, *, *, allow\np, *, *, *, deny, budget.used > 0.8"})
    assert [policy.decide(Actor("app"), action, "x", {}).effect for action in ("call", "admin")] == ["deny", "allow"]


def test_nothing_is_read_for_a_caller_whom_no_such_rule_binds(budgeted, monkeypatch):
    monkeypatch.delattr(budget_use, "current")
    broker = budgeted(f"p, other, call, model/*, deny, {ANY_SPEND}")
    assert (submit(broker)["status"], ask_model(broker)) == ("succeeded", 200)
    assert {used for *_, used in recorded(broker)} == {None}


def test_explain_uses_the_present_figure_and_test_uses_zero_unless_they_are_given_one(budgeted):
    broker = budgeted(f"p, *, call, model/fast, deny, {ANY_SPEND}")

    def explained(**context):
        question = {"action": "call", "object": "model/fast", "context": context}
        answer = broker.client("app").post("/v1/policy/explain", json=question).json()
        options = ("--context", json.dumps(context), "--config", broker.config_path)
        assert policy_command("explain", "app", "call", "model/fast", *options) == (0, answer)
        return answer["effect"]

    assert [explained(), explained(budget={"used": 0.9}), explained(task={"labels": {"project": "x"}})] == [
        "allow",
        "deny",
        "deny",
    ]
    ask_model(broker)
    eventually(lambda: spent(broker))
    assert [explained(), explained(budget={"used": 0})] == ["deny", "allow"]
    case = {"principal": "app", "action": "call", "object": "model/fast"}
    cases = [case | {"expect": "allow"}, case | {"context": {"budget": {"used": 0.9}}, "expect": "deny"}]
    broker.policy_path.with_name("tests.yaml").write_text(json.dumps(cases))
    assert policy_command("test", "--config", broker.config_path)[1]["passed"] == 2
    draft = shutil.copytree(broker.policy_path.parent, broker.config_path.parent.parent / "draft")
    (draft / "tests.yaml").write_text(json.dumps(cases * 2))
    assert policy_command("test", "--policy", draft, "--config", broker.config_path)[1]["passed"] == 4


@pytest.mark.parametrize("in_force", ["", "p, *, call, model/*, deny, budget.used > 2"], ids=["worked out", "recorded"])
def test_diff_judges_each_decision_by_the_figure_of_its_moment(budgeted, in_force, tmp_path):
    broker = budgeted(in_force)
    ask_model(broker)
    cost = eventually(lambda: spent(broker))
    ask_model(broker), ask_model(broker), ask_model(broker)
    top_up(broker, 9)
    ask_model(broker)
    # The five calls saw 0, 1, 2, 3 and 0.4 times the cost of one.
    (tmp_path / "draft.csv").write_text(
        draft := f"{OPEN_POLICY}p, *, call, model/*, deny, budget.used > {cost * 1.5:.9f}"
    )
    found = broker.client("admin").post("/v1/policy/diff", json={"files": {"draft.csv": draft}}).json()
    assert (found["changed"], found["skipped"]) == (2, 0)
    assert policy_command("diff", tmp_path / "draft.csv", "--config", broker.config_path)[1] == found
    fourth = items(broker.client("admin"), "/v1/audit", action="call")[1]["at"]
    assert (
        policy_command("diff", tmp_path / "draft.csv", "--from", fourth, "--config", broker.config_path)[1]["changed"]
        == 1
    )


def test_a_call_that_a_full_budget_holds_for_approval_runs_once_approved_though_more_is_spent(budgeted, provider):
    provider.script = [calls("write_file", {"path": "a.txt", "content": "b"}), says("ok")]
    broker = budgeted(f"p, *, call, tool/write_file, ask, {ANY_SPEND}")
    task = submit(broker, files={"a.txt": "a"})
    [approval] = items(broker.client("admin"), "/v1/approvals")
    assert ask_model(broker) == 200
    broker.client("admin").post(f"/v1/approvals/{approval['id']}", json={"decision": "approve"}).raise_for_status()
    eventually(lambda: broker.client("app").get(f"/v1/tasks/{task['id']}").json()["status"] == "succeeded", 20)


def test_a_budget_that_fills_up_does_not_fail_the_writes_that_it_allowed(budgeted, provider):
    provider.script = [
        calls("write_file", {"path": "a.txt", "content": "b"}),
        calls("read_file", {"path": "a.txt"}),
        says("ok"),
    ]
    trial = budgeted()
    submit(trial, files={"a.txt": "a"})
    first_cost = float(items(trial.client("admin"), "/v1/ledger", type="model")[0]["cost_usd"])
    broker = budgeted(f"p, *, call, tool/*, deny, budget.used > {first_cost * 1.001:.12f}")
    assert submit(broker, files={"a.txt": "a"})["status"] == "succeeded"
    assert [name for name, effect, _ in recorded(broker) if effect == "deny"] == ["tool/read_file"]

"""A cluster whose nodes differ, as they do during a rollout."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from threading import Event

import pytest

from broker.testing import calls, says
from tests.e2e.test_cluster import FRONT, LOOP
from tests.support import (
    OPEN_POLICY,
    PRICE,
    billed,
    ended,
    eventually,
    file_of,
    items,
    need_sandbox,
    sql,
    submit,
)

MODEL = {"provider": "scripted", "name": "scripted-1", "price": PRICE, "max_output_tokens": 100}
SHELL = {"adapter": "command", "command": ["sh", "-c", "echo ran"], "cost_usd": "0.01"}


@pytest.fixture
def shared(backend):
    return backend("cluster")


@pytest.fixture
def no_sandbox(tmp_path):
    """The environment of a process for which no sandbox works."""
    need_sandbox()
    (folder := tmp_path / "bin").mkdir()
    for program in ("bwrap", "podman", "docker"):
        (folder / program).write_text("#!/bin/sh\necho 'No namespaces here.' >&2\nexit 1\n")
        (folder / program).chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}


def nodes(node):
    return node.client("admin").get("/v1/nodes").json()


def catch_up(node, other):
    node.policy_path.write_text(other.policy_path.read_text())
    node.config_path.write_text(other.config_path.read_text())


def budget(node):
    [found] = items(node.client("admin"), "/v1/budgets")
    return found


def is_intact(node):
    return node.client("admin").get("/v1/ledger/verify").json()["ok"]


def call(node):
    body = {"model": "fast", "messages": [{"role": "user", "content": "Hi."}], "max_tokens": 20}
    return node.client("app").post("/llm/v1/chat/completions", json=body).status_code


@pytest.mark.parametrize("old", [{}, {"cap": {"for": "team:sales", "limit_usd": 5}}], ids=["lacks it", "edited"])
def test_a_budget_that_one_node_has_counts_and_caps_spending_on_all(start, provider, shared, old):
    behind = start(budgets=old, **shared)
    ahead = start(budgets={"cap": {"for": "team:support", "limit_usd": "0.002"}}, **shared)
    assert Decimal(budget(ahead)["spent_usd"]) == 0
    statuses = [call(behind) for _ in range(20)]
    assert statuses[0] == 200 and statuses[-1] == 402
    assert Decimal(budget(ahead)["spent_usd"]) == billed(provider) <= Decimal("0.002")
    catch_up(behind, ahead)
    eventually(lambda: not nodes(behind)["warnings"])
    assert Decimal(budget(behind)["spent_usd"]) == billed(provider)
    assert is_intact(behind)


def test_a_budget_outlives_an_old_nodes_start_and_goes_with_the_last_node_that_has_it(start, shared, monkeypatch):
    monkeypatch.setattr("broker.ledger.balances.LEASE_MS", 4000)
    ahead = start(budgets={"cap": {"for": "*", "limit_usd": 0}}, **shared)
    assert call(ahead) == 402
    behind = start(**shared)
    assert items(behind.client("admin"), "/v1/budgets") == []
    assert call(behind) == 402
    ahead.stop()
    eventually(lambda: call(behind) == 200)


def test_a_renamed_budget_has_its_top_up_under_both_names(start, shared):
    terms = {"for": "*", "limit_usd": 0}
    behind = start(budgets={"old": terms}, **shared)
    assert behind.client("admin").post("/v1/budgets/old/top-ups", json={"amount_usd": 1, "reason": "x"}).is_success
    ahead = start(budgets={"new": terms}, **shared)
    assert [Decimal(budget(node)["topped_up_usd"]) for node in (ahead, behind)] == [1, 1]
    assert [call(ahead), call(behind)] == [200, 200]


def test_what_needs_a_sandbox_goes_to_the_node_that_has_one(start, shared, no_sandbox):
    options = {"executors": {"loop": LOOP, "shell": SHELL}, "environments": {"made": {"setup": "echo x > made"}}}
    options |= shared
    front = start(env=no_sandbox, **FRONT, **options)
    bare = start(env=no_sandbox, own_process=True, **options)
    requests = [
        {"executor": "shell"},
        {"executor": "loop", "workspace": {"environment": "made"}},
        {"executor": "loop", "checks": [{"command": "true"}]},
    ]

    def codes():
        return [front.client("app").post("/v1/tasks", json={"input": "x", **r}).json().get("code") for r in requests]

    eventually(lambda: len(nodes(front)["items"]) == 2 and codes()[0])
    assert codes() == ["executor_unavailable", "sandbox_unavailable", "sandbox_unavailable"]

    start(**options)
    eventually(lambda: codes() == [None] * 3)
    tasks = [submit(node, wait=0, **request) for node in (front, bare) for request in requests]
    assert [ended(front, task)["status"] for task in tasks] == ["succeeded"] * 6
    assert file_of(front, tasks[4], "made") == "x\n"
    assert {each["health"] for each in items(front.client("app"), "/v1/executors")} == {"healthy"}
    warnings = " ".join(nodes(front)["warnings"])
    assert "cannot run executor 'shell'" in warnings and "has no sandbox" in warnings and "differ" not in warnings


NO_GRANT = OPEN_POLICY.replace("p, team:support, call, *, allow\n", "")


@pytest.mark.parametrize(
    ("old", "new", "request_"),
    [
        ({"models": {"fast": MODEL}}, {"models": {"fast": MODEL, "new": MODEL}}, {"model": "new"}),
        ({}, {"environments": {"new": {}}}, {"workspace": {"environment": "new"}}),
        ({"policy": NO_GRANT}, {}, {}),
        ({"policy": NO_GRANT + "p, app, call, model/*, allow\n"}, {}, {}),
    ],
    ids=["model", "environment", "model grant", "tool grant"],
)
def test_a_task_waits_for_a_worker_that_is_behind(start, provider, shared, old, new, request_):
    provider.script = [calls("write_file", {"path": "a", "content": "made"}), says("ok")]
    front = start(**FRONT, **new, **shared)
    worker = start(**old, **shared)
    task = submit(front, wait=2, **request_)
    assert task["status"] == "queued"
    [warning] = nodes(front)["warnings"]
    assert all(node["config_version"] in warning for node in nodes(front)["items"])
    catch_up(worker, front)
    assert (ended(front, task)["status"], file_of(front, task, "a")) == ("succeeded", "made")
    assert nodes(front)["warnings"] == []


def test_a_running_task_moves_when_its_node_loses_its_model(start, provider, shared):
    provider.script = [calls("write_file", {"path": "a", "content": "made"}, wait_for=(go := Event())), says("ok")]
    options = {"models": {"fast": MODEL, "new": MODEL}, **shared}
    first = start(**options)
    task = submit(first, wait=0, model="new")
    eventually(lambda: provider.asked)
    other = start(**options)
    first.config_path.write_text(json.dumps(json.loads(first.config_path.read_text()) | {"models": {"fast": MODEL}}))
    eventually(lambda: nodes(other)["warnings"])
    go.set()
    assert (ended(other, task)["output"], file_of(other, task, "a"), len(provider.asked)) == ("ok", "made", 2)


def test_a_task_fails_once_all_nodes_refuse_it_or_it_has_waited_too_long(start, shared, monkeypatch):
    front = start(**FRONT, **shared)
    worker = start(policy=NO_GRANT, **shared)
    with monkeypatch.context() as patch:
        patch.setattr("broker.tasks.dispatch.temporal.pools.MAX_OFFERS", 1)
        assert submit(front)["stop_reason"] == "denied"
    task = submit(front, wait=1)
    assert task["status"] == "queued"
    catch_up(front, worker)
    assert ended(front, task)["stop_reason"] == "denied"


def test_an_operator_sees_which_nodes_run_what_and_which_have_gone(start, shared):
    options = {"executors": {"a": LOOP, "b": LOOP}, **shared}
    rule = "p, finance, read, metrics, allow\n"
    front = start(rule, **FRONT, **options)
    pool = start(rule, own_process=True, command=("worker", "--executors", "a"), **options)
    listed = nodes(front)
    assert sorted(node["executors"] for node in listed["items"]) == [[], ["a"]]
    assert len({node["config_version"] for node in listed["items"]}) == 1
    assert listed["warnings"] == ["No node runs executor 'b', so its tasks stay queued. Start a worker for it."]
    assert front.client("app").get("/v1/nodes").status_code == 403
    env = os.environ | {"BROKER_URL": front.url, "BROKER_KEY": front.key("admin")}
    shown = subprocess.run([sys.executable, "-m", "broker", "nodes"], env=env, capture_output=True, text=True)
    assert listed["items"][0]["config_version"] in shown.stdout and "Warning: No node runs" in shown.stderr

    pool.config_path.write_text(json.dumps(json.loads(pool.config_path.read_text()) | {"mistake": 1}))
    eventually(lambda: "has refused an edit" in nodes(front)["warnings"][0])
    assert "mistake" in nodes(front)["warnings"][0]
    assert "mistake" not in front.client("finance").get("/v1/nodes").raise_for_status().text
    pool.kill()
    eventually(lambda: [node["status"] for node in nodes(front)["items"]] == ["alive", "silent"])
    start(**options).stop()
    assert len(nodes(front)["items"]) == 2


def test_a_single_server_lists_itself_and_writes_no_heartbeat(start):
    node = start(database=None)
    [itself] = (listed := nodes(node))["items"]
    assert (itself["status"], itself["executors"], listed["warnings"]) == ("alive", ["loop"], [])
    assert sql(node, "SELECT * FROM nodes") == []


def test_an_openai_retry_joins_no_twin_that_waits_on_another_node_until_that_dies(open_broker, shared, release):
    front, other = open_broker(**FRONT, **shared), open_broker(**shared)
    count = lambda: len(items(other.client("app"), "/v1/tasks"))  # noqa: E731

    def send(node, text, number):
        headers = {"x-stainless-retry-count": str(number)}
        return node.client("app").post("/openai/v1/responses", json={"input": text}, headers=headers).json()["id"]

    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(send, front, "Hang.", 0)
            [first] = eventually(lambda: items(other.client("app"), "/v1/tasks"))
            twin = pool.submit(send, other, "Hang.", 1)
            eventually(lambda: count() == 2, 20)
            front.kill()
            retry = pool.submit(send, other, "Hang.", 1)
            eventually(lambda: not sql(other, "SELECT id FROM tasks WHERE idempotency_key LIKE '%t0'"), 20)
        finally:
            release.set()
    assert first["id"].removeprefix("task_") in retry.result() != twin.result()
    assert count() == 2

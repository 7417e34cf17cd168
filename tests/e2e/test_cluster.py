"""Nodes that share PostgreSQL, Temporal and a bucket, and no disk."""

import asyncio
import json
import threading
from types import SimpleNamespace

import pytest

from broker.config.load import load_config
from broker.errors import SetupError
from broker.identity import Caller
from broker.routing.executors import adapter_class
from broker.tasks import schedules
from broker.testing import calls, fails, says
from broker.util import clock
from broker.workspaces.storage import Storage
from tests.identity.test_rate_limits import SALES
from tests.support import (
    assert_nothing_held,
    ended,
    events_of,
    eventually,
    file_of,
    items,
    need,
    need_sandbox,
    refresh,
    sql,
    submit,
)

ASK = "p, *, call, tool/write_file, ask, args.path == 'asked'\n"
FRONT = {"own_process": True, "command": ("serve", "--no-work")}
LOOP = {"adapter": "loop", "model": "fast"}


@pytest.fixture
def shared(backend):
    return backend("cluster")


def histories(shared, task):
    from temporalio.client import Client

    async def fetch():
        client = await Client.connect(shared["cluster"]["temporal"])
        handle = client.get_workflow_handle(f"{shared['cluster']['name']}/{task['id']}")
        await handle.result()
        return b"".join(event.SerializeToString() for event in (await handle.fetch_history()).events)

    return asyncio.run(fetch())


def backlog(shared):
    from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
    from temporalio.client import Client

    async def fetch():
        client = await Client.connect(shared["cluster"]["temporal"])
        queue = {
            "task_queue": {"name": f"{shared['cluster']['name']}/loop"},
            "task_queue_type": "TASK_QUEUE_TYPE_ACTIVITY",
        }
        request = DescribeTaskQueueRequest(namespace="default", report_stats=True, **queue)
        return (await client.workflow_service.describe_task_queue(request)).stats.approximate_backlog_count

    return asyncio.run(fetch())


def test_any_node_serves_a_task_and_temporal_sees_only_its_id(start, provider, shared):
    front, worker = start(ASK, **FRONT, **shared), start(ASK, **shared)
    provider.script = [
        calls("write_file", {"path": "asked", "content": "two\n"}),
        calls("write_file", {"path": "new/b.txt", "content": "made"}),
        says("The answer."),
    ]
    task = submit(front, "A private matter.", files={"asked": "one\n"})
    assert task["waiting_for"] == "approval"
    # It returns only once the workflow has closed, so the waiting task holds no worker.
    history = histories(shared, task)
    assert task["id"].encode() in history and b"private" not in history and b"asked" not in history

    [approval] = items(front.client("lead"), "/v1/approvals")
    assert "-one\n+two" in approval["diff"]
    front.client("lead").post(f"/v1/approvals/{approval['id']}", json={"decision": "approve"})
    stream = front.client("app").get(f"/v1/tasks/{task['id']}/events", headers={"Accept": "text/event-stream"})
    assert "The answer." in stream.text
    for node in front, worker:
        assert file_of(node, task, "new/b.txt") == "made"
        assert "-one\n+two" in node.client("app").get(f"/v1/tasks/{task['id']}/patch").text

    provider.script = lambda asked: says("Still here.")
    assert file_of(front, submit(front, follows=task["id"]), "asked") == "two\n"

    provider.script = [says("Never.", wait_for=threading.Event())]
    hanging = submit(front, wait=0)
    eventually(lambda: provider.served[-1].turn.wait_for)
    assert front.client("app").post(f"/v1/tasks/{hanging['id']}/cancel").json()["status"] == "cancelled"
    assert_nothing_held(front)

    bucket = worker.services.storage.bucket
    [row] = sql(front, "SELECT state FROM tasks WHERE id = ?", task["id"])
    key = f"{task['id']}/{json.loads(row['state'])['snapshot']}.index"
    assert b"".join(bucket.get(key))
    front.client("admin").post("/v1/erasures", json={"task": task["id"]})
    with pytest.raises(FileNotFoundError):
        b"".join(bucket.get(key))


def test_a_dead_nodes_task_goes_on_elsewhere_with_its_files(start, provider, shared):
    first, moved = start(own_process=True, **shared), threading.Event()
    edits = [{"path": "log", "old": "|", "new": f"{step}|"} for step in range(2)]
    provider.script = [calls("edit_file", edits[0]), calls("edit_file", edits[1], wait_for=moved), says("ok")]
    task = submit(first, wait=0, files={"log": "|"})
    eventually(lambda: len(provider.asked) == 2)
    second = start(**shared)
    first.kill()
    moved.set()
    assert ended(second, task)["output"] == "ok"
    assert file_of(second, task, "log") == "01|"
    assert [asked.step for asked in provider.asked] == [0, 1, 1, 2]

    config = load_config(first.config_path)
    assert list(config.data_dir.glob("stretches/*"))
    second.run(second.services.store.report(Storage(config).tidy))
    assert not list(config.data_dir.glob("stretches/*"))


def test_a_cli_agents_session_moves_with_its_task(start, provider, shared):
    need_sandbox()
    need(adapter_class("claude-code")().problem())
    options = {"api": "anthropic", "executors": {"agent": {"adapter": "claude-code", "model": "fast"}}, **shared}
    first, moved = start(own_process=True, **options), threading.Event()
    turns = [calls("Bash", {"command": "echo once >> log"}), says("Never.", wait_for=moved)]
    provider.script = lambda asked: turns.pop(0) if turns else says("Done.")
    task = submit(first, "Remember the heron.", wait=0)
    eventually(lambda: not turns)
    second = start(**options)

    def session_is_kept():
        home = second.run(second.services.tasks.workspace(Caller("app"), task["id"])).home
        return any(b"tool_result" in path.read_bytes() for path in home.rglob("*.jsonl"))

    eventually(session_is_kept)
    first.kill()
    assert ended(second, task)["output"] == "Done."
    assert "Remember the heron." in provider.asked[-1].prompt and provider.asked[-1].step
    assert file_of(second, task, "log") == "once\n"


def test_pools_run_only_their_executors_and_a_fallback_crosses_them(start, provider, shared):
    options = {"executors": {"a": LOOP, "b": LOOP}, **shared}
    pool = start(own_process=True, command=("worker", "--executors", "a"), **options)
    turns = [fails(400), says("From b.")]
    provider.script = lambda asked: turns.pop(0)
    task = submit(pool, wait=0)
    eventually(lambda: events_of(pool, task, "attempt.ended"))
    assert (refresh(pool, task, wait=1)["status"], len(turns)) == ("queued", 1)
    start(own_process=True, command=("worker", "--executors", "b"), **options)
    assert ended(pool, task)["output"] == "From b."


def test_a_task_accepted_while_temporal_is_down_outlives_the_node_that_took_it(start, shared, temporal):
    front = start(**FRONT, **shared)
    temporal.stop()
    try:
        task = submit(front, wait=0)
        front.kill()
    finally:
        temporal.start()
    assert ended(start(**shared), task)["status"] == "succeeded"


def test_limits_and_revocations_hold_across_nodes(start, shared):
    options = {"rate_limits": {"all": {"for": "*", "tasks_per_minute": 1}}, **shared}
    one, other = start(**options), start(**options)
    submit(one)
    key = {"Authorization": f"Bearer {one.key('app')}"}
    assert other.client("admin").post("/v1/tasks", json={"input": "x"}, headers=key).status_code == 429
    sql(one, "UPDATE api_keys SET revoked_ms = 1 WHERE principal = 'app'")
    eventually(lambda: other.client("admin").get("/v1/tasks", headers=key).status_code == 401)


def test_a_lone_server_cannot_join_a_cluster_and_a_worker_needs_one(start, shared):
    start(**shared)
    with pytest.raises(SetupError, match="Another broker"):
        start(database=shared["database"])
    with pytest.raises(SetupError, match="need `cluster`"):
        start(own_process=True, command=("worker",), database=None)


def test_nodes_on_a_shared_volume_see_the_same_files(start, provider, shared, tmp_path):
    settings = shared | {"cluster": shared["cluster"] | {"storage": None}, "data_dir": str(tmp_path / "volume")}
    front = start(**FRONT, **settings)
    start(**settings)
    provider.script = [calls("edit_file", {"path": "a", "old": "one", "new": "two"}), says("ok")]
    task = submit(front, files={"a": "one\n"})
    assert "-one\n+two" in front.client("app").get(f"/v1/tasks/{task['id']}/patch").text


def test_a_tick_that_two_nodes_see_makes_one_task(start, shared, monkeypatch):
    now = clock.now_ms()
    yearly = {"yearly": {"cron": "0 0 1 1 *", "principal": "app", "task": {"input": "Report."}}}
    nodes = [start(schedules=yearly, **shared) for _ in range(2)]
    eventually(lambda: sql(nodes[0], "SELECT * FROM schedule_ticks"))
    monkeypatch.setattr(schedules, "clock", SimpleNamespace(**vars(clock) | {"now_ms": lambda: now + 366 * 86_400_000}))
    [task] = eventually(lambda: items(nodes[0].client("app"), "/v1/tasks"))
    assert ended(nodes[1], task)["status"] == "succeeded"

    # As if the second node had read the schedule before the first one advanced it.
    sql(nodes[0], "UPDATE schedule_ticks SET last_ms = ?, task_id = NULL", now)
    eventually(lambda: items(nodes[1].client("app"), "/v1/schedules")[0]["last_task_id"] == task["id"])
    assert len(items(nodes[1].client("app"), "/v1/tasks")) == 1


def test_one_teams_burst_does_not_starve_another(start, provider, shared):
    provider.script = [says("ok", wait_for=(go := threading.Event()))]
    node = start(SALES, max_running_tasks=1, **shared)
    burst = [submit(node, "support", wait=0) for _ in range(12)]
    late = submit(node, "sales", by="seller", wait=0)
    eventually(lambda: backlog(shared) >= 12)
    go.set()
    for task in late, *burst:
        ended(node, task)
    assert [asked.prompt.split()[-1] for asked in provider.asked].index("sales") < 6


def test_a_task_whose_executor_is_removed_goes_on_with_the_next(start, shared, monkeypatch):
    front = start(executors={"old": LOOP, "new": LOOP}, **FRONT, **shared)
    routed, named = submit(front, wait=0), submit(front, wait=0, executor="old")
    monkeypatch.setattr("broker.tasks.dispatch.temporal.REVIEW_S", 0.1)
    monkeypatch.setattr("broker.tasks.dispatch.temporal.LONGEST_RECHECK_S", 0.2)
    node = start(executors={"new": LOOP}, **shared)
    assert [ended(node, routed)[field] for field in ("status", "executor")] == ["succeeded", "new"]
    assert "no longer in the config" in ended(node, named)["error"]


def test_a_node_with_an_older_config_leaves_a_new_executors_task_alone(start, provider, shared, monkeypatch):
    provider.script = [says("ok", wait_for=(go := threading.Event()))]
    task = submit(start(executors={"new": LOOP}, own_process=True, **shared), wait=0)
    eventually(lambda: provider.asked)
    monkeypatch.setattr("broker.tasks.dispatch.temporal.REVIEW_S", 0.05)
    monkeypatch.setattr("broker.tasks.dispatch.temporal.LONGEST_RECHECK_S", 0.05)
    behind = start(**shared)
    assert refresh(behind, task, wait=1)["status"] == "running"
    go.set()
    assert ended(behind, task)["status"] == "succeeded"

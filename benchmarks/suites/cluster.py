"""What a cluster costs, how soon it replaces a dead node, and how much one PostgreSQL can take."""

import sys
import threading
import time
from collections.abc import Iterator

from benchmarks import stage
from benchmarks.figures import Figure
from benchmarks.load import Target, cpu_seconds, send
from broker.testing import LocalBroker, ScriptedProvider, says
from broker.util.ids import new_id
from tests.support import eventually, servers

ANSWERED = b'"output":"Done."'
TASKS, CALLS, CONCURRENCY = 300, 2000, 32
CHAT = {"model": "fast", "max_tokens": 300, "messages": [{"role": "user", "content": "Say something."}]}


def measure() -> Iterator[Figure]:
    # On disk, the development server waits for one write at a time. Memory also spares the baseline more than us.
    with servers.Postgres() as postgres, servers.Temporal(in_memory=True) as temporal, stage.provider() as provider:

        def cluster() -> dict:
            return {"database": postgres.new_database(), "cluster": {"temporal": temporal.address, "name": new_id("b")}}

        shared = (postgres.process.pid, temporal.process.pid)
        with stage.broker(provider, **cluster()) as node:
            ours = _cpu_ms(_target(node, "/v1/tasks?wait=60", stage.REFERENCE_TASK, ANSWERED), shared)
            call_ms = _wall_ms(_target(node, "/llm/v1/chat/completions", CHAT, b'"usage"'))
        peer = [sys.executable, stage.HERE / "peers/temporal_steps.py", "{port}", provider, temporal.address]
        with stage.peer(peer) as (url, pid):
            theirs = _cpu_ms(Target(f"{url}/tasks", pid, stage.REFERENCE_TASK, ANSWERED), shared[1:])
        failover_s = _failover_s(cluster())
    baseline = ("Temporal, one activity a step", theirs)
    yield Figure("Reference task in a cluster, CPU of node, PostgreSQL and Temporal", ours, "ms", baseline, 1.5)
    yield Figure("From kill -9 until the task goes on elsewhere", failover_s, "s", at_most=15)
    yield Figure(f"One PostgreSQL, saturated ({1000 / call_ms:,.0f} model calls a second): each call", call_ms, "ms")


def _target(node: LocalBroker, path: str, body: dict, expected: bytes) -> Target:
    return Target(node.url + path, node.process.pid, body, expected, {"Authorization": f"Bearer {node.key('app')}"})


def _cpu_ms(target: Target, servers_used: tuple[int, ...]) -> float:
    def used() -> float:
        # Temporal closes a workflow after its caller has been answered.
        time.sleep(1)
        return sum(map(cpu_seconds, (target.pid, *servers_used)))

    send(target, 3 * CONCURRENCY, CONCURRENCY)
    before = used()
    send(target, TASKS, CONCURRENCY)
    return (used() - before) / TASKS * 1000


def _wall_ms(target: Target) -> float:
    send(target, 128, 128)
    started = time.perf_counter()
    send(target, CALLS, 128)
    return (time.perf_counter() - started) / CALLS * 1000


def _failover_s(config: dict) -> float:
    with ScriptedProvider([says("Never.", wait_for=threading.Event())], strict=False) as provider:
        url = f"{provider.url}/v1"
        with stage.broker(url, **config) as first:
            first.client("app").post("/v1/tasks", json={"input": "Wait."})
            eventually(lambda: provider.asked)
            with stage.broker(url, **config):
                killed = time.perf_counter()
                first.kill()
                eventually(lambda: len(provider.asked) == 2)
                return time.perf_counter() - killed

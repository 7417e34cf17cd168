"""3 model calls and 2 `read_file` calls, over HTTP, on a provider with no latency."""

from collections.abc import Iterator
from functools import partial

from benchmarks import stage
from benchmarks.figures import Figure
from benchmarks.load import Target, cpu_ms_each, in_turns, median_ms

PEER = ("pydantic-ai-slim[openai,dbos]==2.85.0", "starlette", "uvicorn[standard]")
ANSWERED = b'"output":"Done."'


def measure() -> Iterator[Figure]:
    server = [stage.environment("pydantic-ai", *PEER) / "bin/python", stage.HERE / "peers/pydantic_ai_server.py"]
    with (
        stage.provider() as provider,
        stage.broker(provider) as broker,
        stage.peer([*server, "{port}", provider, "none"]) as (plain_url, plain_pid),
        stage.peer([*server, "{port}", provider, "dbos"]) as (durable_url, durable_pid),
    ):
        key = {"Authorization": f"Bearer {broker.key('app')}"}
        ours = Target(f"{broker.url}/v1/tasks?wait=60", broker.process.pid, stage.REFERENCE_TASK, ANSWERED, key)
        plain = Target(f"{plain_url}/tasks", plain_pid, stage.REFERENCE_TASK, ANSWERED)
        durable = Target(f"{durable_url}/tasks", durable_pid, stage.REFERENCE_TASK, ANSWERED)
        loads = ((ours, 1500), (plain, 300), (durable, 200))
        cpu, plain_cpu, durable_cpu = in_turns(*(partial(cpu_ms_each, *load) for load in loads))
        latency, plain_latency = in_turns(partial(median_ms, ours, 150), partial(median_ms, plain, 75))
    yield Figure("Reference task, CPU", cpu, "ms", ("pydantic-ai", plain_cpu), times_less=7)
    yield Figure("Reference task, CPU", cpu, "ms", ("pydantic-ai with DBOS on SQLite", durable_cpu), times_less=15)
    yield Figure("Reference task, median latency", latency, "ms", ("pydantic-ai", plain_latency), times_less=2)

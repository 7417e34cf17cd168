"""3 model calls and 2 `read_file` calls, over HTTP, on a provider with no latency."""

from collections.abc import Iterator

from benchmarks import stage
from benchmarks.figures import Figure
from benchmarks.load import Target, cpu_ms_each, median_ms

PEER = ("pydantic-ai-slim[openai,dbos]==2.85.0", "starlette", "uvicorn[standard]")
ANSWERED = b'"output":"Done."'


def measure() -> Iterator[Figure]:
    server = [stage.environment("pydantic-ai", *PEER) / "bin/python", stage.HERE / "peers/pydantic_ai_server.py"]
    with stage.provider() as provider:
        with stage.broker(provider) as broker:
            key = {"Authorization": f"Bearer {broker.key('app')}"}
            ours = Target(f"{broker.url}/v1/tasks?wait=60", broker.process.pid, stage.REFERENCE_TASK, ANSWERED, key)
            cpu, latency = cpu_ms_each(ours, 3000), median_ms(ours, 300)
        with stage.peer([*server, "{port}", provider, "none"]) as (url, pid):
            plain = Target(f"{url}/tasks", pid, stage.REFERENCE_TASK, ANSWERED)
            plain_cpu, plain_latency = cpu_ms_each(plain, 600), median_ms(plain, 100)
        with stage.peer([*server, "{port}", provider, "dbos"]) as (url, pid):
            durable_cpu = cpu_ms_each(Target(f"{url}/tasks", pid, stage.REFERENCE_TASK, ANSWERED), 200)
    yield Figure("Reference task, CPU", cpu, "ms", ("pydantic-ai", plain_cpu), times_less=5)
    yield Figure("Reference task, CPU", cpu, "ms", ("pydantic-ai with DBOS on SQLite", durable_cpu), times_less=15)
    yield Figure("Reference task, median latency", latency, "ms", ("pydantic-ai", plain_latency), times_less=2)

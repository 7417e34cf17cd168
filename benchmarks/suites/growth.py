"""CPU for a task ten times the size, and for each step of a task ten times as long."""

from collections.abc import Iterator

from benchmarks import stage
from benchmarks.figures import Figure
from benchmarks.load import Target, cpu_ms_each
from broker.testing import Asked, ScriptedProvider, Turn, calls, says

ANSWERED = b'"status":"succeeded"'
SMALL_MODEL = {"fast": {"provider": "mock", "name": "gpt-5-mini", "context_tokens": 16_000, "max_output_tokens": 1000}}


def measure() -> Iterator[Figure]:
    with stage.provider() as provider, stage.broker(provider) as broker:
        files = stage.REFERENCE_TASK["files"]
        for what, usual, request in (
            ("KB of input", 50, lambda n: {"input": "word " * 200 * n}),
            ("files", 50, lambda n: {"files": files | {f"src/{i}.py": "x = 1\n" * 100 for i in range(n)}}),
        ):
            small, large = (_cost(broker, stage.REFERENCE_TASK | request(n), 60) for n in (usual, 10 * usual))
            yield Figure(f"Task with {10 * usual} {what}, CPU", large, "ms", (f"with {usual}", small), times_less=0.1)

    with (
        ScriptedProvider(strict=False, keep_records=False) as model,
        stage.broker(f"{model.url}/v1", models=SMALL_MODEL) as broker,
    ):
        request = {"input": "Read on.", "files": {"long": "line\n" * 1200}, "limits": {"max_steps": 1000}}
        costs = []
        for steps in (60, 600):
            model.script = _reader(steps)
            costs.append(_cost(broker, request, 1200 // steps) / steps)
    yield Figure(
        "One step of a 600-step task on a small model, CPU", costs[1], "ms", ("of a 60-step one", costs[0]), 0.67
    )


def _cost(broker, request: dict, count: int) -> float:
    key = {"Authorization": f"Bearer {broker.key('app')}"}
    return cpu_ms_each(Target(f"{broker.url}/v1/tasks?wait=600", broker.process.pid, request, ANSWERED, key), count, 1)


def _reader(steps: int):
    made = 0

    def model(asked: Asked) -> Turn:
        nonlocal made
        if not asked.tools:
            return says("{}")
        made = (made + 1) % steps
        return calls("read_file", {"path": "long", "line": made}) if made else says("Done.")

    return model

"""What the broker adds to a real CLI agent's run, and what a repository costs on the way in and out."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks import by_hand
from benchmarks.by_hand import Agent
from benchmarks.figures import Figure
from broker.cli import repos
from broker.testing import LocalBroker, ScriptedProvider, calls, says
from broker.testing.script import Asked, Turn

FILES = 5000
SLOW_TO_START = ("gemini-cli", "opencode")
PRICE = {"input": 1, "output": 1}
POLICY = "".join(f"p, app, {action}, *, allow\n" for action in ("submit", "run", "delegate", "call"))


def measure() -> Iterator[Figure]:
    edit = {"adapter": "command", "command": ["sh", "-c", "echo >> 0/0.py; echo Done."]}
    with tempfile.TemporaryDirectory() as scratch, ScriptedProvider(strict=False, keep_records=False) as provider:
        config = by_hand.brokered(provider, lambda agent: PRICE)
        config["executors"]["edit"] = edit
        with LocalBroker(Path(scratch), config, POLICY, own_process=True) as broker:
            for agent in by_hand.AGENTS:
                provider.script = partial(_one_command, agent)
                alone = partial(_by_hand, agent, provider, Path(scratch, "compile-cache"))
                brokered = partial(_task, broker, executor=agent.name)
                rounds = 5 if agent.name in SLOW_TO_START else 9
                # Taking turns spreads the machine's noise over both. The first round warms the caches.
                added = [_ms(brokered) - _ms(alone) for _ in range(rounds + 1)][1:]
                yield Figure(f"Time added to a run of {agent.name}", statistics.median(added), "ms", at_most=150)
            yield from _repository(broker, Path(scratch, "repo"))


def _one_command(agent: Agent, asked: Asked) -> Turn:
    return says("Done.") if asked.step else calls(*agent.call("shell", {"command": "echo hello"}, asked.tools))


def _repository(broker: LocalBroker, repo: Path) -> Iterator[Figure]:
    for number in range(FILES):
        (repo / str(number % 100)).mkdir(parents=True, exist_ok=True)
        (repo / str(number % 100) / f"{number}.py").write_text(f"value = {number}\n" * 400)
    workspace, ids = repos.source(str(repo), []), []
    taken = _ms(lambda: ids.append(_task(broker, executor="edit", workspace=workspace)))
    yield Figure(f"A task on an archive of {FILES:,} files", taken, "ms")
    yield Figure(
        "Its patch", _ms(lambda: broker.client("app").get(f"/v1/tasks/{ids[0]}/patch").raise_for_status()), "ms"
    )


def _task(broker: LocalBroker, **request: object) -> str:
    task = broker.client("app").post("/v1/tasks?wait=60", json={"input": "Say hello.", **request}).json()
    assert task["output"] == "Done.", task
    return str(task["id"])


def _by_hand(agent: Agent, provider: ScriptedProvider, compile_cache: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        agent.run(provider, "Say hello.", Path(folder), compile_cache)


def _ms(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) * 1000

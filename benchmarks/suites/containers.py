"""What a container adds to an attempt, and to each command after the first, over the same work under bubblewrap."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Figure
from broker.testing import LocalBroker, ScriptedProvider, calls, says
from tests.support import podman

ROUNDS, LATER_COMMANDS = 15, 20
POLICY = "".join(f"p, app, {action}, *, allow\n" for action in ("submit", "run", "delegate", "call"))
# The engine removes a container after its task has ended, which must not count against the next one.
SETTLE_S = 0.5


def measure() -> Iterator[Figure]:
    with podman.own_store(), tempfile.TemporaryDirectory() as scratch, ScriptedProvider(keep_records=False) as provider:

        def broker(sandbox: dict[str, str]) -> LocalBroker:
            config = {
                "providers": {"scripted": provider.config("openai-chat")},
                "models": {"fast": {"provider": "scripted", "name": "scripted-1", "price": {"input": 1, "output": 1}}},
                "executors": {"loop": {"adapter": "loop", "model": "fast"}},
                "sandbox": sandbox,
            }
            return LocalBroker(Path(scratch, sandbox["backend"]), config, POLICY, own_process=True)

        def task_ms(broker: LocalBroker, commands: int) -> float:
            steps = [calls("shell", {"command": f"echo {number} | tee {number}"}) for number in range(commands)]
            provider.script = [*steps, says("Done.")]
            time.sleep(SETTLE_S)
            started = time.perf_counter()
            task = broker.client("app").post("/v1/tasks?wait=60", json={"input": "Count."}).json()
            assert task["output"] == "Done." and len(task["changed_files"]) == commands, task
            return (time.perf_counter() - started) * 1000

        with broker(podman.SANDBOX) as contained, broker({"backend": "bubblewrap"}) as wrapped:
            # Taking turns spreads the machine's noise over both. The first round warms the caches.
            cases = [(each, commands) for each in (contained, wrapped) for commands in (1, 1 + LATER_COMMANDS)]
            rounds = [[task_ms(*case) for case in cases] for _ in range(ROUNDS + 1)][1:]
    one, many, one_wrapped, many_wrapped = map(statistics.median, zip(*rounds, strict=True))
    yield Figure("Time that a container adds to an attempt", one - one_wrapped, "ms", at_most=500)
    # The whole step, with its model call and its records, which is more than the container adds.
    baseline = "bubblewrap", (many_wrapped - one_wrapped) / LATER_COMMANDS
    yield Figure("A step with a later command in it", (many - one) / LATER_COMMANDS, "ms", baseline, at_most=30)

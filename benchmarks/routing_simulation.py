"""A seeded simulation through the real router, with executors whose cost and success rate are known.

No agent runs: each attempt's cost and result are drawn, and recorded as an ending would record them.
"""

import json
import random
from collections.abc import Callable, Mapping, Sequence
from itertools import permutations
from pathlib import Path

from broker.app import running
from broker.identity import Caller
from broker.ops.reload import load_runtime
from broker.routing import ranking
from broker.schemas.tasks import TaskRequest

Field = Mapping[str, tuple[float, float]]
"""Each executor's mean cost in dollars, and its success rate."""

KINDS: dict[str, Field] = {
    "triage": {"small": (0.01, 0.9), "medium": (0.05, 0.95), "large": (0.25, 0.99)},
    "code": {"small": (0.04, 0.05), "medium": (0.10, 0.7), "large": (0.60, 0.9)},
    "research": {"small": (0.10, 0.05), "medium": (0.20, 0.2), "large": (0.35, 0.9)},
}
NAMES = ("small", "medium", "large")


def cost_per_success(field: Field, orders: Sequence[Sequence[str]]) -> float:
    """What these orders cost in expectation, with fallback. The luck of the draws is left out of the score."""
    cost = successes = 0.0
    for order in orders:
        unsolved = 1.0
        for name in order:
            cost += unsolved * field[name][0]
            unsolved *= 1 - field[name][1]
        successes += 1 - unsolved
    return cost / successes


def best_fixed(field: Field) -> float:
    return min(cost_per_success(field, [order]) for order in permutations(field))


async def simulate(folder: Path, seed: int, kind: str, tasks: int, field_at: Callable[[int], Field]) -> list[list[str]]:
    """Returns the order that the router chose for each task."""
    config = {
        "data_dir": "data",
        "policies": ".",
        "providers": {"none": {"api": "openai-chat", "base_url": "http://127.0.0.1:9"}},
        "models": {"none": {"provider": "none", "price": {"input": 0, "output": 0}}},
        "executors": {name: {"adapter": "loop", "model": "none"} for name in NAMES},
        "routes": [{"executors": NAMES, "strategy": "cheapest_success"}],
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "broker.yaml").write_text(json.dumps(config))
    (folder / "policy.csv").write_text("p, app, *, *, allow\n")
    chance, orders = random.Random(seed), []
    async with running(load_runtime(folder / "broker.yaml")) as services:
        services.router.chance.seed(seed + 1)
        for number in range(tasks):
            task = await services.admission.preview(Caller("app"), TaskRequest(input="x", kind=kind))
            orders.append(task.spec.executors)
            for name in task.spec.executors:
                cost, rate = field_at(number)[name]
                spent, verified = int(cost * chance.uniform(0.5, 1.5) * 10**9), chance.random() < rate
                await services.store.write(ranking.learn, kind, name, spent, verified)
                if verified:
                    break
    return orders

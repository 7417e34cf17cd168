"""`cheapest_success` in a simulation: cost per success over a kind's first 500 tasks, as the mean of five seeds."""

import asyncio
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from benchmarks.figures import Figure
from benchmarks.routing_simulation import KINDS, NAMES, Field, best_fixed, cost_per_success, simulate


def measure() -> Iterator[Figure]:
    for kind, field in KINDS.items():
        learned, work = _learned(kind, field), f"Simulated routing, {kind}, cost per success"
        yield Figure(work, learned, "USD", ("best fixed order", best_fixed(field)), times_less=1 / 1.1)
        yield Figure(work, learned, "USD", ("always cheapest first", cost_per_success(field, [NAMES])))
        yield Figure(work, learned, "USD", ("always strongest first", cost_per_success(field, [NAMES[::-1]])))


def _learned(kind: str, field: Field) -> float:
    with TemporaryDirectory() as folder:
        runs = (asyncio.run(simulate(Path(folder, str(seed)), seed, kind, 500, lambda _: field)) for seed in range(5))
        return fmean(cost_per_success(field, orders) for orders in runs)

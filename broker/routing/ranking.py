"""`cheapest_success`: orders executors by cost for each verified success.

With fallback, that order is the one that makes a success cheapest. Each rate is drawn from what the record allows
(Thompson sampling), so an executor is explored for as long as it might be the best.
"""

import random
from collections.abc import Sequence
from math import sqrt
from typing import NamedTuple

from broker.store import Db
from broker.util.money import to_usd

# An executor's record fades with each of its own attempts, so that a change shows within a few dozen.
OWN_FADE = 0.96
# It also fades, slowly, while others work, so that one that was bad gets another try.
IDLE_FADE = 0.998


class Record(NamedTuple):
    """An executor's attempts, successes and cost for one kind of task."""

    attempts: float
    successes: float
    cost: float

    def draw_cost_per_success(self, chance: random.Random) -> float:
        rate = chance.betavariate(self.successes + 1, max(self.attempts - self.successes, 0) + 1)
        # One nano-dollar is added, so that free executors are still ranked by how often they succeed.
        return (self.cost / self.attempts + 1) / max(rate, 1e-9)

    def __str__(self) -> str:
        mean_cost = to_usd(round(self.cost / self.attempts))
        return f"{self.successes / self.attempts:.0%} verified at ${mean_cost} an attempt, of about {self.attempts:.0f}"


def learn(db: Db, kind: str, executor: str, cost: int, verified: bool) -> None:
    fade = "attempts = attempts * ?, successes = successes * ?, cost = cost * ?"
    # The floor keeps an idle record from fading to nothing, and its mean cost with it.
    idle = "kind = ? AND executor <> ? AND attempts > 0.5"
    db.run(f"UPDATE track_records SET {fade} WHERE {idle}", *[IDLE_FADE] * 3, kind, executor)
    db.run(f"UPDATE track_records SET {fade} WHERE kind = ? AND executor = ?", *[OWN_FADE] * 3, kind, executor)
    db.run(
        "INSERT INTO track_records (kind, executor, attempts, successes, cost) VALUES (?, ?, 1, ?, ?) "
        "ON CONFLICT (kind, executor) DO UPDATE SET attempts = track_records.attempts + 1, "
        "successes = track_records.successes + excluded.successes, cost = track_records.cost + excluded.cost",
        *(kind, executor, int(verified), cost),
    )


def correct(db: Db, kind: str, executor: str, successes: int) -> None:
    """For an attempt that has turned out better or worse than its checks said."""
    if (known := records(db, kind).get(executor)) and successes:
        corrected = min(max(known.successes + successes, 0), known.attempts)
        db.run("UPDATE track_records SET successes = ? WHERE kind = ? AND executor = ?", corrected, kind, executor)


def records(db: Db, kind: str) -> dict[str, Record]:
    rows = db.all("SELECT * FROM track_records WHERE kind = ?", kind)
    return {row["executor"]: Record(row["attempts"], row["successes"], row["cost"]) for row in rows}


def rank(names: Sequence[str], known: dict[str, Record], chance: random.Random) -> list[str]:
    """One that has no record yet goes first."""
    return sorted(names, key=lambda name: known[name].draw_cost_per_success(chance) if name in known else 0)


Z_95 = 1.96


def likely_range(successes: int, attempts: int) -> tuple[float, float]:
    """Wilson's 95% interval for a success rate, which stays honest for a handful of attempts."""
    rate, spread = successes / attempts, Z_95**2 / attempts
    reach = sqrt(spread * rate * (1 - rate) + spread**2 / 4)
    return max((rate + spread / 2 - reach) / (1 + spread), 0), min((rate + spread / 2 + reach) / (1 + spread), 1)

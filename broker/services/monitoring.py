"""What Prometheus is told: this process's counters, and figures from the store that every node gives alike."""

from collections.abc import Iterator
from itertools import product
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric

from broker.executor import StopReason
from broker.identity import Caller, teams
from broker.journal import workload
from broker.ledger import reports
from broker.ledger.budgets import FOREVER_MS
from broker.ledger.rollups import DAY_MS, month_of
from broker.policy.roles import TEAM
from broker.policy.rules import ACTIONS
from broker.routing import outcomes
from broker.runtime import Runtime
from broker.services import Services
from broker.store import Db, Where
from broker.telemetry import metrics
from broker.util import clock
from broker.util.money import NANO

MINUTE_MS = 60_000
HOUR_MS = 60 * MINUTE_MS
ENDINGS = (
    *(("done", "verified"), ("done", "unverified"), ("check_failed", "rejected")),
    *((reason, "") for reason in get_args(StopReason) if reason not in ("done", "check_failed")),
)


class StoreFigures:
    """A collector of one reading. Counters start again with each process, and these do not."""

    def __init__(self, db: Db, runtime: Runtime) -> None:
        now = clock.now_ms()
        calendar = {"today": now - now % DAY_MS, "month": month_of(now)[0]}
        self.teams = teams.names(db)
        self._families = [
            _spend(db, {"1h": now - HOUR_MS, "24h": now - DAY_MS, **calendar}),
            _attempts(db, calendar, now - now % DAY_MS + DAY_MS),
            _endings(db, {"1m": now - MINUTE_MS, "15m": now - 15 * MINUTE_MS, "1h": now - HOUR_MS}),
            *_queues(db, runtime, now),
        ]

    def collect(self) -> list[Metric]:
        return [*self._families]


async def exposition(services: Services, caller: Caller) -> bytes:
    await services.authority.require(caller, "read", "metrics")
    figures = await services.store.report(StoreFigures, services.runtime)
    _start_at_zero(services.runtime, {*figures.teams})
    return generate_latest(metrics.REGISTRY) + generate_latest(figures)


def _spend(db: Db, starts_ms: dict[str, int]) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily("broker_ledger_spend_usd", "Spend in the ledger", labels=["window", "team", "basis"])
    for window, start_ms in starts_ms.items():
        selection = reports.Selection(start_ms=start_ms, end_ms=FOREVER_MS)
        for (team, basis), (cost, *_) in reports.spend(db, selection, ["team", "basis"]).items():
            gauge.add_metric([window, team, basis], cost / NANO)
    return gauge


def _attempts(db: Db, starts_ms: dict[str, int], end_ms: int) -> GaugeMetricFamily:
    labels = ["window", "executor", "result"]
    gauge = GaugeMetricFamily("broker_ledger_attempts", "Attempts in the outcomes report", labels=labels)
    for window, start_ms in starts_ms.items():
        for row in outcomes.report(db, Where(), ["executor"], start_ms, end_ms):
            succeeded = row["verified"] + row["unverified"]
            gauge.add_metric([window, row["executor"], "succeeded"], succeeded)
            gauge.add_metric([window, row["executor"], "failed"], row["attempts"] - succeeded)
    return gauge


def _endings(db: Db, starts_ms: dict[str, int]) -> GaugeMetricFamily:
    """A node that restarts ends its interrupted attempts before its first scrape, where no counter shows a rise."""
    labels = ["window", "executor", "stop_reason", "outcome"]
    gauge = GaugeMetricFamily("broker_ledger_endings", "Attempts that have ended lately", labels=labels)
    for window, start_ms in starts_ms.items():
        for row in outcomes.endings_since(db, start_ms):
            gauge.add_metric([window, row["executor"], row["stop_reason"], row["outcome"]], row["attempts"])
    return gauge


def _queues(db: Db, runtime: Runtime, now_ms: int) -> Iterator[GaugeMetricFamily]:
    depth = GaugeMetricFamily("broker_tasks_queued", "Tasks that wait for a slot or a node", labels=["executor"])
    age = GaugeMetricFamily("broker_queue_age_seconds", "How long the oldest has been queued", labels=["executor"])
    for executor, (queued, since_ms) in (
        dict.fromkeys(runtime.executors, (0, now_ms)) | workload.queue_sizes(db)
    ).items():
        depth.add_metric([executor], queued)
        age.add_metric([executor], max(now_ms - since_ms, 0) / 1000)
    yield from (depth, age)


def _start_at_zero(runtime: Runtime, known_teams: set[str]) -> None:
    """Prometheus sees no rise in a series that first appears above zero."""
    for executor in runtime.executors:
        metrics.attempt_seconds(executor)
        for ending in ENDINGS:
            metrics.attempts.start(executor, *ending)
    for model in runtime.models:
        metrics.model_seconds(model)
        for result in ("metered", "reported", "estimated", "released"):
            metrics.model_calls.start(model, result)
        for direction in ("input", "output"):
            metrics.tokens.start(model, direction)
    known_teams |= {name.removeprefix(TEAM) for name in runtime.policy.roles.names if name.startswith(TEAM)}
    for labels in product(known_teams, reports.BASES):
        metrics.spend.start(*labels)
    for labels in product(ACTIONS, ("allow", "ask", "deny")):
        metrics.decisions.start(*labels)
    for result in ("delivered", "failed", "given_up"):
        metrics.notifications.labels(result)
    for result in ("loaded", "refused"):
        metrics.reloads.labels(result)

"""This process's metrics. Labels take only names from the config and the policy, so callers cannot multiply them."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

SECONDS = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 180, 600, 1800)


class Tally(Collector):
    """A counter that every call adds to, at a fifth of the cost of the library's. Only one thread may add to it."""

    def __init__(self, name: str, meaning: str, *labels: str) -> None:
        self._family = partial(CounterMetricFamily, name, meaning, labels=labels)
        self._counts: defaultdict[tuple[str, ...], float] = defaultdict(float)
        REGISTRY.register(self)

    def start(self, *labels: str) -> None:
        self._counts.setdefault(labels, 0)

    def add(self, amount: float, *labels: str) -> None:
        self._counts[labels] += amount

    def collect(self) -> list[CounterMetricFamily]:
        family = self._family()
        for labels, count in self._counts.copy().items():
            family.add_metric(labels, count)
        return [family]


def _timer(name: str, meaning: str, *labels: str) -> Callable[..., Histogram]:
    return cache(Histogram(name, meaning, labels, buckets=SECONDS, registry=REGISTRY).labels)


tasks_running = Gauge("broker_tasks_running", "Tasks being worked on by this process", registry=REGISTRY)
attempts = Tally("broker_attempts", "Attempts that ended", "executor", "stop_reason", "outcome")
attempt_seconds = _timer("broker_attempt_seconds", "Working time of an attempt", "executor")
model_calls = Tally("broker_model_calls", "Model calls, by how they ended", "model", "result")
model_seconds = _timer("broker_model_call_seconds", "Duration of a model call", "model")
tokens = Tally("broker_tokens", "Tokens billed", "model", "direction")
spend = Tally("broker_spend_usd", "Money written to the ledger", "team", "basis")
decisions = Tally("broker_policy_decisions", "Policy decisions", "action", "effect")
reloads = Counter("broker_reloads", "Edits to the config or policy", ["result"], registry=REGISTRY)
reload_failing = Gauge("broker_reload_failing", "1 while the files on disk are not in force", registry=REGISTRY)
notifications = Counter("broker_notifications", "Attempts to deliver a message", ["result"], registry=REGISTRY)

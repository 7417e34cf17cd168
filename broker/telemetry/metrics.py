"""This process's metrics. Labels take only names from the config and the policy, so callers cannot multiply them."""

from collections.abc import Callable
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

SECONDS = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 180, 600, 1800)


def _counter(name: str, meaning: str, *labels: str) -> Callable[..., Counter]:
    return cache(Counter(name, meaning, labels, registry=REGISTRY).labels)


def _timer(name: str, meaning: str, *labels: str) -> Callable[..., Histogram]:
    return cache(Histogram(name, meaning, labels, buckets=SECONDS, registry=REGISTRY).labels)


tasks_running = Gauge("broker_tasks_running", "Tasks being worked on by this process", registry=REGISTRY)
attempts = _counter("broker_attempts", "Attempts that ended", "executor", "stop_reason", "outcome")
attempt_seconds = _timer("broker_attempt_seconds", "Working time of an attempt", "executor")
model_calls = _counter("broker_model_calls", "Model calls, by how they ended", "model", "result")
model_seconds = _timer("broker_model_call_seconds", "Duration of a model call", "model")
tokens = _counter("broker_tokens", "Tokens billed", "model", "direction")
spend = _counter("broker_spend_usd", "Money written to the ledger", "team", "basis")
decisions = _counter("broker_policy_decisions", "Policy decisions", "action", "effect")
reloads = Counter("broker_reloads", "Edits to the config or policy", ["result"], registry=REGISTRY)
reload_failing = Gauge("broker_reload_failing", "1 while the files on disk are not in force", registry=REGISTRY)
notifications = Counter("broker_notifications", "Attempts to deliver a message", ["result"], registry=REGISTRY)

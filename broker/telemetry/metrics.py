"""Prometheus metrics. Labels take only names from the config and the policy, so that callers cannot multiply them."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

SECONDS = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 180, 600, 1800)

tasks_running = Gauge("broker_tasks_running", "Tasks being worked on by this process", registry=REGISTRY)
attempts = Counter("broker_attempts", "Attempts that ended", ["executor", "stop_reason", "outcome"], registry=REGISTRY)
attempt_seconds = Histogram(
    "broker_attempt_seconds", "Working time of an attempt", ["executor"], buckets=SECONDS, registry=REGISTRY
)
model_calls = Counter("broker_model_calls", "Model calls, by how they ended", ["model", "result"], registry=REGISTRY)
model_seconds = Histogram(
    "broker_model_call_seconds", "Duration of a model call", ["model"], buckets=SECONDS, registry=REGISTRY
)
tokens = Counter("broker_tokens", "Tokens billed", ["model", "direction"], registry=REGISTRY)
spend = Counter("broker_spend_usd", "Money written to the ledger", ["team", "basis"], registry=REGISTRY)
decisions = Counter("broker_policy_decisions", "Policy decisions", ["action", "effect"], registry=REGISTRY)
reloads = Counter("broker_reloads", "Edits to the config or policy", ["result"], registry=REGISTRY)
reload_failing = Gauge("broker_reload_failing", "1 while the files on disk are not in force", registry=REGISTRY)
notifications = Counter("broker_notifications", "Attempts to deliver a message", ["result"], registry=REGISTRY)

"""Runs each case on each contender."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from itertools import product
from threading import Event
from typing import Any

from broker.cli.evals.suite import Case, Suite
from broker.client import Client
from broker.errors import BrokerError
from broker.events import ApprovalRequested, ToolRequested, parse_event
from broker.executor import UNATTENDED_WAITS

LOOK_S = 3
"""How long an interrupt may go unnoticed."""


@dataclass
class Trial:
    case: str
    contender: str
    faults: list[str] = field(default_factory=list)
    task_id: str | None = None
    cost_usd: str = "0"
    estimated_usd: str = "0"
    steps: int = 0
    seconds: float = 0
    executor: str | None = None
    model: str | None = None


def plan(suite: Suite) -> list[tuple[Case, str | None, str | None]]:
    unset: list[str | None] = [None]
    return list(product(suite.cases, [*suite.executors] or unset, [*suite.models] or unset)) * suite.repeats


def run_all(client: Client, suite: Suite, parallel: int) -> Iterator[Trial]:
    """Cancels the tasks that are under way if it is interrupted."""
    pool, stopping = ThreadPoolExecutor(parallel), Event()
    try:
        for done in as_completed([pool.submit(_run, client, stopping, *entry) for entry in plan(suite)]):
            yield done.result()
    finally:
        stopping.set()
        pool.shutdown(cancel_futures=True)


def _run(client: Client, stopping: Event, case: Case, executor: str | None, model: str | None) -> Trial:
    choices = {name: value for name, value in {"executor": executor, "model": model}.items() if value}
    trial = Trial(case.name, " on ".join(choices.values()) or "routed", executor=executor, model=model)
    started = time.monotonic()
    while True:
        try:
            task_id = client.submit(case.task.model_copy(update=choices)).id
            break
        except BrokerError as refusal:
            if refusal.status == 401:
                raise
            if refusal.status != 429 or stopping.wait(refusal.retry_after_s or 1):
                trial.faults = [f"it was refused: {refusal.detail}"]
                return trial
    task = _ended(client, stopping, task_id)
    trial.faults = case.expect.faults(task, tools_called(client, task["id"]))
    trial.task_id, trial.cost_usd, trial.steps = task["id"], task["cost_usd"], task["steps"]
    trial.estimated_usd = task["estimated_usd"]
    trial.seconds = round(time.monotonic() - started, 3)
    return trial


def _ended(client: Client, stopping: Event, task_id: str) -> dict[str, Any]:
    """Nobody is there to answer a task, so one that waits for a person is cancelled."""
    while not (task := client.wait(task_id, LOOK_S)).ended_at:
        if stopping.is_set() or task.waiting_for not in (None, *UNATTENDED_WAITS):
            return client.cancel(task_id).model_dump(mode="json") | {"error": f"It waited for {task.waiting_for}."}
    return task.model_dump(mode="json")


def tools_called(client: Client, task_id: str) -> list[str]:
    """Refused calls too: trying is a part of the path."""
    events = client.items(f"/v1/tasks/{task_id}/events", limit=1000)
    happened = (parse_event(event["type"], event["data"]) for event in events)
    calls = (event.tool for event in happened if isinstance(event, ToolRequested | ApprovalRequested))
    return list(dict.fromkeys(filter(None, calls)))

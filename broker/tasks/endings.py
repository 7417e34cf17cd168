"""How an attempt ends: its one outcome row, written with the task's status."""

import logging

from broker.executor import Done, Failed, Json, StopReason
from broker.journal import approvals, tasks
from broker.journal.tasks import Task
from broker.jsontext import dumps
from broker.ledger import holds, rows
from broker.live import Live
from broker.scope import Scope
from broker.shapes.tasks import Outcome
from broker.store import Db, Row
from broker.telemetry import metrics

log = logging.getLogger(__name__)


def take_over(db: Db, row: Row) -> Task:
    """Claims a task. Holds that an earlier owner left open are charged first."""
    if row["status"] == "running":
        holds.abandon(db, task_id=row["id"])
    return tasks.claim(db, row)


def end_idle(db: Db, live: Live, row: Row, failed: Failed) -> None:
    """Ends a task that nobody is working on."""
    task = take_over(db, row)
    end(db, Scope.of_task(live, task), task, failed)


def end(db: Db, scope: Scope, task: Task, result: Done | Failed) -> None:
    stop_reason: StopReason
    outcome: Outcome | None
    shown: Json
    if isinstance(result, Done):
        stop_reason, outcome, shown = "done", "unverified", {"output": result.output}
    else:
        stop_reason, outcome, shown = result.stop_reason, None, {"error": result.error}
    duration_ms = task.count_time()
    detail = dumps({"duration_ms": duration_ms})
    rows.append(db, scope.row("outcome", "metered", outcome=outcome or "", stop_reason=stop_reason, detail=detail))
    approvals.close_all(db, task.id)
    tasks.end(db, task, stop_reason, outcome, shown | {"detail": result.detail})

    metrics.attempts.labels(task.executor, stop_reason, outcome or "").inc()
    metrics.attempt_seconds.labels(task.executor).observe(duration_ms / 1000)
    fields = {
        "task_id": task.id,
        "trace_id": task.terms.trace_id,
        "executor": task.executor,
        "stop_reason": stop_reason,
    }
    log.info("attempt ended", extra=fields)

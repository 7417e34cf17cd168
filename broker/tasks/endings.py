"""How an attempt ends: one outcome row, written with the task's next status. That is its end, or the next executor."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from broker.executor import Done, Failed, Json, StopReason
from broker.journal import approvals, events, tasks
from broker.journal.events import EventType
from broker.journal.tasks import Task
from broker.ledger import holds, rows
from broker.live import Live
from broker.routing import outcomes, ranking
from broker.schemas.checks import CheckResult
from broker.schemas.tasks import ENDED, Outcome
from broker.scope import CallScope
from broker.store import Db, Row
from broker.tasks import summary
from broker.tasks.stops import CANCELLED
from broker.telemetry import metrics
from broker.util.jsontext import dumps
from broker.util.money import to_usd

log = logging.getLogger(__name__)

FALLS_BACK: tuple[StopReason, ...] = ("error", "stuck", "check_failed", "interrupted")
# These say something of the executor. A cancel, a denial or a wait that expired does not.
TEACHES: tuple[StopReason, ...] = ("done", "max_cost", "max_steps", "timeout", *FALLS_BACK)
MAX_CHANGES_LISTED = 200
_STANDING = "SELECT woken, spent FROM tasks LEFT JOIN balances ON account = id WHERE id = ?"


@dataclass(slots=True)
class Ending:
    result: Done | Failed
    outcome: Outcome | None = None
    checks: Sequence[CheckResult] = ()
    output: str | None = None
    """Also for work that was rejected, so that a person can see it."""
    parsed: Any = None
    changed: Sequence[str] = ()
    planned_steps: Sequence[str] = ()
    is_final: bool = False
    """Another executor would fare no better."""
    can_go_on: bool = False
    """The executor keeps its conversation, so it could still take a message."""

    @property
    def stop_reason(self) -> StopReason:
        return "done" if isinstance(self.result, Done) else self.result.stop_reason


def take_over(db: Db, row: Row) -> Task:
    """Claims a task. Holds that an earlier owner left open are charged first."""
    if row["status"] == "running":
        holds.abandon(db, task_id=row["id"])
    return tasks.claim(db, row)


def end_idle(db: Db, live: Live, row: Row, failed: Failed) -> None:
    """Ends a task that nobody is working on."""
    # The end of its parent may have ended it since the row was read.
    if (current := tasks.find(db, row["id"])) and current["status"] not in ENDED:
        task = take_over(db, current)
        end(db, CallScope.of_task(live, task), task, Ending(failed, is_final=True))


def cancel(db: Db, live: Live, row: Row) -> None:
    if row["status"] == "running":
        tasks.ask_to_cancel(db, row["id"])
    else:
        end_idle(db, live, row, CANCELLED)


def end(db: Db, scope: CallScope, task: Task, ending: Ending) -> None:
    [row] = db.all(_STANDING, task.id)
    spent: int = row["spent"] or 0
    # A claim clears `woken`, also one that only takes up the checks.
    has_unread = bool(row["woken"] or task.state.answer_seq) and tasks.has_unread(db, task)
    ignores_inbox = task.state.recalled_at_seq == task.state.inbox_seq
    if has_unread and ending.can_go_on and ending.stop_reason == "done" and not ignores_inbox:
        task.state.recalled_at_seq = task.state.inbox_seq
        tasks.requeue(db, task)
        return
    _write_outcome(db, scope, task, ending, spent)
    approvals.close_all(db, task.id)
    result = ending.result
    shown: Json = {
        "output": ending.output,
        "error": result.error if isinstance(result, Failed) else None,
        "detail": result.detail,
        "checks": [check.model_dump() for check in ending.checks],
    }
    state, following = task.state, task.spec.executors[task.state.attempt :]
    if following and ending.stop_reason in FALLS_BACK and not (ending.is_final or state.changed_outside):
        verdict = {"stop_reason": ending.stop_reason, "outcome": ending.outcome, "next_executor": following[0]}
        task.executor, task.state = following[0], state.for_next_attempt(spent)
        tasks.requeue(db, task, events.new(EventType.ATTEMPT_ENDED, shown | verdict))
        return
    errors = summary.unresolved_errors(db, task)
    shown |= {
        "parsed_output": ending.parsed,
        "changed_files": ending.changed[:MAX_CHANGES_LISTED],
        "unresolved_errors": errors,
        "next_steps": summary.next_steps(
            db, task, ending.stop_reason, ending.changed, errors, ending.planned_steps, has_unread=has_unread
        ),
    }
    tasks.end(db, task, ending.stop_reason, ending.outcome, shown)
    _tell_family(db, scope.live, task)


def _write_outcome(db: Db, scope: CallScope, task: Task, ending: Ending, spent: int) -> None:
    state, stop_reason, outcome = task.state, ending.stop_reason, ending.outcome or ""
    cost, duration_ms = spent - state.spent_before, task.count_time() - state.active_before_ms
    detail = {"duration_ms": duration_ms, "attempt_cost_usd": to_usd(cost), "playbook": task.spec.playbook}
    if any(check.model_judged for check in ending.checks):
        detail["model_judged"] = True
    row = scope.row("outcome", "metered", model=state.model, outcome=outcome, stop_reason=stop_reason)
    rows.append(db, row._replace(detail=dumps(detail)))

    amounts = {"cost": cost, "failed_cost": 0 if stop_reason == "done" else cost}
    if stop_reason != "cancelled":
        amounts |= {"attempts": 1, "duration_ms": duration_ms} | ({outcome: 1} if outcome else {})
    outcomes.add(db, task, row.at_ms, amounts)
    # An attempt that cost nothing and failed never ran, and would make a dead executor look cheap.
    if task.spec.teaches_routing and stop_reason in TEACHES and (outcome or (cost and not ending.is_final)):
        ranking.learn(db, task.kind, task.executor, cost, outcome == "verified")

    metrics.attempts(task.executor, stop_reason, outcome).inc()
    metrics.attempt_seconds(task.executor).observe(duration_ms / 1000)
    ids = {"task_id": task.id, "trace_id": task.spec.trace_id}
    log.info("attempt ended", extra=ids | {"executor": task.executor, "stop_reason": stop_reason})


def _tell_family(db: Db, live: Live, task: Task) -> None:
    if task.spec.ancestors:
        tasks.wake(db, task.spec.ancestors[0][0])
    if task.state.changed_outside:
        for child in db.all("SELECT * FROM tasks WHERE parent_id = ? AND ended_ms IS NULL", task.id):
            cancel(db, live, child)

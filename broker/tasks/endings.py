"""What is written when a run is over: the task's next status, and one outcome row for each attempt."""

import logging
from datetime import datetime

from broker.events import (
    AnswerKept,
    AttemptEnded,
    AttemptResumed,
    AttemptStarted,
    TaskEnded,
    TaskMessage,
    TaskWaiting,
    WorkChecked,
)
from broker.executor import Done, Failed, Json, Parked, StopReason
from broker.identity import pauses
from broker.journal import approvals, events, tasks
from broker.journal.writer import TaskWriter
from broker.ledger import holds, rows
from broker.routing import outcomes, ranking
from broker.runtime import RuntimeRef
from broker.schemas.tasks import ENDED
from broker.scope import CallScope
from broker.store import Db, Row, Store
from broker.tasks import summary
from broker.tasks.control import CANCELLED
from broker.tasks.state import FALLS_BACK, Ending, Move, advance
from broker.telemetry import metrics, traces
from broker.util import clock
from broker.util.jsontext import dumps
from broker.util.money import to_usd
from broker.util.redaction import redact

log = logging.getLogger(__name__)

# These say something of the executor. A cancel, a denial or a wait that expired does not.
TEACHES: tuple[StopReason, ...] = ("done", "max_cost", "max_steps", "timeout", *FALLS_BACK)
MAX_CHANGES_LISTED = 200
TIMED_WAITS = ("rate_limit", "forge")
"""These end by themselves, at their `until`."""
REPAIR = "Your work failed the task's checks. Put it right, then give your final answer again."


def take_over(db: Db, store: Store, runtime_ref: RuntimeRef, row: Row) -> CallScope:
    """Claims a task. Holds that an earlier owner left open are charged first."""
    if row["status"] == "running":
        holds.abandon(db, task_id=row["id"])
        if traces.is_exporting():
            _trace_lost_run(db, runtime_ref, row)
    writer = TaskWriter.claim(db, store, row)
    return CallScope.of_task(runtime_ref, writer.task, writer)


def conclude(db: Db, scope: CallScope, result: Parked | Ending) -> Move:
    """Carries out the move that the state machine gives for this result. The owner can write nothing afterwards."""
    assert scope.writer
    writer, task = scope.writer, scope.writer.task
    writer.active_ms()
    message_seq, spent, estimated = tasks.message_seq_and_spent(db, task.id)
    read_to = task.state.inbox_seq
    has_unread = message_seq > read_to and bool(tasks.messages_from_people(db, task.id, read_to))
    move, state = advance(task.spec, task.state, result, has_unread=has_unread, spent=spent, estimated=estimated)
    match move, result:
        case "wait", Parked(waiting_for, detail):
            waiting = TaskWaiting(waiting_for, detail)
            until = detail.get("until") if waiting_for in TIMED_WAITS else None
            until_ms = clock.to_ms(datetime.fromisoformat(until)) if until else scope.wait_until_ms()
            tasks.park(db, task, waiting, writer.record(db, waiting), until_ms)
            if waiting_for == "pause" and not pauses.exists(db, str(detail.get("subject"))):
                tasks.wake(db, task.id)
        case "repair", Ending(checks=checks):
            text = "\n\n".join([REPAIR, *(check.detail for check in checks if not check.passed)])
            writer.requeue(db, state)
            tasks.post(db, task.id, TaskMessage(text, by=None, attempt=state.attempt))
        case "recall", Ending(result=Done(output)):
            writer.requeue(db, state, AnswerKept(output))
        case "deliver", Ending(result=Done(_, detail)):
            results, changed = [check.model_dump() for check in result.checks], [*result.changed[:MAX_CHANGES_LISTED]]
            writer.requeue(db, state, WorkChecked(result.output or "", detail, results, changed, result.parsed))
        case "fall_back", Ending():
            _close_attempt(db, scope, result, spent, estimated)
            task.executor = task.spec.executors[state.attempt - 1]
            writer.requeue(db, state, AttemptEnded(**_verdict(result), next_executor=task.executor))
        case "end", Ending():
            _close_attempt(db, scope, result, spent, estimated)
            _end_task(db, scope, result, bool(message_seq and tasks.unread(db, task)))
    return move


def cancel(db: Db, store: Store, runtime_ref: RuntimeRef, row: Row) -> None:
    if row["status"] == "running":
        tasks.ask_to_cancel(db, row["id"])
    else:
        end_idle(db, store, runtime_ref, row["id"], CANCELLED)


def end_idle(db: Db, store: Store, runtime_ref: RuntimeRef, task_id: str, failed: Failed) -> None:
    """Ends a task that nobody is working on, unless the end of its parent has done so already."""
    if (row := tasks.find(db, task_id)) and row["status"] not in ENDED:
        conclude(db, take_over(db, store, runtime_ref, row), Ending(failed, is_final=True))
        if tasks.from_row(row).state.phase == "working":
            db.announce(tasks.ABANDONED, task_id)


def _trace_lost_run(db: Db, runtime_ref: RuntimeRef, row: Row) -> None:
    """Its calls' spans may have been exported already, and would have no parent."""
    task = tasks.from_row(row)
    began = (events.latest(db, task.id, 0, AttemptStarted), events.latest(db, task.id, 0, AttemptResumed))
    began_ms = max((event.at_ms for event in began if event), default=None)
    executor, parent = runtime_ref.current.executors.get(task.executor), traces.from_headers(task.spec.trace)
    span = traces.start_run(
        task.id, task.epoch, task.executor, executor.adapter_name if executor else "", parent, began_ms
    )
    traces.fail(span, "interrupted")
    span.end()


def _verdict(ending: Ending) -> Json:
    """What the end of an attempt and the end of a task both say."""
    return {
        "stop_reason": ending.stop_reason,
        "outcome": ending.outcome,
        "output": ending.output,
        "error": redact(ending.result.error) if isinstance(ending.result, Failed) else None,
        "detail": ending.result.detail,
        "checks": [check.model_dump() for check in ending.checks],
    }


def _end_task(db: Db, scope: CallScope, ending: Ending, has_unread: bool) -> None:
    assert scope.writer
    writer, task = scope.writer, scope.writer.task
    errors = summary.unresolved_errors(db, task)
    ended = TaskEnded(
        status={"done": "succeeded", "cancelled": "cancelled"}.get(ending.stop_reason, "failed"),
        **_verdict(ending),
        parsed_output=ending.parsed,
        changed_files=ending.changed[:MAX_CHANGES_LISTED],
        unresolved_errors=errors,
        next_steps=summary.next_steps(db, task, ending, errors, has_unread=has_unread),
    )
    tasks.end(db, task, ended, writer.record(db, ended))
    if task.parent_id:
        tasks.wake(db, task.parent_id)
    for child in tasks.children(db, task.id) if task.state.changed_outside else ():
        if not child["ended_ms"]:
            cancel(db, writer.store, scope.runtime_ref, child)


def _close_attempt(db: Db, scope: CallScope, ending: Ending, spent: int, estimated: int) -> None:
    assert scope.task
    task, stop_reason, outcome = scope.task, ending.stop_reason, ending.outcome or ""
    state = task.state
    approvals.close_all(db, task.id)
    whole_cost, duration_ms = spent - state.spent_before, state.active_ms - state.active_before_ms
    # Each child has an outcome of its own, with its own cost.
    children = tasks.children(db, task.id) if state.changed_outside else []
    cost = whole_cost - sum(child["spent"] or 0 for child in children)
    estimated -= state.estimated_before + sum(child["estimated"] or 0 for child in children)
    detail = {"duration_ms": duration_ms, "attempt_cost_usd": to_usd(cost), "playbook": task.spec.playbook}
    if any(check.model_judged for check in ending.checks):
        detail["model_judged"] = True
    row = scope.row("outcome", "metered", model=state.model, outcome=outcome, stop_reason=stop_reason)
    rows.append(db, row._replace(detail=dumps(detail)))
    amounts = {"cost": cost, "estimated": estimated, "failed_cost": 0 if stop_reason == "done" else cost}
    if task.spec.delivers:
        amounts["delivery_cost"] = cost
    if stop_reason != "cancelled":
        amounts |= {"attempts": 1, "duration_ms": duration_ms} | ({outcome: 1} if outcome else {})
    outcomes.add(db, task, row.at_ms, amounts)
    # An attempt that cost nothing and failed never ran, and would make a dead executor look cheap.
    if task.spec.teaches_routing and stop_reason in TEACHES and (outcome or (whole_cost and not ending.is_final)):
        ranking.learn(db, task.kind, task.executor, whole_cost, outcome == "verified")
    metrics.attempts.add(1, task.executor, stop_reason, outcome)
    metrics.attempt_seconds(task.executor).observe(duration_ms / 1000)
    ids = {"task_id": task.id, "trace_id": task.spec.trace_id}
    log.info("attempt ended", extra=ids | {"executor": task.executor, "stop_reason": stop_reason})

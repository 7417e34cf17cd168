"""A task's state, and the units that change it.

Whoever claims a task raises its epoch. Every write by an owner names that epoch, so a deposed owner can do nothing.
"""

import asyncio
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import orjson

from broker.errors import BrokerError
from broker.executor import Json, Parked, StopReason
from broker.identity import teams
from broker.journal import events, index, outbox
from broker.journal.events import EventType, NewEvent
from broker.schemas.checks import Mode
from broker.schemas.tasks import Outcome
from broker.store import Db, Row, StoreUnavailable
from broker.util import clock
from broker.util.jsontext import dumps
from broker.util.redaction import redact

# Topics of notices, each about one task.
QUEUED = "queued"
PAUSED = "paused"
"""It has ended or is waiting."""
CANCELLING = "cancelling"
WOKEN = "woken"
"""Something arrived for it while it was running."""

TITLE_CHARS = 120


class Erased(IntEnum):
    NOTHING = 0
    WORKSPACE = 1
    ALL = 2


class OwnershipLost(BrokerError):
    def __init__(self) -> None:
        super().__init__(409, "task_not_running", "The task has been cancelled, or has gone on elsewhere.")


@dataclass(slots=True)
class TaskSpec:
    """What admission settled. It holds no payload."""

    groups: list[str]
    labels: dict[str, str]
    max_cost: int
    max_steps: int
    timeout_s: float
    executors: list[str] = field(default_factory=list)
    """The candidates, in order."""
    route: list[Json] = field(default_factory=list)
    """Why each was chosen or passed over."""
    trace: dict[str, str] = field(default_factory=dict)
    trace_id: str = ""
    mode: Mode = "agent"
    tool_lists: list[Json] = field(default_factory=list)
    """A tool must pass the `allow` and `deny` of each."""
    model: str | None = None
    model_is_required: bool = False
    repairs: int = 0
    playbook: str | None = None
    """Its version."""
    teaches_routing: bool = False
    ancestors: list[tuple[str, int]] = field(default_factory=list)
    """The id and cost limit of its parent, and of that one's parents."""
    on_behalf_of: str = ""
    person_groups: list[str] = field(default_factory=list)
    has_webhook: bool = False


@dataclass(slots=True)
class TaskState:
    """The owner's counters. They are saved with each of its writes."""

    attempt: int = 1
    attempt_seq: int = 0
    """The event that started this attempt, or 0 before it has."""
    steps: int = 0
    active_ms: int = 0
    inbox_seq: int = 0
    recalled_at_seq: int = -1
    """Where the inbox stood when the executor was last called back for a late message."""
    data: list[str] = field(default_factory=list)
    """The data classes that the task has touched."""
    needs_approval: bool = False
    charged: bool = False
    """The flat cost of work that has had to wait is paid."""
    touched_workspace: bool = False
    snapshot: str = ""
    """Of the workspace, where workspaces are kept in a bucket."""
    changed_outside: bool = False
    ran_processes: bool = False
    had_tool_errors: bool = False
    has_todos: bool = False
    model: str = ""
    repairs: int = 0
    answer_seq: int = 0
    """The event with an answer that is still to be checked."""
    spent_before: int = 0
    active_before_ms: int = 0

    def take_data(self, classes: Iterable[str]) -> None:
        self.data = list(dict.fromkeys([*self.data, *classes]))

    def for_next_attempt(self, spent: int) -> "TaskState":
        """Attempts share the task's limits and data classes, and nothing else."""
        used: Json = {"steps": self.steps, "active_ms": self.active_ms, "active_before_ms": self.active_ms}
        return TaskState(self.attempt + 1, data=self.data, spent_before=spent, **used)


@dataclass(slots=True)
class Task:
    id: str
    principal: str
    team: str
    kind: str
    executor: str
    spec: TaskSpec
    state: TaskState
    epoch: int = 0
    behind: asyncio.Future[Any] | None = None
    """The latest write that the owner went on without waiting for."""
    lost: StoreUnavailable | None = None
    _counted_to: float = field(default_factory=time.monotonic)

    @classmethod
    def from_row(cls, row: Row) -> "Task":
        spec, state = TaskSpec(**orjson.loads(row["terms"])), TaskState(**orjson.loads(row["progress"]))
        return cls(row["id"], row["principal"], row["team"], row["kind"], row["executor"], spec, state, row["epoch"])

    def rest_on(self, write: asyncio.Future[Any]) -> None:
        """If the store loses this write, the owner's later ones fail too, so that the journal has no gap."""
        self.behind = write
        write.add_done_callback(self._note_loss)

    def _note_loss(self, write: asyncio.Future[Any]) -> None:
        if isinstance(error := write.exception(), StoreUnavailable):
            self.lost = error

    def count_time(self) -> int:
        """Adds the time since the last count to the working time, and returns that."""
        elapsed_ms = int((time.monotonic() - self._counted_to) * 1000)
        self._counted_to += elapsed_ms / 1000
        self.state.active_ms += elapsed_ms
        return self.state.active_ms

    def skip_time(self, seconds: float) -> None:
        """Leaves a wait that has just ended out of the working time."""
        self.state.active_ms = max(self.count_time() - int(seconds * 1000), 0)


def create(db: Db, task: Task, request: Json, idempotency_key: str | None, request_hash: str | None) -> None:
    title = redact(_gist(task, request)[: 2 * TITLE_CHARS])[:TITLE_CHARS].replace("\0", " ")
    parent_id = task.spec.ancestors[0][0] if task.spec.ancestors else None
    db.run(
        "INSERT INTO tasks (id, created_ms, principal, team, kind, title, executor, terms, progress, idempotency_key, "
        "request_hash, on_behalf_of, parent_id, status, last_seq) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 'queued', 1)",
        *(task.id, clock.now_ms(), task.principal, task.team, task.kind, title, task.executor),
        *(dumps(task.spec), dumps(task.state), idempotency_key, request_hash, task.spec.on_behalf_of or None),
        parent_id,
    )
    events.insert(db, task.id, 1, [events.new(EventType.TASK_SUBMITTED, request)])
    teams.note(db, task.team)
    index.add_labels(db, task.id, task.spec.labels)


def _gist(task: Task, request: Json) -> str:
    if text := request.get("input"):
        return str(text)
    texts = ", ".join(value for value in request.get("fields", {}).values() if isinstance(value, str))
    return f"{task.kind}: {texts}" if texts else task.kind


def lane(team: str, principal: str) -> str:
    """Who takes turns when tasks have to wait: each team, and each caller that has none."""
    return f"team:{team}" if team else principal


def find(db: Db, task_id: str) -> Row | None:
    return db.one("SELECT * FROM tasks WHERE id = ?", task_id)


def submitted(db: Db, task_id: str) -> Any:
    return events.data_at(db, task_id, 1)


def workspace_source(db: Db, task_id: str) -> tuple[Json, str]:
    """The request and the snapshot from which a task's workspace is read."""
    request, [row] = submitted(db, task_id), db.all("SELECT erased, progress FROM tasks WHERE id = ?", task_id)
    if row["erased"]:
        detail = f"The workspace of {task_id} was removed after retention.workspace_days. Submit a new task."
        raise BrokerError(410, "workspace_removed", detail)
    return request, orjson.loads(row["progress"]).get("snapshot", "")


def claim(db: Db, row: Row) -> Task:
    """Makes the caller the owner of a task whose row it has read in this unit."""
    db.run(
        "UPDATE tasks SET status = 'running', epoch = epoch + 1, woken = 0, waiting_for = NULL, waiting_seq = NULL, "
        "expires_ms = NULL WHERE id = ?",
        row["id"],
    )
    task = Task.from_row(row)
    task.epoch += 1
    return task


def record(db: Db, task: Task, *batch: NewEvent, is_intent: bool = False) -> int:
    """Appends events as the owner, and returns the last number. An intent is also refused once a cancel is in."""
    if task.lost:
        raise task.lost
    task.count_time()
    row = db.one(
        "UPDATE tasks SET last_seq = last_seq + ?, progress = ? WHERE id = ? AND epoch = ? AND cancelling <= ? "
        "RETURNING last_seq",
        *(len(batch), dumps(task.state), task.id, task.epoch, 0 if is_intent else 1),
    )
    if row is None:
        raise OwnershipLost
    last_seq: int = row["last_seq"]
    events.insert(db, task.id, last_seq, batch)
    return last_seq


def record_answer(db: Db, task: Task, answer: NewEvent) -> None:
    task.state.answer_seq = record(db, task, answer)
    record(db, task)


def has_unread(db: Db, task: Task) -> bool:
    """Whether somebody has sent a message that this attempt has not taken from its inbox."""
    messages = events.of_types(db, task.id, task.state.inbox_seq, [EventType.TASK_MESSAGE])
    return any("attempt" not in message.data for message in messages)


def requeue(db: Db, task: Task, *batch: NewEvent) -> None:
    """Gives the task back to the executor that it now names, for another stretch."""
    task.state.answer_seq = 0
    record(db, task, *batch)
    db.run("UPDATE tasks SET status = 'queued', executor = ?, epoch = epoch + 1 WHERE id = ?", task.executor, task.id)
    db.announce(QUEUED, task.id)


def annotate(db: Db, task_id: str, event: NewEvent) -> int:
    """Appends an event from outside, such as a person's message."""
    [row] = db.all("UPDATE tasks SET last_seq = last_seq + 1 WHERE id = ? RETURNING last_seq", task_id)
    last_seq: int = row["last_seq"]
    events.insert(db, task_id, last_seq, [event])
    return last_seq


def park(db: Db, task: Task, parked: Parked, expires_ms: int) -> None:
    seq = record(db, task, events.new(EventType.TASK_WAITING, {"waiting_for": parked.waiting_for, **parked.detail}))
    [row] = db.all(
        "UPDATE tasks SET status = 'waiting', epoch = epoch + 1, waiting_for = ?, waiting_seq = ?, expires_ms = ? "
        "WHERE id = ? RETURNING woken + cancelling AS overtaken",
        *(parked.waiting_for, seq, expires_ms, task.id),
    )
    if row["overtaken"]:
        wake(db, task.id)
    else:
        _paused(db, task, EventType.TASK_WAITING)


def wake(db: Db, task_id: str) -> None:
    """Has a task look again at what it waits for. A needless wake is harmless."""
    requeued = db.run(
        "UPDATE tasks SET status = 'queued', waiting_for = NULL, waiting_seq = NULL, expires_ms = NULL "
        "WHERE id = ? AND status = 'waiting' AND waiting_for <> 'operator'",
        task_id,
    )
    if not requeued:
        db.run("UPDATE tasks SET woken = 1 WHERE id = ?", task_id)
    db.announce(QUEUED if requeued else WOKEN, task_id)


def ask_to_cancel(db: Db, task_id: str) -> None:
    db.run("UPDATE tasks SET cancelling = 1 WHERE id = ?", task_id)
    db.announce(CANCELLING, task_id)


def end(db: Db, task: Task, stop_reason: StopReason, outcome: Outcome | None, result: Json) -> None:
    status = {"done": "succeeded", "cancelled": "cancelled"}.get(stop_reason, "failed")
    ending = {"status": status, "stop_reason": stop_reason, "outcome": outcome, **result}
    seq = record(db, task, events.new(EventType.TASK_ENDED, ending))
    db.run(
        "UPDATE tasks SET status = ?, stop_reason = ?, outcome = ?, ended_ms = ?, result_seq = ?, epoch = epoch + 1 "
        "WHERE id = ?",
        *(status, stop_reason, outcome, clock.now_ms(), seq, task.id),
    )
    _paused(db, task, EventType.TASK_ENDED)


def _paused(db: Db, task: Task, how: EventType) -> None:
    db.announce(PAUSED, task.id)
    if task.spec.has_webhook:
        outbox.add(db, outbox.TASK_TARGET + task.principal, str(how), {"id": task.id})

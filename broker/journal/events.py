"""A task's events: append-only, numbered from 1, holding the literal payloads."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any, NamedTuple

import orjson

from broker.errors import BrokerError
from broker.executor import Event, Json
from broker.store import Db, Row, marks
from broker.util import clock
from broker.util.jsontext import dumps
from broker.util.redaction import redact

APPENDED = "events"


class EventType(StrEnum):
    TASK_SUBMITTED = "task.submitted"
    TASK_WAITING = "task.waiting"
    TASK_MESSAGE = "task.message"
    TASK_TODOS = "task.todos"
    TASK_SPAWNED = "task.spawned"
    TASK_FOLLOWED = "task.followed"
    TASK_FEEDBACK = "task.feedback"
    TASK_ENDED = "task.ended"
    TASK_ERASED = "task.erased"
    ATTEMPT_STARTED = "attempt.started"
    ATTEMPT_RESUMED = "attempt.resumed"
    ATTEMPT_CHECKPOINT = "attempt.checkpoint"
    ATTEMPT_ANSWERED = "attempt.answered"
    ATTEMPT_ENDED = "attempt.ended"
    MODEL_TEXT = "model.text"
    MODEL_REQUESTED = "model.requested"
    MODEL_REPLIED = "model.replied"
    MODEL_FAILED = "model.failed"
    TOOL_REQUESTED = "tool.requested"
    TOOL_OUTPUT = "tool.output"
    TOOL_FINISHED = "tool.finished"
    APPROVAL_REQUESTED = "approval.requested"
    APPROVAL_DECIDED = "approval.decided"


# An adapter may not write in these families, so that it cannot forge the broker's records.
RESERVED = tuple({kind.partition(".")[0] + "." for kind in EventType})


class NewEvent(NamedTuple):
    type: str
    text: str


def new(type: str, data: Json) -> NewEvent:
    return NewEvent(str(type), redact(dumps(data)))


def insert(db: Db, task_id: str, last_seq: int, batch: Sequence[NewEvent]) -> None:
    """Writes events under numbers that the caller has taken from the task's row."""
    now = clock.now_ms()
    db.many(
        "INSERT INTO events (task_id, seq, at_ms, type, data) VALUES (?, ?, ?, ?, ?)",
        [(task_id, seq, now, *event) for seq, event in enumerate(batch, last_seq - len(batch) + 1)],
    )
    db.announce(APPENDED, task_id)


def page(db: Db, task_id: str, after: int, limit: int) -> list[Row]:
    sql = "SELECT seq, at_ms, type, data FROM events WHERE task_id = ? AND seq > ? ORDER BY seq LIMIT ?"
    return db.all(sql, task_id, after, limit)


def of_types(db: Db, task_id: str, after: int, types: Sequence[str]) -> list[Event]:
    sql = f"SELECT * FROM events WHERE task_id = ? AND seq > ? AND type IN ({marks(types)}) ORDER BY seq"
    return [_event(row) for row in db.all(sql, task_id, after, *map(str, types))]


def latest(db: Db, task_id: str, after: int, type: str) -> Event | None:
    sql = "SELECT * FROM events WHERE task_id = ? AND seq > ? AND type = ? ORDER BY seq DESC LIMIT 1"
    row = db.one(sql, task_id, after, str(type))
    return _event(row) if row else None


def data_at(db: Db, task_id: str, seq: int) -> Any:
    row = db.one("SELECT data FROM events WHERE task_id = ? AND seq = ?", task_id, seq)
    if row is None:
        raise BrokerError(410, "task_erased", f"The content of {task_id} has been erased. Only its ledger rows remain.")
    return orjson.loads(row["data"])


def _event(row: Row) -> Event:
    return Event(row["seq"], row["at_ms"], row["type"], orjson.loads(row["data"]))

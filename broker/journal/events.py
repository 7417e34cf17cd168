"""A task's events in the store: append-only, numbered from 1, holding the literal payloads."""

from collections.abc import Sequence
from typing import TypeVar, cast

from broker.errors import BrokerError
from broker.events import AgentEvent, BaseEvent, Event, parse_event, type_of
from broker.store import Db, Row, Where, marks
from broker.util import clock
from broker.util.jsontext import dumps, loads
from broker.util.redaction import redact_json

E = TypeVar("E", bound=Event)

APPENDED = "events"
LARGE_CHARS = 32768
"""The index `large_events` has this number too."""


def insert(db: Db, task_id: str, last_seq: int, batch: Sequence[Event], *, masked: bool = False) -> None:
    """Writes events under numbers that the caller has taken from the task's row."""
    sql, now = "INSERT INTO events (task_id, seq, at_ms, type, data) VALUES (?, ?, ?, ?, ?)", clock.now_ms()
    for seq, event in enumerate(batch, last_seq - len(batch) + 1):
        data = dumps(event.to_data())
        db.run(sql, task_id, seq, now, type_of(event), redact_json(data) if masked else data)
    db.announce(APPENDED, task_id)


_IS_WHOLE = "type NOT IN ('model.text', 'tool.output')"


def page(db: Db, task_id: str, after: int, limit: int, pieces_after: int = 0) -> list[Row]:
    """Pieces of streamed text are left out up to the event `pieces_after`."""
    sql = f"SELECT seq, at_ms, type, data FROM events WHERE task_id = ? AND seq > ? AND (seq > ? OR {_IS_WHOLE})"
    return db.all(f"{sql} ORDER BY seq LIMIT ?", task_id, after, pieces_after, limit)


def window(db: Db, task_id: str, upto: int, count: int) -> tuple[int, int]:
    """The event after which `count` come that are no streamed piece, and the last model call's. 0 if there is none."""
    sql = "SELECT seq FROM events WHERE task_id = ? AND seq <= ? AND {} ORDER BY seq DESC LIMIT 1 OFFSET ?"
    start = db.one(sql.format(_IS_WHOLE), task_id, upto, count)
    call = db.one(sql.format("type = 'model.requested'"), task_id, upto, 0)
    return start["seq"] if start else 0, call["seq"] if call else 0


def small_page(db: Db, task_id: str, after: int, limit: int, pieces_after: int = 0) -> list[Row]:
    """It ends before the next large event, so it is quick to read, and empty if that one is next."""
    next_large = f"SELECT MIN(seq) FROM events WHERE task_id = ? AND seq > ? AND LENGTH(data) > {LARGE_CHARS}"
    return db.all(
        "SELECT seq, at_ms, type, data FROM events WHERE task_id = ? AND seq > ? "
        f"AND seq < COALESCE(({next_large}), {2**62}) AND (seq > ? OR {_IS_WHOLE}) ORDER BY seq LIMIT ?",
        task_id,
        after,
        task_id,
        after,
        pieces_after,
        limit,
    )


def of_kinds(db: Db, task_id: str, after: int, *kinds: type[E]) -> list[E]:
    where = _matching(task_id, after, kinds)
    return [cast(E, _event(row)) for row in db.all(f"SELECT * FROM events WHERE {where} ORDER BY seq", *where.params)]


def latest(db: Db, task_id: str, after: int, kind: type[E]) -> E | None:
    where = _matching(task_id, after, [kind])
    row = db.one(f"SELECT * FROM events WHERE {where} ORDER BY seq DESC LIMIT 1", *where.params)
    return cast(E, _event(row)) if row else None


def nearest(db: Db, task_id: str, seq: int, kind: type[E], count: int, *, before: bool) -> list[E]:
    """Those before or after an event, the nearest first."""
    where = _matching(task_id, 0, [kind]).add("seq < ?" if before else "seq > ?", seq)
    sql = f"SELECT * FROM events WHERE {where} ORDER BY seq {'DESC' if before else ''} LIMIT ?"
    return [cast(E, _event(row)) for row in db.all(sql, *where.params, count)]


def at(db: Db, task_id: str, seq: int, kind: type[E]) -> E:
    """The event that a task's row points to. Only an erasure takes one away."""
    row = db.one("SELECT * FROM events WHERE task_id = ? AND seq = ? AND type = ?", task_id, seq, kind.type)
    if row is None:
        raise BrokerError(410, "task_erased", f"The content of {task_id} has been erased. Only its ledger rows remain.")
    return cast(E, _event(row))


def _matching(task_id: str, after: int, kinds: Sequence[type[BaseEvent]]) -> Where:
    names = [kind.type for kind in kinds if kind is not AgentEvent]
    condition = f"type IN ({marks(names)})" + " OR type LIKE 'agent.%'" * (AgentEvent in kinds)
    return Where().add("task_id = ? AND seq > ?", task_id, after).add(condition, *names)


def _event(row: Row) -> Event:
    return parse_event(row["type"], loads(row["data"]), row["seq"], row["at_ms"])

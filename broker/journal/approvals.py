"""An approval is a single-use grant for one task, one tool and one set of arguments."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from broker.errors import BrokerError
from broker.events import ApprovalDecided, ApprovalRequested
from broker.executor import Json
from broker.journal import tasks
from broker.journal.writer import TaskWriter
from broker.store import Db, Row, marks
from broker.tasks.state import Task
from broker.util import clock
from broker.util.ids import new_id
from broker.util.jsontext import encode

_ASKING = "JOIN events ON events.task_id = approvals.task_id AND events.seq = approvals.event_seq"


class Approval(NamedTuple):
    """Where the approval of one call stands."""

    id: str
    status: Literal["pending", "approved", "denied"]
    refusal: str = ""


def use(db: Db, task: Task, tool: str | None, args: Json, expires_ms: int) -> Approval | None:
    """Uses up the answer to this exact call. Returns None if nobody has been asked."""
    sql = "SELECT * FROM approvals WHERE task_id = ? AND call_hash = ? AND used = 0"
    row = db.one(sql, task.id, _call_hash(tool, args))
    if row is None:
        return None
    if row["status"] == "pending" and row["expires_ms"] > clock.now_ms():
        # The task is about to wait anew, and must not outwait its approval.
        db.run("UPDATE approvals SET expires_ms = ? WHERE id = ?", expires_ms, row["id"])
        return Approval(row["id"], "pending")
    _close(db, "id = ?", row["id"])
    if row["status"] == "approved":
        return Approval(row["id"], "approved")
    if row["status"] == "pending":
        return Approval(row["id"], "denied", "Nobody approved this in time.")
    return Approval(row["id"], "denied", f"{row['decided_by']} refused this: {row['reason'] or 'no reason was given.'}")


def request(
    db: Db, writer: TaskWriter, tool: str | None, args: Json, facts: Mapping[str, Any], rule: str, expires_ms: int
) -> Approval:
    """`facts` are what the asking rule saw, which the conditions of `approve` rules see too."""
    approval_id, task = new_id("apr"), writer.task
    seen = {"task": facts["task"], "executor": facts["executor"]}
    seen["tool"] = {"effect": "", **facts.get("tool", {}), "name": tool or ""}
    seq = writer.record(db, ApprovalRequested(approval_id, tool, args, rule, seen), is_intent=True)
    db.run(
        "INSERT INTO approvals (id, task_id, event_seq, call_hash, team, principal, on_behalf_of, status, created_ms, "
        "expires_ms) VALUES (?, ?, ?, ?, ?, ?, ?, 'pending', ?, ?)",
        *(approval_id, task.id, seq, _call_hash(tool, args), task.team, task.principal, task.spec.on_behalf_of),
        *(clock.now_ms(), expires_ms),
    )
    return Approval(approval_id, "pending")


def decide(db: Db, approval: Row, approve: bool, by: str, reason: str) -> None:
    status = "approved" if approve else "denied"
    if not db.run(
        "UPDATE approvals SET status = ?, decided_by = ?, reason = ? "
        "WHERE id = ? AND status = 'pending' AND expires_ms > ?",
        *(status, by, reason, approval["id"], clock.now_ms()),
    ):
        raise BrokerError(409, "approval_closed", "This approval has been decided already, or has expired.")
    tasks.annotate(db, approval["task_id"], ApprovalDecided(approval["id"], status, by, reason))
    tasks.wake(db, approval["task_id"])


def find(db: Db, approval_id: str) -> Row | None:
    """With its task's `title` and `kind`, and the `data` of the event that asked for it."""
    sql = f"SELECT approvals.*, title, kind, data FROM approvals JOIN tasks ON tasks.id = approvals.task_id {_ASKING}"
    return db.one(f"{sql} WHERE approvals.id = ?", approval_id)


def pending(db: Db, after: str, limit: int) -> list[Row]:
    sql = (
        "SELECT id, team, principal, on_behalf_of FROM approvals WHERE status = 'pending' AND id > ? AND expires_ms > ?"
    )
    return db.all(f"{sql} ORDER BY id LIMIT ?", after, clock.now_ms(), limit)


def small_calls(db: Db, ids: Sequence[str]) -> dict[str, str]:
    """The data of the events that asked for these approvals, where that is short."""
    sql = f"SELECT id, data FROM approvals {_ASKING} WHERE id IN ({marks(ids)}) AND LENGTH(data) < 16384"
    return {row["id"]: row["data"] for row in db.all(sql, *ids)} if ids else {}


def close_all(db: Db, task_id: str) -> None:
    _close(db, "task_id = ? AND used = 0", task_id)


def _close(db: Db, condition: str, key: str) -> None:
    status = "CASE WHEN status <> 'pending' THEN status WHEN expires_ms <= ? THEN 'expired' ELSE 'withdrawn' END"
    db.run(f"UPDATE approvals SET used = 1, status = {status} WHERE {condition}", clock.now_ms(), key)


def _call_hash(tool: str | None, args: Json) -> str:
    return hashlib.sha256(encode([tool, args], sort_keys=True)).hexdigest()

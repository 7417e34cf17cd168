"""An approval is a single-use grant for one task, one tool and one set of arguments."""

import hashlib
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import orjson

from broker.errors import BrokerError
from broker.executor import Json
from broker.journal import events, tasks
from broker.journal.events import EventType
from broker.journal.tasks import Task
from broker.store import Db, Row
from broker.util import clock
from broker.util.ids import new_id


class Approval(NamedTuple):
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
    db: Db, task: Task, tool: str | None, args: Json, facts: Mapping[str, Any], rule: str, expires_ms: int
) -> Approval:
    """`facts` are what the asking rule saw, which the conditions of `approve` rules see too."""
    approval_id = new_id("apr")
    seen = {"task": facts["task"], "executor": facts["executor"]}
    seen["tool"] = {"effect": "", **facts.get("tool", {}), "name": tool or ""}
    asked = {"approval_id": approval_id, "tool": tool, "args": args, "rule": rule, "facts": seen}
    seq = tasks.record(db, task, events.new(EventType.APPROVAL_REQUESTED, asked), is_intent=True)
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
    decided = {"approval_id": approval["id"], "decision": status, "by": by, "reason": reason}
    tasks.annotate(db, approval["task_id"], events.new(EventType.APPROVAL_DECIDED, decided))
    tasks.wake(db, approval["task_id"])


def close_all(db: Db, task_id: str) -> None:
    _close(db, "task_id = ? AND used = 0", task_id)


def _close(db: Db, condition: str, key: str) -> None:
    status = "CASE WHEN status <> 'pending' THEN status WHEN expires_ms <= ? THEN 'expired' ELSE 'withdrawn' END"
    db.run(f"UPDATE approvals SET used = 1, status = {status} WHERE {condition}", clock.now_ms(), key)


def _call_hash(tool: str | None, args: Json) -> str:
    return hashlib.sha256(orjson.dumps([tool, args], option=orjson.OPT_SORT_KEYS)).hexdigest()

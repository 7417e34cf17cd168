"""An approval is a single-use grant for one task, one tool and one set of arguments."""

import hashlib
from typing import Literal, NamedTuple

import orjson

from broker import clock
from broker.errors import BrokerError
from broker.executor import Json
from broker.ids import new_id
from broker.journal import events, tasks
from broker.journal.events import EventType
from broker.journal.tasks import Task
from broker.store import Db, Row


class Approval(NamedTuple):
    id: str
    status: Literal["pending", "approved", "denied"]
    refusal: str = ""


def use_or_request(db: Db, task: Task, tool: str | None, args: Json, rule: str, expires_ms: int) -> Approval:
    """Uses up the answer to this exact call, or asks for one. With no tool, it is about the submission."""
    call_hash = hashlib.sha256(orjson.dumps([tool, args], option=orjson.OPT_SORT_KEYS)).hexdigest()
    row = db.one("SELECT * FROM approvals WHERE task_id = ? AND call_hash = ? AND status <> 'used'", task.id, call_hash)
    if row is None:
        approval_id = new_id("apr")
        asked = {"approval_id": approval_id, "tool": tool, "args": args, "rule": rule}
        seq = tasks.record(db, task, events.new(EventType.APPROVAL_REQUESTED, asked), is_intent=True)
        db.run(
            "INSERT INTO approvals (id, task_id, event_seq, call_hash, status, expires_ms) "
            "VALUES (?, ?, ?, ?, 'pending', ?)",
            *(approval_id, task.id, seq, call_hash, expires_ms),
        )
        return Approval(approval_id, "pending")
    if row["status"] != "pending":
        db.run("UPDATE approvals SET status = 'used' WHERE id = ?", row["id"])
    refusal = f"{row['decided_by']} refused this: {row['reason'] or 'no reason was given.'}"
    return Approval(row["id"], row["status"], refusal if row["status"] == "denied" else "")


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
    db.run("UPDATE approvals SET status = 'used' WHERE task_id = ? AND status <> 'used'", task_id)

"""An approval is a single-use grant for one task or session, one tool and one set of arguments."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from broker.errors import BrokerError
from broker.events import ApprovalDecided, ApprovalRequested
from broker.executor import Json
from broker.journal import tasks
from broker.journal.writer import TaskWriter
from broker.store import Db, Row, Where, marks
from broker.tasks.state import Task
from broker.util import clock
from broker.util.ids import new_id
from broker.util.jsontext import dumps, encode
from broker.util.redaction import redact_json

if TYPE_CHECKING:
    from broker.policy import Decision

ANSWERED = "session_approval"
"""The topic on which a principal's sessions hear of an answer."""
# A value of `used`: the meter has let the call through, and the session's hook is about to ask about it too.
PASSED_TO_HOOK = 2

Status = Literal["pending", "approved", "denied", "expired", "withdrawn"]

_DATA = "COALESCE(events.data, request)"
_ASKING = "LEFT JOIN events ON events.task_id = approvals.task_id AND events.seq = approvals.event_seq"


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
    return Approval(row["id"], "denied", "Nobody approved this in time.") if row["status"] == "pending" else _of(row)


def _of(row: Row) -> Approval:
    if row["status"] != "denied":
        return Approval(row["id"], row["status"])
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


def session_call_hash(principal: str, team: str, tool: str, args: Json) -> str:
    return _call_hash(tool, {"principal": principal, "team": team, "args": args})


def open_in_session(db: Db, session: str, call_hash: str, *, with_passed: bool) -> list[Approval]:
    """The approvals of this exact call that are not used up or expired, oldest first."""
    # An agent's hook may know the session by another name than its model calls do.
    sql = "SELECT * FROM approvals WHERE task_id = '' AND call_hash = ? AND ((used = 0 AND session = ?) OR used = ?)"
    passed = PASSED_TO_HOOK if with_passed else -1
    rows = db.all(f"{sql} AND expires_ms > ? ORDER BY used DESC, id", call_hash, session, passed, clock.now_ms())
    return [_of(row) for row in rows]


def request_in_session(
    db: Db, asking: "Decision", call: tuple[str, Json], session: str, call_hash: str, expires_ms: int
) -> Approval:
    approval_id, actor, facts = new_id("apr"), asking.actor, asking.facts
    seen = {name: facts[name] for name in ("task", "executor", "tool", "session") if name in facts}
    asked = {"tool": call[0], "args": call[1], "rule": str(asking.rule), "facts": seen}
    db.run(
        "INSERT INTO approvals (id, task_id, event_seq, call_hash, team, principal, on_behalf_of, status, created_ms, "
        "expires_ms, session, request) VALUES (?, '', 0, ?, ?, ?, '', 'pending', ?, ?, ?, ?)",
        *(approval_id, call_hash, actor.team, actor.principal, clock.now_ms(), expires_ms),
        *(session, redact_json(dumps(asked))),
    )
    return Approval(approval_id, "pending")


def use_up(db: Db, approval_ids: Sequence[str], *, for_hook: bool = False) -> None:
    for approval_id in approval_ids:
        _close(db, "id = ?", approval_id, used=PASSED_TO_HOOK if for_hook else 1)


def decide(db: Db, approval: Row, approve: bool, by: str, reason: str) -> None:
    status = "approved" if approve else "denied"
    if not db.run(
        "UPDATE approvals SET status = ?, decided_by = ?, reason = ? "
        "WHERE id = ? AND status = 'pending' AND expires_ms > ?",
        *(status, by, reason, approval["id"], clock.now_ms()),
    ):
        raise BrokerError(409, "approval_closed", "This approval has been decided already, or has expired.")
    if not approval["task_id"]:
        db.announce(ANSWERED, approval["principal"])
        return
    tasks.annotate(db, approval["task_id"], ApprovalDecided(approval["id"], status, by, reason))
    tasks.wake(db, approval["task_id"])


def find(db: Db, approval_id: str) -> Row | None:
    """With its task's `title` and `kind`, and the `data` of the event that asked for it."""
    sql = f"SELECT approvals.*, title, kind, {_DATA} AS data FROM approvals {_ASKING}"
    return db.one(f"{sql} LEFT JOIN tasks ON tasks.id = approvals.task_id WHERE approvals.id = ?", approval_id)


def status_of(db: Db, approval_id: str) -> str | None:
    row = db.one("SELECT status, expires_ms FROM approvals WHERE id = ?", approval_id)
    return shown_status(row) if row else None


def shown_status(row: Row) -> Status:
    status: Status = row["status"]
    return "expired" if status == "pending" and row["expires_ms"] <= clock.now_ms() else status


def pending(db: Db, after: str, limit: int) -> list[Row]:
    sql = (
        "SELECT id, team, principal, on_behalf_of FROM approvals WHERE status = 'pending' AND id > ? AND expires_ms > ?"
    )
    return db.all(f"{sql} ORDER BY id LIMIT ?", after, clock.now_ms(), limit)


def decided(db: Db, task_id: str | None, before: str | None, limit: int) -> list[Row]:
    """Newest first."""
    where = Where().add("status IN ('approved', 'denied')").add("task_id = ?", task_id).add("id < ?", before)
    sql = f"SELECT id, team, principal, on_behalf_of FROM approvals WHERE {where} ORDER BY id DESC LIMIT ?"
    return db.all(sql, *where.params, limit)


def small_calls(db: Db, ids: Sequence[str]) -> dict[str, str]:
    """The data of the events that asked for these approvals, where that is short."""
    sql = f"SELECT id, {_DATA} AS data FROM approvals {_ASKING} WHERE id IN ({marks(ids)}) AND LENGTH({_DATA}) < 16384"
    return {row["id"]: row["data"] for row in db.all(sql, *ids)} if ids else {}


def close_all(db: Db, task_id: str) -> None:
    _close(db, "task_id = ? AND used = 0", task_id)


def _close(db: Db, condition: str, key: str, used: int = 1) -> None:
    status = "CASE WHEN status <> 'pending' THEN status WHEN expires_ms <= ? THEN 'expired' ELSE 'withdrawn' END"
    db.run(f"UPDATE approvals SET used = ?, status = {status} WHERE {condition}", used, clock.now_ms(), key)


def _call_hash(tool: str | None, args: Json) -> str:
    return hashlib.sha256(encode([tool, args], sort_keys=True)).hexdigest()

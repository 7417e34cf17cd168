"""The approver's side of a wait."""

import orjson

from broker import clock
from broker.errors import BrokerError
from broker.identity import Caller
from broker.journal import approvals
from broker.ledger import audit
from broker.policy import Decision
from broker.policy.roles import TEAM
from broker.services.authority import Authority
from broker.shapes import Page, PageQuery
from broker.shapes.approvals import ApprovalAnswer, ApprovalView
from broker.store import Db, Row, Store

_VIEW = """
SELECT approvals.*, tasks.principal, tasks.team, events.data FROM approvals
JOIN tasks ON tasks.id = approvals.task_id
JOIN events ON events.task_id = approvals.task_id AND events.seq = approvals.event_seq
"""


class Approvals:
    def __init__(self, store: Store, authority: Authority) -> None:
        self._store, self._authority = store, authority

    async def pending(self, caller: Caller, query: PageQuery) -> Page[ApprovalView]:
        """Those that the caller may decide. A page may be short and still have a next."""
        rows = await self._store.read(_pending, query.cursor or "", query.limit)
        items = [view for view in map(_view, rows) if self._may_decide(caller, view)]
        return Page(items=items, next=rows[-1]["id"] if len(rows) == query.limit else None)

    async def decide(self, caller: Caller, approval_id: str, answer: ApprovalAnswer) -> ApprovalView:
        row = await self._store.read(_one, approval_id) if approval_id.isidentifier() else None
        if row and row["principal"] == caller.principal:
            raise BrokerError(403, "own_task", "Nobody approves their own task. Ask another approver.")
        if row is None or not (decision := self._may_decide(caller, view := _view(row))):
            raise BrokerError(404, "approval_not_found", f"There is no approval {approval_id[:100]!r} for you.")
        await self._store.write(_decide, row, decision, answer)
        return view

    def _may_decide(self, caller: Caller, view: ApprovalView) -> Decision | None:
        objects = [TEAM + view.team, view.principal] if view.team else [view.principal]
        facts = {"tool": {"name": view.tool or ""}, "args": view.args}
        decisions = [self._authority.decide(caller, "approve", name, **facts) for name in objects]
        if view.principal == caller.principal or any(d.rule and not d.allowed for d in decisions):
            return None
        return next((decision for decision in decisions if decision.allowed), None)


def _pending(db: Db, after: str, limit: int) -> list[Row]:
    condition = "approvals.status = 'pending' AND approvals.id > ?"
    return db.all(f"{_VIEW} WHERE {condition} ORDER BY approvals.id LIMIT ?", after, limit)


def _one(db: Db, approval_id: str) -> Row | None:
    return db.one(f"{_VIEW} WHERE approvals.id = ?", approval_id)


def _decide(db: Db, row: Row, decision: Decision, answer: ApprovalAnswer) -> None:
    approver = decision.actor.principal
    approvals.decide(db, row, answer.decision == "approve", approver, answer.reason)
    audit.record_decisions(db, row["task_id"], decision)
    audit.record_admin(db, approver, f"approvals.{answer.decision}", row["id"], {"task_id": row["task_id"]})


def _view(row: Row) -> ApprovalView:
    asked = orjson.loads(row["data"])
    return ApprovalView(
        id=row["id"],
        task_id=row["task_id"],
        principal=row["principal"],
        team=row["team"] or None,
        tool=asked["tool"],
        args=asked["args"],
        rule=asked["rule"],
        expires_at=clock.to_iso(row["expires_ms"]),
    )

"""The approver's side of a wait."""

from collections.abc import Iterator
from functools import cache
from hashlib import sha256
from typing import Any

from broker.errors import BrokerError
from broker.events import ModelReplied, ModelRequested
from broker.identity import Caller
from broker.journal import approvals, events, tasks
from broker.ledger import audit
from broker.ledger.sessions import session_id
from broker.policy import Actor, Decision, Facts, Policy
from broker.policy.roles import TEAM
from broker.providers.formats.tool_calls import TOOL_CALLS
from broker.runtime import RuntimeRef
from broker.schemas import Page, PageQuery
from broker.schemas.approvals import (
    ApprovalAnswer,
    ApprovalCount,
    ApprovalSession,
    ApprovalView,
    DecisionView,
    MessageView,
)
from broker.services import diffs
from broker.store import Db, Row, Store
from broker.util import clock
from broker.util.jsontext import encode, loads
from broker.util.redaction import refuse_secrets
from broker.workspaces.storage import Storage

SCANNED_AT_ONCE = 500
# A page of large calls ends early.
MAX_PAGE_CHARS = 8 * 2**20
MAX_DECIDED_SCANNED = 5000
MAX_REASON_CHARS = 2000
# A CLI agent's side calls can come between a reply and its tool call.
CALLS_LOOKED_BACK = 4


class Approver:
    """What one caller may decide under one version of the policy."""

    def __init__(self, policy: Policy, caller: Caller) -> None:
        self._policy, self._actor = policy, Actor(caller.principal, caller.groups)
        self._outlook = cache(self._look)

    def is_own(self, principal: str, on_behalf_of: str) -> bool:
        """A `g` line can join a person's sign-in to their key's name, and then both are they."""
        standing, me = self._policy.standing, self._actor
        return any(
            name in standing(me).binds or me.principal in standing(Actor(name)).binds
            for name in (principal, on_behalf_of)
            if name
        )

    def permit(self, row: Row) -> Decision | None:
        if self.is_own(row["principal"], row["on_behalf_of"]):
            return None
        return self._permit(row["team"], row["principal"], _facts(row["data"]))

    def may_read(self, row: Row) -> bool:
        """Whoever may read a task sees the same call among its events."""
        rights = ("read", f"tasks/{row['team']}"), ("admin", "tasks")
        return self._is_party(row) or any(self._policy.decide(self._actor, *right, {}).allowed for right in rights)

    def is_concerned(self, db: Db, row: Row) -> bool:
        """They asked for it, or may decide its like. `row` need not have the call."""
        if self._is_party(row):
            return True
        may = self._outlook(row["team"], row["principal"], row["on_behalf_of"])
        return may if isinstance(may, bool) else self.permit(_existing(db, row["id"])) is not None

    def _is_party(self, row: Row) -> bool:
        return self._actor.principal in (row["principal"], row["on_behalf_of"])

    def pending_ids(self, db: Db, after: str) -> Iterator[str]:
        """Reads a call only where a condition has to see it, and judges calls that look alike to it once."""
        verdicts: dict[tuple[str, str, bytes], bool] = {}
        while rows := approvals.pending(db, after, SCANNED_AT_ONCE):
            outlooks = [self._outlook(row["team"], row["principal"], row["on_behalf_of"]) for row in rows]
            open_ids = [row["id"] for row, may in zip(rows, outlooks, strict=True) if not isinstance(may, bool)]
            calls = approvals.small_calls(db, open_ids)
            for row, may in zip(rows, outlooks, strict=True):
                after = row["id"]
                if not isinstance(may, bool):
                    facts = _facts(calls.get(after) or _existing(db, after)["data"])
                    key = row["team"], row["principal"], sha256(encode([facts.get(n) for n in may])).digest()
                    if key not in verdicts:
                        verdicts[key] = self._permit(row["team"], row["principal"], facts) is not None
                    may = verdicts[key]
                if may:
                    yield after

    def _look(self, team: str, principal: str, on_behalf_of: str) -> bool | list[str]:
        """The answer or, if it depends on the call, the names that conditions read."""
        if self.is_own(principal, on_behalf_of):
            return False
        rules = (
            rule for name in _objects(team, principal) for rule in self._policy.relevant(self._actor, "approve", name)
        )
        if names := {name for rule in rules if rule.condition for name in rule.condition.names}:
            return sorted(names)
        return self._permit(team, principal, {}) is not None

    def _permit(self, team: str, principal: str, facts: Facts) -> Decision | None:
        decisions = [self._policy.decide(self._actor, "approve", name, facts) for name in _objects(team, principal)]
        if any(decision.rule and not decision.allowed for decision in decisions):
            return None
        return next((decision for decision in decisions if decision.allowed), None)


class Approvals:
    """Approvals, as far as a caller may see and decide them."""

    def __init__(self, store: Store, runtime_ref: RuntimeRef, storage: Storage) -> None:
        self._store, self._runtime_ref, self._storage = store, runtime_ref, storage

    async def pending(self, caller: Caller, query: PageQuery) -> Page[ApprovalView]:
        """Those that the caller may decide, oldest first."""
        return await self._store.report(self._page, Approver(self._runtime_ref.current.policy, caller), query)

    async def count(self, caller: Caller) -> ApprovalCount:
        approver = Approver(self._runtime_ref.current.policy, caller)
        return ApprovalCount(pending=await self._store.report(lambda db: sum(1 for _ in approver.pending_ids(db, ""))))

    async def get(self, caller: Caller, approval_id: str) -> ApprovalView:
        """For those who may decide it, and those who may read its task."""
        await self._reachable(caller, approval_id)
        return await self._store.report(self._view, approval_id)

    async def may_decide(self, caller: Caller, approval_id: str) -> bool:
        return (await self._reachable(caller, approval_id))[1] is not None

    async def decided(self, caller: Caller, query: PageQuery, task_id: str | None = None) -> Page[DecisionView]:
        """On the caller's own work and on what they may decide, newest first."""
        return await self._store.report(_decided, Approver(self._runtime_ref.current.policy, caller), query, task_id)

    async def decide(self, caller: Caller, approval_id: str, answer: ApprovalAnswer) -> ApprovalView:
        row, permit = await self._reachable(caller, approval_id)
        refuse_secrets({"reason": answer.reason})
        if permit is None:
            if Approver(self._runtime_ref.current.policy, caller).is_own(row["principal"], row["on_behalf_of"]):
                raise BrokerError(403, "own_task", "Nobody approves their own work. Ask another approver.")
            raise BrokerError(403, "policy_denied", "You may read this approval, but not decide it. Ask an approver.")
        await self._store.write(_decide, row, permit, answer)
        return await self._store.report(self._view, approval_id)

    async def _reachable(self, caller: Caller, approval_id: str) -> tuple[Row, Decision | None]:
        row = await self._store.read(approvals.find, approval_id) if approval_id.isidentifier() else None
        approver = Approver(self._runtime_ref.current.policy, caller)
        if row and ((permit := approver.permit(row)) or approver.may_read(row)):
            return row, permit
        raise BrokerError(404, "approval_not_found", f"There is no approval {approval_id[:100]!r} for you.")

    def _page(self, db: Db, approver: Approver, query: PageQuery) -> Page[ApprovalView]:
        items, size = list[ApprovalView](), 0
        for approval_id in approver.pending_ids(db, query.cursor or ""):
            if len(items) == query.limit or size > MAX_PAGE_CHARS:
                return Page(items=items, next=items[-1].id)
            items.append(self._view(db, approval_id))
            size += (
                len(encode(items[-1].args)) + len(items[-1].diff or "") + sum(len(m.text) for m in items[-1].messages)
            )
        return Page(items=items)

    def _view(self, db: Db, approval_id: str) -> ApprovalView:
        row = _existing(db, approval_id)
        asked = loads(row["data"])
        tool, args = asked.get("tool"), asked.get("args", {})
        status = approvals.shown_status(row)
        workspace = None
        if status == "pending" and tool == "write_file" and row["task_id"]:
            workspace = self._storage.readable(row["task_id"], *tasks.workspace_source(db, row["task_id"]))
        return ApprovalView(
            **{name: row[name] for name in ("id", "title", "kind", "principal", "decided_by")},
            **{name: row[name] or None for name in ("task_id", "on_behalf_of", "team", "reason")},
            session=None if row["task_id"] else _session(row, asked["facts"].get("session", {})),
            status=status,
            tool=tool,
            args=args if tool else _submission(db, row["task_id"], asked.get("facts", {}).get("task", {})),
            diff=diffs.of_call(tool, args, workspace),
            messages=[
                MessageView(text=message.text, by=message.by or "", at=clock.to_iso(message.at_ms))
                for message in tasks.messages_from_people(db, row["task_id"])
            ],
            agent_reason=_agent_reason(db, row["task_id"], row["event_seq"]) if tool and row["task_id"] else None,
            rule=asked.get("rule", ""),
            requested_at=clock.to_iso(row["created_ms"]),
            expires_at=clock.to_iso(row["expires_ms"]),
        )


def _decided(db: Db, approver: Approver, query: PageQuery, task_id: str | None) -> Page[DecisionView]:
    items, size, rows = list[DecisionView](), 0, approvals.decided(db, task_id, query.cursor, MAX_DECIDED_SCANNED)
    for listed in rows:
        if not approver.is_concerned(db, listed):
            continue
        if len(items) == query.limit or size > MAX_PAGE_CHARS:
            return Page(items=items, next=items[-1].id)
        row = _existing(db, listed["id"])
        asked, size = loads(row["data"]), size + len(row["data"])
        items.append(
            DecisionView(
                **{name: row[name] for name in ("id", "status", "principal", "decided_by", "reason")},
                tool=asked.get("tool"),
                args=asked["args"] if asked.get("tool") else {"input": row["title"]},
                requested_at=clock.to_iso(row["created_ms"]),
            )
        )
    return Page(items=items, next=rows[-1]["id"] if len(rows) == MAX_DECIDED_SCANNED else None)


def _agent_reason(db: Db, task_id: str, asked_seq: int) -> str | None:
    """The text of the last reply with tool calls that was asked for before the approval."""
    from broker.providers.translation.targets import TARGETS  # Kept out of start-up.

    for request in events.nearest(db, task_id, asked_seq, ModelRequested, CALLS_LOOKED_BACK, before=True):
        later = events.nearest(db, task_id, request.seq, ModelReplied, CALLS_LOOKED_BACK, before=False)
        replied = next((each for each in later if each.call_id == request.call_id), None)
        if replied is None:
            return None  # An agent can act on a reply that is still coming in, and an older one explains nothing.
        try:
            if request.api in TOOL_CALLS and TOOL_CALLS[request.api].calls(replied.reply):
                return TARGETS[request.api].read(replied.reply).text.strip()[-MAX_REASON_CHARS:] or None
        except (LookupError, TypeError):
            return None  # A provider's odd reply must not keep an approver from their inbox.
    return None


def _session(row: Row, facts: Facts) -> ApprovalSession:
    named = session_id(row["principal"], row["team"], row["session"]) if row["session"] else None
    return ApprovalSession(id=named, **{name: facts.get(name) or None for name in ("name", "client", "repo")})


def _existing(db: Db, approval_id: str) -> Row:
    row = approvals.find(db, approval_id)
    assert row
    return row


def _facts(request: str) -> Facts:
    asked = loads(request)
    return {**asked.get("facts", {}), "args": asked.get("args", {})}


def _objects(team: str, principal: str) -> list[str]:
    return [TEAM + team, principal] if team else [principal]


def _submission(db: Db, task_id: str, task_facts: Facts) -> dict[str, Any]:
    limits = {name: task_facts.get(name) for name in ("max_cost_usd", "max_steps", "timeout_s")}
    return {**tasks.submitted(db, task_id), "limits": limits}


def _decide(db: Db, row: Row, decision: Decision, answer: ApprovalAnswer) -> None:
    approver = decision.actor.principal
    messages = tasks.messages_from_people(db, row["task_id"]) if answer.decision == "approve" else []
    has_late_ones = any(message.seq > row["event_seq"] for message in messages)
    if messages and (has_late_ones if answer.messages_seen is None else answer.messages_seen != len(messages)):
        fix = f"Read the approval's `messages`, then decide again with `messages_seen: {len(messages)}`."
        raise BrokerError(409, "new_message", f"Someone has written to the task since. {fix}")
    approvals.decide(db, row, answer.decision == "approve", approver, answer.reason)
    audit.record_decisions(db, row["task_id"], decision)
    about = {"task_id": row["task_id"], "asked_by": row["principal"], "tool": loads(row["data"]).get("tool")}
    action = f"approvals.{answer.decision}"
    audit.record_admin(db, approver, action, row["id"], about, task_id=row["task_id"], reason=answer.reason)

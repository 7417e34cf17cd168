"""The policy in force, questions to it, and the audit log."""

import asyncio
from datetime import UTC, datetime

import orjson

from broker.config import Config
from broker.errors import SetupError
from broker.executor import Json
from broker.identity import Caller
from broker.ledger import audit_wording
from broker.ops import editing, policy_check
from broker.policy.explain import explain, last_seen_groups, needs_budget, with_budget
from broker.policy.load import read_files, version_of
from broker.policy.rules import ACTIONS
from broker.runtime import RuntimeRef
from broker.schemas import Page
from broker.schemas.policy import AuditEntry, AuditQuery, Explanation, PolicyFiles, PolicyView, Question
from broker.services.authority import Authority
from broker.store import Db, Row, Store, Where
from broker.util import clock
from broker.util.jsontext import loads

MAX_FACTS_CHARS = 8 * 2**20


class Policies:
    """The policy in force, questions about it, and the audit."""

    def __init__(self, store: Store, runtime_ref: RuntimeRef, authority: Authority) -> None:
        self._store, self._runtime_ref, self._authority = store, runtime_ref, authority

    async def in_force(self, caller: Caller) -> PolicyView:
        await self._authority.require(caller, "admin", "policy")
        runtime_ref, policy = self._runtime_ref, self._runtime_ref.current.policy
        config = runtime_ref.current.config
        return PolicyView(
            version=policy.version,
            loaded_at=clock.to_iso(runtime_ref.current.loaded_ms),
            reload_error=runtime_ref.reload_error,
            rules=len(policy.rules),
            files=dict(policy.files),
            on_disk=await asyncio.to_thread(_on_disk, config, policy.version),
            read_only=editing.why_read_only(config, editing.policy_folder(config)),
            warnings=await asyncio.to_thread(policy_check.warnings, policy, config),
        )

    async def explain(self, caller: Caller, question: Question) -> Explanation:
        """Everyone may ask about themselves."""
        if question.principal not in (None, caller.principal) or question.groups or question.on_behalf_of:
            await self._authority.require(caller, "admin", "policy")
        if question.principal in (None, caller.principal) and not question.groups:
            question = question.model_copy(update={"principal": caller.principal, "groups": list(caller.groups)})
        runtime = self._runtime_ref.current
        question, person_groups = await self._store.read(last_seen_groups, runtime.config, question)
        if needs_budget(runtime.policy, question):
            question = await self._store.report(with_budget, runtime.policy, runtime.budgets, question)
        executors = {name: executor.facts for name, executor in runtime.executors.items()}
        return explain(runtime.policy, runtime.config, executors, question, person_groups)

    async def audit(self, caller: Caller, query: AuditQuery) -> Page[AuditEntry]:
        """What conditions saw can hold a task's content, so it is only for those who may read the task."""
        await self._authority.require(caller, "admin", "policy")
        if query.after is None:
            where, order = Where().add("seq < ?", query.cursor or None), "DESC"
        else:
            where, order = Where().add("seq > ?", max(query.after, query.cursor)), "ASC"
        where.add("at_ms >= ?", _ms(query.start)).add("at_ms < ?", _ms(query.end)).add("type = ?", query.type)
        where.add("principal = ?", query.principal).add("action = ?", query.action)
        # A partial index serves only a query that repeats its condition. Admin actions have no effect.
        where.add("task_id = ? AND task_id <> ''", query.task or None)
        where.add("effect = ?" if query.effect == "allow" else "effect = ? AND effect <> 'allow'", query.effect)
        if query.type == "admin" or query.action not in (None, "spend", *ACTIONS):
            where.add("effect = '' AND effect <> 'allow'")
        columns = "seq, at_ms, type, principal, team, task_id, session, action, object, effect, rule, policy, detail"
        columns += ", CASE WHEN type = 'admin' THEN facts ELSE '{}' END AS reason"
        sql = f"SELECT {columns} FROM audit WHERE {where} ORDER BY seq {order} LIMIT ?"
        rows = await self._store.report(lambda db: db.all(sql, *where.params, query.limit + 1))
        items = [_entry(row) for row in rows[: query.limit]]
        if query.facts:
            items = await self._with_facts(caller, items)
        return Page(items=items, next=str(items[-1].seq) if len(rows) > len(items) else None)

    async def _with_facts(self, caller: Caller, entries: list[AuditEntry]) -> list[AuditEntry]:
        """Arguments can be whole files, so the page ends early once it is large."""
        teams = {entry.team or "" for entry in entries}
        readable = {team for team in teams if self._authority.decide(caller, "read", f"tasks/{team}").allowed}

        def fill(db: Db) -> list[AuditEntry]:
            size = 0
            for count, entry in enumerate(entries, 1):
                if (entry.team or "") in readable or entry.principal == caller.principal:
                    text = db.all("SELECT facts FROM audit WHERE seq = ?", entry.seq)[0]["facts"]
                    entry.facts, size = loads(text) or None, size + len(text)
                if size > MAX_FACTS_CHARS:
                    return entries[:count]
            return entries

        return await self._store.report(fill)


def _on_disk(config: Config, in_force: str) -> PolicyFiles | None:
    try:
        files = read_files(config.policies)
    except SetupError:
        return None  # `reload_error` says why.
    return None if (version := version_of(files)) == in_force else PolicyFiles(version=version, files=files)


def _ms(moment: datetime | None) -> int | None:
    return clock.to_ms(moment.replace(tzinfo=moment.tzinfo or UTC)) if moment else None


def _entry(row: Row) -> AuditEntry:
    detail = _detail(row["detail"]) | _detail(row["reason"])
    return AuditEntry(
        **{name: row[name] for name in ("seq", "type", "principal", "action", "object")},
        **{name: row[name] or None for name in ("team", "task_id", "session", "effect", "rule", "policy")},
        at=clock.to_iso(row["at_ms"]),
        summary=audit_wording.summary(row, detail),
        detail=detail,
    )


def _detail(text: str) -> Json:
    """Format 1 could mask a number here and leave no JSON. The row is in the hash chain, so it cannot be mended."""
    try:
        return dict(orjson.loads(text))
    except ValueError:
        return {"text": text}

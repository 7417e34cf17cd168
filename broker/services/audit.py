"""The audit log, for those who may `admin policy`."""

from collections.abc import AsyncIterator
from datetime import UTC, datetime, tzinfo
from typing import BinaryIO

import orjson

from broker.errors import BrokerError
from broker.executor import Json
from broker.identity import Caller
from broker.ledger import audit_wording
from broker.ledger.audit_wording import RIGHTS
from broker.policy.rules import ACTIONS
from broker.schemas import Page
from broker.schemas.policy import AuditEntry, AuditExportQuery, AuditFilters, AuditQuery
from broker.services.authority import Authority
from broker.store import Db, Row, Store, Where, marks
from broker.util import clock, lanes, spreadsheet, table_export
from broker.util.jsontext import dumps, loads

MAX_FACTS_CHARS = 8 * 2**20
MAX_EXPORTED = 100_000
_EXPORTED = (
    "summary",
    "type",
    "principal",
    "team",
    "task_id",
    "session",
    "action",
    "object",
    "effect",
    "rule",
    "policy",
)


class Audit:
    """Pages and exports of policy decisions, refusals for money and admin actions."""

    def __init__(self, store: Store, authority: Authority) -> None:
        self._store, self._authority = store, authority
        self._pace = lanes.Pace()

    async def page(self, caller: Caller, query: AuditQuery) -> Page[AuditEntry]:
        """What conditions saw can hold a task's content, so it is only for those who may read the task."""
        await self._authority.require(caller, "admin", "policy")
        if query.after is None:
            where, order = _matching(query).add("seq < ?", query.cursor or None), "DESC"
        else:
            where, order = _matching(query).add("seq > ?", max(query.after, query.cursor)), "ASC"
        rows = await self._store.report(_rows, where, order, query.limit + 1)
        items = [_entry(row) for row in rows[: query.limit]]
        if query.facts:
            items = await self._with_facts(caller, items)
        return Page(items=items, next=str(items[-1].seq) if len(rows) > len(items) else None)

    async def export(self, caller: Caller, query: AuditExportQuery) -> BinaryIO:
        """The log as it was when the export began. The caller closes the file."""
        await self._authority.require(caller, "admin", "policy")
        last_seq = await self._store.report(_last_to_export, query)

        async def pages() -> AsyncIterator[table_export.Page]:
            after: int | None = 0
            while after is not None:
                async with self._pace.turn():
                    page, after = await self._store.report(_exported, query, after, last_seq)
                yield page

        return await table_export.write(query.format, ("seq", "at", *_EXPORTED, "detail"), pages())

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


def _matching(filters: AuditFilters, zone: tzinfo = UTC) -> Where:
    where = Where().add("at_ms >= ?", _ms(filters.start, zone)).add("at_ms < ?", _ms(filters.end, zone))
    where.add("type = ?", filters.type).add("principal = ?", filters.principal).add("action = ?", filters.action)
    # A partial index serves only a query that repeats its condition. Admin actions have no effect.
    where.add("task_id = ? AND task_id <> ''", filters.task or None)
    where.add("effect = ?" if filters.effect == "allow" else "effect = ? AND effect <> 'allow'", filters.effect)
    if not filters.rights_checks:
        where.add(f"NOT (effect = 'allow' AND action IN ({marks(RIGHTS)}))", *RIGHTS)
    if filters.type == "budget" or filters.action == "spend":
        where.add("effect = 'deny' AND effect <> 'allow'")
    elif filters.type == "admin" or filters.action not in (None, *ACTIONS):
        where.add("effect = '' AND effect <> 'allow'")
    return where


def _rows(db: Db, where: Where, order: str, limit: int) -> list[Row]:
    return db.all(
        "SELECT seq, at_ms, type, principal, team, task_id, session, action, object, effect, rule, policy, detail, "
        f"CASE WHEN type = 'admin' THEN facts ELSE '{{}}' END AS reason FROM audit WHERE {where} "
        f"ORDER BY seq {order} LIMIT ?",
        *(*where.params, limit),
    )


def _last_to_export(db: Db, query: AuditExportQuery) -> int:
    where = _matching(query, query.tz)
    if db.one(f"SELECT seq FROM audit WHERE {where} LIMIT 1 OFFSET {MAX_EXPORTED}", *where.params):
        detail = f"That is over {MAX_EXPORTED:,} entries. Choose fewer days, or read /v1/audit?after=0 in pages."
        raise BrokerError(422, "export_too_large", detail)
    return int(db.all("SELECT COALESCE(MAX(seq), 0) AS seq FROM audit")[0]["seq"])


def _exported(db: Db, query: AuditExportQuery, after: int, last_seq: int) -> tuple[table_export.Page, int | None]:
    """A page, and the entry that the next one comes after."""
    where = _matching(query, query.tz).add("seq > ?", after).add("seq <= ?", last_seq)
    page: list[list[spreadsheet.Cell]] = []
    for row in (rows := _rows(db, where, "ASC", table_export.PAGE_ROWS)):
        entry, at = _entry(row), clock.to_datetime(row["at_ms"]).astimezone(query.tz)
        page.append([entry.seq, at, *(getattr(entry, name) for name in _EXPORTED), dumps(entry.detail)])
    return page, rows[-1]["seq"] if len(rows) == table_export.PAGE_ROWS else None


def _ms(moment: datetime | None, zone: tzinfo) -> int | None:
    return clock.to_ms(moment.replace(tzinfo=moment.tzinfo or zone)) if moment else None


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

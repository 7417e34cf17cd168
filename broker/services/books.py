"""The ledger and spend, as far as a caller may read them. They hold no prompts."""

from datetime import UTC, datetime
from typing import Any

import orjson

from broker import clock
from broker.errors import BrokerError, suggest
from broker.identity import Caller
from broker.ledger import reports
from broker.money import to_usd
from broker.services.authority import Authority
from broker.shapes import Page
from broker.shapes.books import LedgerQuery, LedgerRowView, SpendQuery, SpendRow
from broker.store import Row, Store


class Books:
    def __init__(self, store: Store, authority: Authority) -> None:
        self._store, self._authority = store, authority

    async def ledger(self, caller: Caller, query: LedgerQuery) -> Page[LedgerRowView]:
        where = await self._authority.visible(caller, "spend")
        where.add("seq > ?", query.cursor).add("task_id = ?", query.task)
        rows = await self._store.report(reports.page, where, query.limit + 1)
        items = [_row_view(row) for row in rows[: query.limit]]
        return Page(items=items, next=str(items[-1].seq) if len(rows) > query.limit else None)

    async def spend(self, caller: Caller, query: SpendQuery) -> Page[SpendRow]:
        by = list(dict.fromkeys(name.strip() for name in query.by.split(",")))
        for name in by:
            if name not in reports.DIMENSIONS:
                detail = f"by: spend cannot be split by {name!r}. {suggest(name, reports.DIMENSIONS)}"
                raise BrokerError(422, "invalid_request", detail)
        where = await self._authority.visible(caller, "spend")
        where.add("at_ms >= ?", _ms(query.start)).add("at_ms < ?", _ms(query.end))
        return Page(items=[SpendRow(**_shown(row)) for row in await self._store.report(reports.spend, where, by)])


def _ms(moment: datetime | None) -> int | None:
    return clock.to_ms(moment.replace(tzinfo=moment.tzinfo or UTC)) if moment else None


def _shown(row: Row) -> dict[str, Any]:
    shown = {name: None if value == "" else value for name, value in dict(row).items() if name != "cost"}
    return shown | {"cost_usd": to_usd(row["cost"])}


def _row_view(row: Row) -> LedgerRowView:
    parsed = {name: orjson.loads(row[name]) for name in ("labels", "detail")}
    return LedgerRowView(**_shown(row) | parsed, at=clock.to_iso(row["at_ms"]))

"""The ledger and spend, as far as a caller may read them. They hold no prompts."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from datetime import datetime
from zoneinfo import ZoneInfo

from broker.errors import BrokerError, suggest
from broker.identity import Caller
from broker.journal import tasks
from broker.ledger import balances, costliest, exports, reconcile, reports, verify
from broker.ledger.budgets import FOREVER_MS
from broker.ledger.exports import Cursor, Export
from broker.ledger.reports import FIGURES, LABEL, PERIODS, Selection
from broker.runtime import RuntimeRef
from broker.schemas import Page, page_of
from broker.schemas.books import (
    ChainHead,
    CostliestQuery,
    ExportQuery,
    Filters,
    LedgerQuery,
    LedgerRowView,
    ReconcileRequest,
    Reconciliation,
    SpendQuery,
    SpendReport,
    SpendRow,
    TaskCost,
    Verification,
)
from broker.services.authority import Authority
from broker.store import Db, Store, Where
from broker.util import clock, table_export
from broker.util.money import to_usd

ALL_SPEND = "spend/*"
BUSY_REST = 19
"""While other work is being recorded, an export rests this many times as long as it works."""
LONGEST_REST_S = 2.0
CHUNK_BYTES = 2**18
_SHOWN_AS = [f"{name}_usd" if name in ("cost", *reports.BASES) else name for name in FIGURES]


class Books:
    """The ledger, its reports and its exports."""

    def __init__(self, store: Store, runtime_ref: RuntimeRef, authority: Authority) -> None:
        self._store, self._runtime_ref, self._authority = store, runtime_ref, authority
        self._verifying, self._adjusting = asyncio.Lock(), asyncio.Lock()

    async def select(self, caller: Caller, filters: Filters) -> Selection:
        where = await self._authority.visible(caller, "spend")
        for column in reports.COLUMNS:
            where.add(f"{column} = ?", getattr(filters, column))
        start_ms, end_ms = _ms(filters.start, filters.tz, 0), _ms(filters.end, filters.tz, FOREVER_MS)
        if end_ms <= start_ms:
            detail = "to: it must be after `from`. It is not included, so for one day give the next day."
            raise BrokerError(422, "invalid_request", detail)
        return Selection(where, filters.labels, start_ms, end_ms, filters.session)

    async def ledger(self, caller: Caller, query: LedgerQuery) -> Page[LedgerRowView]:
        where = (await self.select(caller, query)).rows().add("seq > ?", query.cursor)
        where = _of_task(where, query.task)
        rows = await self._store.report(reports.page, where, query.limit + 1)
        return page_of(rows, query.limit, lambda row: LedgerRowView(**exports.shown(row)), lambda row: row.seq)

    async def task_total(self, caller: Caller, task_id: str) -> dict[str, int]:
        """The sums of the rows that `ledger` lists for a task."""
        where = _of_task((await self.select(caller, Filters())).rows(), task_id)
        return await self._store.report(reports.row_sums, where)

    async def spend(self, caller: Caller, query: SpendQuery) -> SpendReport:
        """In the order of time, if it is split by time, and then largest first."""
        by = list(dict.fromkeys(name.strip() for name in query.by.split(",") if name.strip()))
        for name in by:
            if name not in reports.DIMENSIONS and not (name.startswith(LABEL) and name != LABEL):
                detail = f"by: spend cannot be split by {name!r}. {suggest(name, (*reports.DIMENSIONS, 'label:KEY'))}"
                raise BrokerError(422, "invalid_request", detail)
        return await self._store.report(_spend, await self.select(caller, query), by, query.tz)

    async def label_keys(self, caller: Caller, filters: Filters) -> list[str]:
        """Those with the most spend first."""
        sums = await self._store.report(reports.spend, await self.select(caller, filters), [reports.LABEL_KEYS])
        ranked = sorted(sums, key=lambda key: -sums[key][0])
        return list(dict.fromkeys(key for (keys,) in ranked for key in keys.split()))

    async def costliest(self, caller: Caller, query: CostliestQuery) -> Page[TaskCost]:
        rows = await self._store.report(costliest.tasks, await self.select(caller, query), query.limit)
        shown = (
            dict(row)
            | {
                "team": row["team"] or None,
                "at": clock.to_iso(row["at_ms"]),
                "cost_usd": to_usd(row["cost"]),
                "estimated_usd": to_usd(row["estimated"]),
            }
            for row in rows
        )
        return Page(items=[TaskCost.model_validate(fields) for fields in shown])

    async def export(self, caller: Caller, query: ExportQuery) -> AsyncIterator[bytes]:
        """Refuses before it returns, so that an error never comes in the middle of a file."""
        selection, head = await self.select(caller, query), await self._store.read(verify.head)
        if query.format == "xlsx":
            await self._store.report(exports.check_workbook_size, selection)
        last_seq, account = int(head.partition(":")[0]), self._runtime_ref.current.config.billing_account
        export = Export(selection, last_seq, query.format, query.tz, query.delimiter == "semicolon", account)
        return self._workbook(export) if query.format == "xlsx" else self._pages(export)

    async def _pages(self, export: Export) -> AsyncIterator[bytes]:
        yield export.header()
        cursor: Cursor | None = export.selection.start_ms, 0
        seen = await self._store.read(verify.head)
        while cursor:
            started = time.monotonic()
            data, cursor = await self._store.report(export.page, cursor)
            worked_s = time.monotonic() - started
            yield data
            if cursor and seen != (head := await self._store.read(verify.head)):
                seen = head
                await asyncio.sleep(min(worked_s * BUSY_REST, LONGEST_REST_S))

    async def _workbook(self, export: Export) -> AsyncIterator[bytes]:
        async def pages() -> AsyncIterator[table_export.Page]:
            cursor: Cursor | None = export.selection.start_ms, 0
            while cursor:
                page, cursor = await self._store.report(export.typed_page, cursor)
                yield page

        with await table_export.write("xlsx", exports.COLUMNS, pages()) as file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

    async def head(self, caller: Caller) -> ChainHead:
        await self._authority.require(caller, "read", ALL_SPEND)
        return ChainHead(head=await self._store.read(verify.head))

    async def verify(self, caller: Caller, earlier_head: str | None) -> Verification:
        await self._authority.require(caller, "read", ALL_SPEND)
        # It reads every row, and must leave a connection for reports.
        async with self._verifying:
            return await self._store.report(verify.verify, earlier_head)

    async def reconcile(self, caller: Caller, request: ReconcileRequest) -> Reconciliation:
        await self._authority.require(caller, "read", ALL_SPEND)
        config, budgets = self._runtime_ref.current.config, self._runtime_ref.current.budgets
        provider = request.provider or (next(iter(config.providers)) if len(config.providers) == 1 else "")
        if provider not in config.providers:
            detail = f"provider: say whose invoice this is. {suggest(provider, config.providers)}"
            raise BrokerError(422, "invalid_request", detail)
        request = request.model_copy(update={"provider": provider})
        deployments = self._runtime_ref.current.models.all_deployments()
        models = {d.info.name: d.info.provider_name for d in deployments if d.provider_name == provider}
        if request.adjust:
            await self._authority.require(caller, "admin", "budgets")
        sides = await self._store.report(reconcile.side_costs, request)
        found = await self._store.report(reconcile.compare, request, models, sides)
        if request.adjust:
            await balances.ensure_open(self._store, budgets)
            # Units of one batch do not see each other's ledger rows.
            async with self._adjusting:
                await self._store.write(reconcile.adjust, request, models, sides, budgets, caller.principal)
            for item in found.items:
                item.status = "adjusted" if item.status == "differs" else item.status
        return found


def _of_task(where: Where, task_id: str | None) -> Where:
    """A task's cost takes in that of its children, so its charges do too. Their outcomes are their own."""
    return where.add(f"task_id IN ({tasks.FAMILY}) AND (type <> 'outcome' OR task_id = ?)", task_id, task_id)


def _ms(moment: datetime | None, zone: ZoneInfo, default: int) -> int:
    return clock.to_ms(moment.replace(tzinfo=moment.tzinfo or zone)) if moment else default


def _spend(db: Db, selection: Selection, by: list[str], zone: ZoneInfo) -> SpendReport:
    sums = reports.spend(db, selection, by, zone)
    times = [index for index, name in enumerate(by) if name in PERIODS]
    order = sorted(sums, key=lambda key: ([key[index] for index in times], -sums[key][0], key))
    items = [_row(sums[key], zip(by, key, strict=True)) for key in order]
    return SpendReport(items=items, total=_row(map(sum, zip([0] * len(FIGURES), *sums.values(), strict=True)), ()))


def _row(figures: Iterable[int], dimensions: Iterable[tuple[str, str]]) -> SpendRow:
    shown = {name: to_usd(n) if name.endswith("_usd") else n for name, n in zip(_SHOWN_AS, figures, strict=True)}
    return SpendRow.model_validate({name: value or None for name, value in dimensions} | shown)

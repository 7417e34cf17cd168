"""Spend. It holds no prompts."""

import asyncio
import re
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any

from pydantic import BaseModel
from starlette.responses import Response, StreamingResponse

from broker.api.http import attachment
from broker.console import charts
from broker.console.context import PageContext, page
from broker.console.formats import words
from broker.console.periods import PRESETS, Period
from broker.errors import BrokerError, suggest
from broker.schemas.books import (
    CostliestQuery,
    ExportQuery,
    Filters,
    LedgerQuery,
    SpendQuery,
    SpendReport,
    SpendRow,
    TaskCost,
)
from broker.util import spreadsheet, table_export

DIMENSIONS = ("team", "cost_centre", "executor", "model", "kind", "principal", "client", "repo", "label")
FILTERS = (*DIMENSIONS, "basis")
DRILL_ORDER = ("team", "executor", "model", "task")
MAX_ROWS, MAX_TASKS = 200, 10


@dataclass
class Slice:
    value: str
    figures: SpendRow | None = None
    cost: Decimal = Decimal()
    before: Decimal = Decimal()


class View:
    """What the address asks for."""

    def __init__(self, context: PageContext, *, keeps_mistakes: bool = False) -> None:
        """With `keeps_mistakes`, what is wrong is left out, and the page says so."""
        part = context.keeping_mistakes if keeps_mistakes else nullcontext
        self.context, self.period, self.by = context, Period.asked({"tz": context.zone.key}), "team"
        self.filters: dict[str, str] = {}
        self.label_keys: list[str] = []
        with part():
            self.period = Period.asked({"tz": context.zone.key} | context.filled("period", "first", "last", "tz"))
        with part():
            self.by = _dimension(context.query.get("by") or self.by)
        for name, value in context.query.items():
            if name in FILTERS or name.startswith("label:"):
                with part():
                    Filters.model_validate(self.filters | {name: value})
                    self.filters[name] = value

    def selection(self, period: Period | None = None) -> dict[str, Any]:
        return self.filters | (period or self.period).bounds() | {"tz": self.period.zone}

    async def report(self, by: str, period: Period | None = None) -> SpendReport:
        query = SpendQuery.model_validate(self.selection(period) | {"by": by})
        return await self.context.services.books.spend(self.context.caller, query)

    async def settle_label(self) -> None:
        """A row can have many labels, so shares add up only within one key."""
        if self.by.startswith("label"):
            filters = Filters.model_validate(self.selection())
            self.label_keys = (await self.context.services.books.label_keys(self.context.caller, filters))[:20]
            if self.by == "label" and self.label_keys:
                self.by = f"label:{self.label_keys[0]}"

    async def slices(self) -> tuple[list[Slice], SpendRow, SpendRow]:
        """With the total of this period and of the one before."""
        by = "" if self.by == "task" else self.by
        now, before = await asyncio.gather(self.report(by), self.report(by, self.period.before))
        found = {_value(row, by): Slice(_value(row, by), row, Decimal(row.cost_usd)) for row in now.items}
        for row in before.items:
            found.setdefault(_value(row, by), Slice(_value(row, by))).before = Decimal(row.cost_usd)
        return list(found.values()), now.total, before.total

    async def costliest(self) -> list[TaskCost]:
        if self.by != "task":
            return []
        query = CostliestQuery.model_validate(self.selection() | {"limit": MAX_TASKS})
        return (await self.context.services.books.costliest(self.context.caller, query)).items

    async def reconciled(self, slices: list[Slice]) -> Decimal:
        """What invoices have added to the row that has no name. They are the only charges of no principal."""
        if self.by == "task" or self.filters.get("principal") or all(part.value for part in slices):
            return Decimal()
        query = SpendQuery.model_validate(self.selection() | {"by": self.by, "principal": ""})
        rows = (await self.context.services.books.spend(self.context.caller, query)).items
        return sum((Decimal(row.cost_usd) for row in rows if not _value(row, self.by)), Decimal())

    def name(self, value: str) -> str:
        return value or ("All spend" if self.by == "task" else f"No {words(self.by.split(':')[-1]).lower()}")

    def file_name(self, name: str, suffix: str) -> str:
        return f"{name}-{self.period.first}-{self.period.last}.{suffix}"

    def drill(self, value: str) -> str:
        narrower = {self.by: value} if self.by != "label" else {}
        by = next(name for name in DRILL_ORDER if name not in self.filters | narrower)
        return self.context.link(**narrower, by=by)


@page("GET /spend")
async def show(context: PageContext) -> Response:
    view = View(context, keeps_mistakes=True)
    await view.settle_label()
    is_tasks, grain = view.by == "task", view.period.grain
    costliest, over_time, (slices, total, before) = await asyncio.gather(
        view.costliest(), view.report(grain if is_tasks else f"{grain},{view.by}"), view.slices()
    )
    return await context.render(
        "spend",
        view=view,
        presets=PRESETS,
        dimensions=(*DIMENSIONS, "task"),
        slices=slices[:MAX_ROWS],
        left_out=slices[MAX_ROWS:],
        total=total,
        cost=Decimal(total.cost_usd),
        before=Decimal(before.cost_usd),
        charged=sum(max(part.cost, Decimal()) for part in slices),
        chart=_chart(view, [part.value for part in slices if part.figures], over_time),
        reconciled=await view.reconciled(slices),
        costliest=costliest,
        in_other_tasks=_outside(costliest, total),
    )


def _dimension(by: str) -> str:
    if by not in (*DIMENSIONS, "task") and not re.fullmatch(r"label:[\w.-]+", by):
        raise BrokerError(422, "invalid_request", f"by: spend is not shown by {by[:100]!r}. {suggest(by, DIMENSIONS)}")
    SpendQuery.model_validate({"by": "" if by == "task" else by})
    return by


def _chart(view: View, largest_first: list[str], over_time: SpendReport) -> charts.Stacked:
    colours = {value: index for index, value in enumerate(largest_first[: charts.COLOURS])}
    series = [view.name(value) for value in colours] + ["Others"] * (len(largest_first) > len(colours))
    amounts = defaultdict[tuple[str, int], Decimal](Decimal)
    for row in over_time.items:
        colour = colours.get(_value(row, view.by), charts.COLOURS)
        amounts[_value(row, view.period.grain), colour] += Decimal(row.cost_usd)
    labels = view.period.buckets()
    return charts.stacked(series, {at: [amounts[at, n] for n in range(len(series))] for at in labels}, labels)


def _value(row: SpendRow, dimension: str) -> str:
    return str((row.model_extra or {}).get(dimension) or "")


@page("GET /spend/table.csv")
async def export_table(context: PageContext) -> Response:
    return await _table(View(context), "csv")


@page("GET /spend/table.xlsx")
async def export_workbook(context: PageContext) -> Response:
    return await _table(View(context), "xlsx")


async def _table(view: View, format: spreadsheet.Format) -> Response:
    await view.settle_label()
    rows: list[list[spreadsheet.Cell]]
    slices, total, _ = await view.slices()
    if view.by == "task":
        columns, tasks = ["task_id", "at", "principal", "team", "kind", "charges", "cost_usd"], await view.costliest()
        rows = [
            [task.task_id, datetime.fromisoformat(task.at).astimezone(view.period.zone), *_cells(task, columns[2:])]
            for task in tasks
        ]
        if rest := _outside(tasks, total):
            rows.append(["Others", *[None] * (len(columns) - 2), rest])
    else:
        columns = [view.by, *SpendRow.model_fields, "previous_cost_usd"]
        rows = [[part.value, *_cells(part.figures, columns[1:-1]), part.before] for part in slices]
    return attachment(
        await table_export.write(format, columns, table_export.in_pages(rows)), view.file_name("spend", format)
    )


def _outside(tasks: list[TaskCost], total: SpendRow) -> Decimal:
    return Decimal(total.cost_usd) - sum(Decimal(task.cost_usd) for task in tasks)


def _cells(row: BaseModel | None, names: list[str]) -> list[spreadsheet.Cell]:
    return [Decimal(getattr(row, name, 0)) if name.endswith("_usd") else getattr(row, name, 0) for name in names]


@page("GET /spend/export")
async def export_rows(context: PageContext) -> Response:
    view = View(context)
    query = ExportQuery.model_validate(view.selection() | context.filled("format", "delimiter"))
    name = view.file_name("focus" if query.format == "focus" else "ledger", query.format.replace("focus", "csv"))
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    rows = await context.services.books.export(context.caller, query)
    return StreamingResponse(rows, headers=headers, media_type="application/octet-stream")


@page("GET /spend/tasks/{id}")
async def show_charges(context: PageContext) -> Response:
    books, query = context.services.books, {"task": context["id"], "limit": 200}
    rows = await books.ledger(context.caller, LedgerQuery.model_validate(context.filled("cursor") | query))
    return await context.render("charges", rows=rows, total=await books.task_total(context.caller, context["id"]))

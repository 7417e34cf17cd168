"""What works, and what a success costs."""

from decimal import Decimal
from itertools import groupby
from typing import Any

from starlette.responses import Response

from broker.console import charts
from broker.console.context import PageContext, page
from broker.console.periods import PRESETS, Period
from broker.routing.ranking import likely_range
from broker.schemas.outcomes import OutcomeQuery

MAX_CHARTS = 12


@page("GET /outcomes")
async def show(context: PageContext) -> Response:
    period = Period.asked(context.filled("period", "first", "last"))
    query = OutcomeQuery.model_validate(period.bounds() | context.filled("kind"))
    rows = [row.model_dump() for row in (await context.services.outcomes.report(context.caller, query)).items]
    executors = sorted({row["executor"] for row in rows})
    for row in rows:
        row["colour"] = min(executors.index(row["executor"]), charts.COLOURS)
        row["successes"] = row["verified"] + row["unverified"]
        row["range"] = row["attempts"] and [100 * end for end in likely_range(row["successes"], row["attempts"])]
    sums = ("attempts", "successes", "verified", "rejected", "cost_usd", "failed_cost_usd", "estimated_usd")
    total = {name: sum(Decimal(row[name]) for row in rows) for name in sums}
    kinds = [_plot(kind, list(of_kind)) for kind, of_kind in groupby(rows, lambda row: row["kind"])]
    plots = sorted((plot for plot in kinds if plot["points"]), key=lambda plot: -plot["cost"])[:MAX_CHARTS]
    return await context.render("outcomes", period=period, presets=PRESETS, rows=rows, total=total, plots=plots)


def _plot(kind: str, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Each kind has its own axis, since only executors that did the same work can be compared."""
    points = [row for row in rows if row["successes"]]
    end, ticks = charts.axis(max((float(row["cost_per_success_usd"]) for row in points), default=0) * 1.1)
    return {"kind": kind, "points": points, "end": end, "ticks": ticks, "cost": sum(float(r["cost_usd"]) for r in rows)}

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
from broker.services.outcomes import MIN_ATTEMPTS_TO_RANK

MAX_CHARTS = 12


@page("GET /outcomes")
async def show(context: PageContext) -> Response:
    period, by = Period.asked({}), "model" if context.query.get("by") == "model" else "executor"
    query = OutcomeQuery.model_validate(period.bounds() | {"by": f"kind,{by}"})
    with context.keeping_mistakes():
        asked = Period.asked(context.filled("period", "first", "last"))
        query = OutcomeQuery.model_validate(asked.bounds() | context.filled("kind") | {"by": query.by})
        period = asked
    report = await context.services.outcomes.report(context.caller, query)
    rows = [row.model_dump() for row in report.items]
    for row in rows:
        row["name"] = row[by] or ("An agent's own model" if by == "model" else "Unnamed")
    names = sorted({row["name"] for row in rows})
    for row in rows:
        row["colour"] = min(names.index(row["name"]), charts.COLOURS)
        row["successes"] = row["verified"] + row["unverified"]
        row["range"] = row["attempts"] and [100 * end for end in likely_range(row["successes"], row["attempts"])]
    sums = ("attempts", "successes", "verified", "rejected", "cost_usd", "failed_cost_usd", "estimated_usd")
    total = {name: sum(Decimal(row[name]) for row in rows) for name in sums}
    kinds = [_plot(kind, list(of_kind)) for kind, of_kind in groupby(rows, lambda row: row["kind"])]
    plots = sorted((plot for plot in kinds if plot["points"]), key=lambda plot: -plot["cost"])[:MAX_CHARTS]
    return await context.render(
        "outcomes",
        period=period,
        presets=PRESETS,
        by=by,
        least=MIN_ATTEMPTS_TO_RANK,
        rows=rows,
        total=total,
        plots=plots,
    )


def _plot(kind: str, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Each kind has its own axis, since only executors that did the same work can be compared."""
    points = [row for row in rows if row["successes"]]
    end, ticks = charts.axis(max((float(row["cost_per_success_usd"]) for row in points), default=0) * 1.1)
    ranked = sorted(
        (row for row in points if row["attempts"] >= MIN_ATTEMPTS_TO_RANK),
        key=lambda row: (not row["cheapest"], Decimal(row["cost_per_success_usd"])),
    )
    cost = sum(float(row["cost_usd"]) for row in rows)
    return {"kind": kind, "points": points, "ranked": ranked, "end": end, "ticks": ticks, "cost": cost}

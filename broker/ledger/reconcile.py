"""A provider's invoice against the ledger, by day and model."""

import re
from collections import Counter
from collections.abc import Mapping
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_EVEN, Decimal

import orjson

from broker.ledger import audit, holds, reports
from broker.ledger.budgets import Budgets
from broker.ledger.rows import LedgerRow
from broker.schemas.books import ReconcileRequest, Reconciliation, Variance
from broker.store import Db, Where
from broker.util import clock
from broker.util.jsontext import dumps
from broker.util.money import NANO, to_nano, to_usd

NOBODY = dumps({"": []})
LEAST_TOLERANCE = NANO // 200
TOOLS = "provider tools"
"""Stands in for a model, for searches and the other tools that a provider runs."""

# Anthropic's export has `--` for their model, and OpenAI's has items such as "web search tool calls | gpt-4o".
_TOOL_ITEM = re.compile(rf"--$|{TOOLS}$|(web|file)[ _]search|code[ _](interpreter|execution)", re.IGNORECASE)
# What surrounds the model in "batch api | gpt-image-1 text, input" and "Claude Haiku 4.5 (Amazon Bedrock Edition)".
_AROUND_MODEL = re.compile(r"^.*\||( (text|audio|image))?(,.*|$)| \(.*")
_VENDOR = re.compile(r"^.*/|^([a-z-]+\.)+(?=[a-z])")
_SNAPSHOT = re.compile(r"([-@ ](\d{8}|\d{4}-\d\d-\d\d|\d{4}|0\d\d|latest))?(-v\d+:\d+)?$")

SideCosts = Counter[tuple[str, str, str]]
"""By day, the model whose calls they are part of in the ledger, and the other model or TOOLS that they were for."""


def model_key(name: str) -> str:
    """The same for every spelling and snapshot of a model, such as `claude-3-5-haiku-20241022` and Claude Haiku 3.5."""
    if _TOOL_ITEM.match(name):
        return TOOLS
    bare = _SNAPSHOT.sub("", _VENDOR.sub("", _without_extras(name).lower()))
    parts = re.findall(r"[^\W_]+", bare)
    words, version = sorted(part for part in parts if not part.isdigit()), ".".join(filter(str.isdigit, parts))
    return " ".join([*words, version.removesuffix(".0")]).strip()


def _without_extras(name: str) -> str:
    return _AROUND_MODEL.sub("", name).strip()


def side_costs(db: Db, request: ReconcileRequest) -> SideCosts:
    """What the ledger counts under a call's model, and an invoice lists apart. It reads every row of the period."""
    found: SideCosts = Counter()
    if not any(line.model for line in request.lines):
        return found
    start_ms, end_ms = _period(request)
    while start_ms < end_ms:
        day = clock.to_datetime(start_ms).astimezone(request.tz).date()
        next_ms = _midnight(day + timedelta(1), request)
        for row in db.all(
            "SELECT model, detail FROM ledger WHERE at_ms >= ? AND at_ms < ? AND provider = ? AND type = 'model' "
            "AND (detail LIKE ? OR detail LIKE ?)",
            *(start_ms, next_ms, request.provider, '%"provider_tools"%', '%"side_passes"%'),
        ):
            detail = orjson.loads(row["detail"])
            for tool in detail.get("provider_tools", {}).values():
                found[str(day), row["model"], TOOLS] += tool["uses"] * to_nano(Decimal(tool["usd_each"]))
            for side in detail.get("side_passes", ()):
                found[str(day), row["model"], side["model"]] += to_nano(Decimal(side["cost_usd"]))
        [later] = db.all("SELECT MIN(at_ms) AS at_ms FROM ledger WHERE at_ms >= ?", next_ms)
        start_ms = later["at_ms"] or end_ms
    return found


def compare(db: Db, request: ReconcileRequest, models: Mapping[str, str], sides: SideCosts) -> Reconciliation:
    """`models` gives the provider's name for each of its models here, since several of ours can be one of theirs."""
    names = {"": "", TOOLS: TOOLS}
    for theirs in models.values():
        names.setdefault(model_key(theirs), theirs)
    for ours, theirs in models.items():
        names.setdefault(model_key(ours), names[model_key(theirs)])
    by_model = any(line.model for line in request.lines)

    def known_as(name: str) -> str:
        return names.setdefault(model_key(name), _without_extras(name))

    def booked_as(day: str, model: str) -> tuple[str, str]:
        return day, known_as(models.get(model, model)) if by_model else ""

    invoiced: Counter[tuple[str, str]] = Counter()
    rounding: Counter[tuple[str, str]] = Counter()
    for line in request.lines:
        # A line with neither only says that its day is part of the period.
        if line.model or line.cost_usd:
            key = str(line.day), known_as(line.model)
            invoiced[key] += _nearest_nano(line.cost_usd)
            rounding[key] += _nearest_nano(line.rounding_usd)
    selection = reports.Selection(Where().add("provider = ?", request.provider), {}, *_period(request))
    recorded: Counter[tuple[str, str]] = Counter()
    estimated: Counter[tuple[str, str]] = Counter()
    for (day, model), figures in reports.spend(db, selection, ["day", "model"], request.tz).items():
        recorded[booked_as(day, model)] += figures[0]
        estimated[booked_as(day, model)] += figures[reports.FIGURES.index("estimated")]
    lists_tools = any(model == TOOLS for _, model in invoiced)
    for (day, model, spent_on), cost in sides.items():
        if cost and (lists_tools or spent_on != TOOLS):
            recorded[booked_as(day, model)] -= cost
            recorded[booked_as(day, spent_on)] += cost

    def tolerance(key: tuple[str, str]) -> int:
        return max(rounding[key], LEAST_TOLERANCE) if request.tolerance_usd is None else to_nano(request.tolerance_usd)

    items = [
        Variance(
            day=key[0],
            model=key[1] or None,
            invoice_usd=to_usd(invoiced[key]),
            ledger_usd=to_usd(recorded[key]),
            estimated_usd=to_usd(estimated[key]),
            variance_usd=to_usd(invoiced[key] - recorded[key]),
            status="ok" if abs(invoiced[key] - recorded[key]) <= tolerance(key) else "differs",
        )
        for key in sorted(invoiced.keys() | recorded.keys())
    ]
    totals = invoiced.total(), recorded.total(), invoiced.total() - recorded.total()
    return Reconciliation(
        items=items, invoice_usd=to_usd(totals[0]), ledger_usd=to_usd(totals[1]), variance_usd=to_usd(totals[2])
    )


def adjust(
    db: Db, request: ReconcileRequest, models: Mapping[str, str], sides: SideCosts, budgets: Budgets, by: str
) -> None:
    """Books each difference on the invoice's day. Comparing in the same transaction makes a second run do nothing."""
    ours = {theirs: name for name, theirs in reversed(list(models.items()))}
    differing = [item for item in compare(db, request, models, sides).items if item.status == "differs"]
    for item in differing:
        detail = {"reason": "invoice", "by": by, "invoice_usd": item.invoice_usd, "ledger_usd": item.ledger_usd}
        row = LedgerRow(
            _midnight(date.fromisoformat(item.day), request),
            "adjustment",
            "reported",
            principal="",
            team="",
            model=ours.get(item.model or "", item.model or ""),
            provider=request.provider or "",
            cost=to_nano(Decimal(item.variance_usd)),
            detail=dumps(detail),
            payers=NOBODY,
        )
        holds.charge(db, budgets.paid_by(NOBODY, row.labels, row.at_ms), row)
    audit.record_admin(db, by, "reconcile", f"provider/{request.provider}", {"adjustments": len(differing)})


def _nearest_nano(usd: Decimal) -> int:
    return int((usd * NANO).to_integral_value(ROUND_HALF_EVEN))


def _period(request: ReconcileRequest) -> tuple[int, int]:
    days = [line.day for line in request.lines]
    return _midnight(min(days), request), _midnight(max(days) + timedelta(1), request)


def _midnight(day: date, request: ReconcileRequest) -> int:
    return clock.to_ms(datetime.combine(day, time(), request.tz))

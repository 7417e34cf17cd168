"""A provider's invoice against the ledger, by day and model."""

import re
from collections import Counter
from collections.abc import Mapping
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_EVEN, Decimal

from broker.ledger import audit, holds, reports
from broker.ledger.budgets import Budgets
from broker.ledger.rows import LedgerRow
from broker.schemas.books import ReconcileRequest, Reconciliation, Variance
from broker.store import Db, Where
from broker.util import clock
from broker.util.jsontext import dumps
from broker.util.money import NANO, to_nano, to_usd

_SNAPSHOT_DATE = re.compile(r"-(\d{8}|\d{4}-\d\d-\d\d)$")
NOBODY = dumps({"": []})


def compare(db: Db, request: ReconcileRequest, models: Mapping[str, str]) -> Reconciliation:
    """`models` gives the provider's name for each of its models here, since several of ours can be one of theirs."""
    names = {spelling(name): theirs for name, theirs in models.items()}
    names |= {spelling(theirs): theirs for theirs in models.values()}
    by_model = any(line.model for line in request.lines)

    def known_as(name: str) -> str:
        # An invoice often names a model and a kind of token together: "gpt-5-mini-2025-08-07, input".
        candidates = (spelling(name), bare := spelling(name.partition(",")[0]), _SNAPSHOT_DATE.sub("", bare))
        return next((names[c] for c in candidates if c in names), name.partition(",")[0].strip())

    invoiced: Counter[tuple[str, str]] = Counter()
    for line in request.lines:
        invoiced[str(line.day), known_as(line.model)] += int((line.cost_usd * NANO).to_integral_value(ROUND_HALF_EVEN))
    days = [line.day for line in request.lines]
    span = _midnight(min(days), request), _midnight(max(days) + timedelta(1), request)
    selection = reports.Selection(Where().add("provider = ?", request.provider), {}, *span)
    recorded: Counter[tuple[str, str]] = Counter()
    estimated: Counter[tuple[str, str]] = Counter()
    for (day, model), figures in reports.spend(db, selection, ["day", "model"], request.tz).items():
        key = day, (models.get(model) or known_as(model)) if by_model else ""
        recorded[key] += figures[0]
        estimated[key] += figures[reports.FIGURES.index("estimated")]
    tolerance = to_nano(request.tolerance_usd)
    items = [
        Variance(
            day=key[0],
            model=key[1] or None,
            invoice_usd=to_usd(invoiced[key]),
            ledger_usd=to_usd(recorded[key]),
            estimated_usd=to_usd(estimated[key]),
            variance_usd=to_usd(invoiced[key] - recorded[key]),
            status="ok" if abs(invoiced[key] - recorded[key]) <= tolerance else "differs",
        )
        for key in sorted(invoiced.keys() | recorded.keys())
    ]
    totals = invoiced.total(), recorded.total(), invoiced.total() - recorded.total()
    return Reconciliation(
        items=items, invoice_usd=to_usd(totals[0]), ledger_usd=to_usd(totals[1]), variance_usd=to_usd(totals[2])
    )


def adjust(db: Db, request: ReconcileRequest, models: Mapping[str, str], budgets: Budgets, by: str) -> None:
    """Books each difference on the invoice's day. Comparing in the same transaction makes a second run do nothing."""
    ours = {theirs: name for name, theirs in reversed(list(models.items()))}
    differing = [item for item in compare(db, request, models).items if item.status == "differs"]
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


def spelling(name: str) -> str:
    """Invoices write `claude-sonnet-4-5` as `Claude Sonnet 4.5`."""
    return re.sub(r"[\s._]+", "-", name.strip().lower())


def _midnight(day: date, request: ReconcileRequest) -> int:
    return clock.to_ms(datetime.combine(day, time(), request.tz))

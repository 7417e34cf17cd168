"""Ledger rows in the FinOps Foundation's FOCUS 1.2, with a line for each kind of token."""

from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import lru_cache

import orjson

from broker.ledger.rollups import HOUR_MS, month_of
from broker.store import Row
from broker.util import clock
from broker.util.money import MILLION, to_nano, to_usd

COLUMNS = (
    *("BilledCost", "EffectiveCost", "ContractedCost", "ListCost"),
    *("PricingQuantity", "PricingUnit", "ConsumedQuantity", "ConsumedUnit", "ChargeDescription", "x_Meter"),
    *("BillingPeriodStart", "BillingPeriodEnd", "ChargePeriodStart", "ChargePeriodEnd"),
    *("BillingAccountId", "BillingAccountName", "BillingCurrency", "InvoiceId"),
    *("ChargeCategory", "ChargeClass", "ChargeFrequency", "ServiceCategory", "ServiceSubcategory", "ServiceName"),
    *("ProviderName", "PublisherName", "InvoiceIssuerName", "SubAccountId", "SubAccountName", "Tags"),
    *("x_CostCentre", "x_Principal", "x_Kind", "x_Executor", "x_TaskId", "x_Basis", "x_RequestId", "x_LedgerRow"),
)


def lines(row: Row, account: str, as_text: Callable[[str], str]) -> Iterator[tuple[object, ...]]:
    if row["type"] == "outcome":
        return
    is_usage = row["type"] != "adjustment"
    service = as_text(row["model"] or row["tool"] or row["executor"] or row["provider"])
    seller = as_text(row["provider"] or row["tool"].partition(".")[0] or row["executor"])
    team = as_text(row["team"])
    shared = (
        *_periods(row["at_ms"] // HOUR_MS),
        *(account, account, "USD", ""),
        *(("Usage", "", "Usage-Based") if is_usage else ("Adjustment", "", "One-Time")),
        *("AI and Machine Learning", "Generative AI", service, seller, seller, seller, team, team, row["labels"]),
        *(as_text(row[name]) for name in ("cost_centre", "principal", "kind", "executor", "task_id", "basis")),
        *(as_text(row["request_id"]), row["seq"]),
    )
    for meter, tokens, cost in _meters(row):
        amounts: tuple[object, ...] = ("", "", "", "")
        if tokens:
            amounts = f"{tokens // MILLION}.{tokens % MILLION:06}", "1000000 Tokens", f"{tokens}.0", "Tokens"
        elif is_usage:
            amounts = "1.0", "Requests", "1.0", "Requests"
        yield *[to_usd(cost)] * 4, *amounts, f"{service}: {meter}", meter, *shared


def _meters(row: Row) -> list[tuple[str, int, int]]:
    """Splits a call by kind of token where its unit prices explain its whole cost."""
    if row["type"] != "model":
        return [("adjustment" if row["type"] == "adjustment" else "call", 0, row["cost"])]
    read, written = row["cache_read_tokens"], row["cache_write_tokens"]
    fresh = row["input_tokens"] - read - written
    counts = {"input": fresh, "cache_read": read, "cache_write": written, "output": row["output_tokens"]}
    prices = orjson.loads(row["detail"]).get("usd_per_million", {})
    parts = [(kind, n, n * _rate(prices.get(kind, "0")) // MILLION) for kind, n in counts.items() if n > 0]
    rounding = row["cost"] - sum(cost for _, _, cost in parts)
    if not parts or not 0 <= rounding <= len(parts):
        return [("call", row["input_tokens"] + row["output_tokens"], row["cost"])]
    kind, tokens, cost = parts.pop()
    return [*parts, (kind, tokens, cost + rounding)]


@lru_cache(1024)
def _rate(usd: str) -> int:
    return to_nano(Decimal(usd))


@lru_cache(64)
def _periods(hour: int) -> tuple[str, ...]:
    start_ms = hour * HOUR_MS
    return tuple(clock.to_iso(ms)[:19] + "Z" for ms in (*month_of(start_ms), start_ms, start_ms + HOUR_MS))

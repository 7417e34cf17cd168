"""After a call: what it cost, as a ledger row, and its reply in the task's journal."""

import time
from contextlib import suppress
from operator import add

from msgspec import Struct
from msgspec.structs import replace

from broker.errors import BrokerError
from broker.events import ModelFailed, ModelReplied
from broker.executor import Json
from broker.ledger import holds, stored_ids
from broker.ledger.rows import LedgerRow
from broker.meter.hold import HeldCall
from broker.meter.send import MALFORMED, Exchange
from broker.providers.deployments import USUAL_CAP, Deployment
from broker.providers.formats.base import objects
from broker.providers.formats.embeddings import EMBEDDINGS
from broker.providers.prices import Usage, without_date
from broker.store import Db
from broker.util.jsontext import dumps, encode
from broker.util.money import to_usd

HIDDEN_TOKENS_PER_S = 300
"""Reasoning is billed but not streamed, so an estimate goes by how long the model had."""


class Settlement(Struct):
    """What a call that reached the provider comes to."""

    row: LedgerRow
    reply: Json
    stored_ids: list[str]


def price(call: HeldCall, exchange: Exchange) -> Settlement:
    """From the provider's own count if it arrived whole. Otherwise an estimate that errs high."""
    request, format = call.request, call.request.format
    try:
        reply = exchange.reply()
        reported, kept = format.usage(reply), format.stored_ids(request.outline, reply)
    except MALFORMED:
        # Nothing of it can be trusted, so it is charged like a reply that was lost.
        exchange, reply, reported, kept = Exchange(), {}, None, []
    is_metered = reported is not None and exchange.complete
    usage = reported if reported and is_metered else _estimate(call, exchange, reply, reported)
    tier = {**request.bounds.tier, **format.tier(reply)}
    # A request can name other models for the provider to fall back on.
    served = _named(call, usage.model or _printable(reply.get("model")))
    rates = served.price.rates(usage.all_input, tier)
    detail: Json = {"call_id": call.id, "purpose": request.purpose, "usd_per_million": rates.in_usd, **tier}
    if request.translation:
        detail |= request.translation.detail
    cost = rates.cost(usage) + _side_costs(call, usage, is_metered, detail)
    if is_metered and usage.cost is not None:
        detail["cost_by_price_usd"], cost = to_usd(cost), usage.cost
    cost = max(cost, usage.cost or 0)
    counts = _counts(usage)
    for _, side in usage.side_passes:
        counts = tuple(map(add, counts, _counts(side)))
    input_tokens, read, written, output_tokens, reasoning = counts
    row = call.hold.fallback._replace(
        basis="metered" if is_metered else "estimated",
        model=served.info.name,
        cost=cost,
        input_tokens=input_tokens,
        cache_read_tokens=read,
        cache_write_tokens=written,
        output_tokens=output_tokens,
        reasoning_tokens=reasoning,
        request_id=_printable(exchange.request_id or reply.get("id") or reply.get("responseId"))[:200],
        detail=dumps(detail),
    )
    return Settlement(row, reply, kept)


def _counts(usage: Usage) -> tuple[int, ...]:
    return (
        usage.all_input,
        usage.cache_read,
        usage.cache_write + usage.cache_write_1h,
        usage.all_output,
        usage.reasoning,
    )


def record_settlement(db: Db, call: HeldCall, settlement: Settlement | None, error: str | None) -> None:
    """Without a settlement, the hold is released."""
    holds.settle(db, call.id, settlement.row if settlement else None)
    outcome: Json = {"call_id": call.id, "cost_usd": to_usd(settlement.row.cost if settlement else 0)}
    if settlement:
        row = settlement.row
        reply = call.request.translation.reply if call.request.translation else settlement.reply
        reply = _without_errors(reply) if error else reply
        if call.request.format is EMBEDDINGS:
            # Vectors run to megabytes, and tell a reader nothing.
            reply = {name: value for name, value in reply.items() if name != "data"}
        outcome.update(basis=row.basis, input_tokens=row.input_tokens, output_tokens=row.output_tokens, reply=reply)
        if kept := settlement.stored_ids:
            stored_ids.record(db, row.provider, row.principal, kept, row.input_tokens + row.output_tokens)
    if writer := call.scope.writer:
        # The money stands even if the journal cannot take the event.
        with suppress(BrokerError):
            writer.record(db, ModelFailed(error=error, **outcome) if error else ModelReplied(**outcome))


def _without_errors(reply: Json) -> Json:
    """The provider's words may hold its key. The event has them, masked, as its own `error`."""
    kept = {name: value for name, value in reply.items() if name != "error"}
    return kept | {"choices": [*map(_without_errors, objects(kept["choices"]))]} if "choices" in kept else kept


def _named(call: HeldCall, name: str) -> Deployment:
    """A reply may name a model by its dated snapshot."""
    helpers = call.authorization.helpers
    return (helpers.get(name) or helpers.get(without_date(name), call.model)) if helpers else call.model


def _side_costs(call: HeldCall, usage: Usage, is_metered: bool, detail: Json) -> int:
    """Of the provider's own tools and further passes, each of which is noted in `detail`."""
    cost, bounds = 0, call.request.bounds
    for name, side in usage.side_passes:
        model = _named(call, name)
        rates = model.price.rates(side.all_input, {} if name else bounds.tier)
        cost += rates.cost(side)
        noted = {"model": model.info.name, "cost_usd": to_usd(rates.cost(side)), "usd_per_million": rates.in_usd}
        detail.setdefault("side_passes", []).append(noted)
    uses = dict(usage.tool_uses)
    for tool in bounds.provider_tools:
        if not is_metered:
            uses[tool] = max(uses.get(tool, 0), call.model.config.max_tool_uses)
        elif tool not in call.request.format.counted_tools:
            uses.setdefault(tool, 1)
    for tool, number in uses.items():
        each = call.model.tool_price(tool) or 0
        cost += each * number
        detail.setdefault("provider_tools", {})[tool] = {"uses": number, "usd_each": to_usd(each)}
    return cost


def _estimate(call: HeldCall, exchange: Exchange, reply: Json, reported: Usage | None) -> Usage:
    usage = reported or Usage(input=call.likely_input_tokens)
    choices = call.request.bounds.choices
    # A provider stops when its stream is closed, but finishes and bills a plain call that nobody waits for.
    hidden = int((time.monotonic() - exchange.sent_at) * HIDDEN_TOKENS_PER_S)
    seen = len(encode(reply)) + hidden if exchange.assembler or exchange.complete else max(hidden, USUAL_CAP * choices)
    return replace(usage, output=max(usage.output, min(seen, call.cap * choices)))


def _printable(value: object) -> str:
    return value if isinstance(value, str) and value.isprintable() else ""

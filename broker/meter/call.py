"""One model call: its worst case beforehand, and its ledger row and events afterwards."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace

from broker.errors import BrokerError
from broker.executor import Json
from broker.journal import events, tasks
from broker.journal.conversation import Encoded
from broker.journal.events import EventType, NewEvent
from broker.ledger import audit, holds, stored_ids
from broker.ledger.holds import Hold
from broker.ledger.queue import HOLD_TIMEOUT_S
from broker.ledger.rows import LedgerRow
from broker.meter.authorize import CallAuthorization
from broker.meter.send import MALFORMED, Exchange
from broker.providers.formats.base import Format, RequestBounds
from broker.providers.models import ADDED_INPUT_TOKENS, LEAST_USEFUL_CAP, Model
from broker.providers.prices import Usage
from broker.scope import CallScope
from broker.store import Db
from broker.util.ids import new_id
from broker.util.jsontext import dumps, encode
from broker.util.money import to_usd

EXPIRY_MARGIN_S = 60
HIDDEN_TOKENS_PER_S = 300
"""Reasoning is billed but not streamed, so an estimate goes by how long the model had."""
LONG_CACHE_MARKS = (b'"ttl"', b'"prompt_cache_retention"')


@dataclass(slots=True)
class Settlement:
    row: LedgerRow
    reply: Json
    stored_ids: list[str]


class Call:
    def __init__(
        self,
        scope: CallScope,
        wire: Format,
        model: Model,
        request: Json,
        bounds: RequestBounds,
        authorization: CallAuthorization,
        purpose: str,
        trace_id: str,
    ) -> None:
        self.id = new_id("call")
        self.scope, self.wire, self.model, self.bounds, self.purpose = scope, wire, model, bounds, purpose
        self._request, self._authorization = request, authorization
        self.encoded = Encoded.of(self.id, request, wire.turns_key) if scope.task else None
        self._delta = self.encoded and scope.conversations.delta(self.encoded)
        data = encode(request)
        self._writes_long = any(mark in data for mark in LONG_CACHE_MARKS)
        self._writes = bounds.caches_unasked or b'"cache_control"' in data
        images = bounds.images * (model.config.max_image_tokens or wire.image_tokens)
        size = len(data) - bounds.image_bytes + images + authorization.stored_tokens + ADDED_INPUT_TOKENS
        context = model.info.context_tokens
        self._input_bound = context if bounds.has_unseen_input or bounds.provider_tools else min(size, context)
        self.hold = self._worst_case(trace_id)

    def _dearest(self, model: Model) -> tuple[int, int]:
        """The cost of the whole input, and the rate of output, at the worst that this request can bring about."""
        input_rate = output_rate = 0
        # A provider may serve a cheaper tier's request at its standard rate.
        for tier in ({}, self.bounds.tier) if self.bounds.tier else ({},):
            rates = model.price.rates(self._input_bound, tier)
            writes = rates.cache_write * self._writes, rates.cache_write_1h * self._writes_long
            audio = rates.input_audio * (self.bounds.has_unseen_input or bool(self.bounds.stored_ids))
            input_rate = max(input_rate, rates.input, rates.cache_read, *writes, audio)
            output_rate = max(output_rate, rates.output, rates.output_audio, rates.output_image)
        return -(-self._input_bound * input_rate // holds.MILLION), output_rate

    def _worst_case(self, trace_id: str) -> Hold:
        model, bounds = self.model, self.bounds
        input_cost, output_rate = self._dearest(model)
        fixed = input_cost * bounds.passes
        fixed += sum(model.tool_price(tool) or 0 for tool in bounds.provider_tools) * model.tool_uses
        for helper in self._authorization.helpers.values():
            its_input, its_rate = self._dearest(helper)
            fixed += its_input - (-its_rate * helper.info.max_output_tokens * model.tool_uses // holds.MILLION)
        cap = min(bounds.cap or model.info.max_output_tokens, model.info.max_output_tokens)
        row = self.scope.row(
            "model", "estimated", model=model.info.name, provider=model.provider_name, trace_id=trace_id
        )
        return Hold(
            self.id,
            self.scope.accounts(row.at_ms),
            fallback=row,
            expires_ms=row.at_ms + int((model.provider.timeout_s + HOLD_TIMEOUT_S + EXPIRY_MARGIN_S) * 1000),
            fixed=fixed,
            output_rate=output_rate * bounds.choices * bounds.passes,
            cap=cap,
            least_cap=min(cap, bounds.thinking_budget + LEAST_USEFUL_CAP),
        )

    def record_intent(self, db: Db, cap: int) -> None:
        audit.record_decisions(db, self.scope.task_id, *self._authorization.decisions)
        if task := self.scope.task:
            allowed = self._authorization.decisions[0]
            requested = {
                "call_id": self.id,
                "effect": allowed.effect,
                "rule": str(allowed.rule),
                "model": self.model.info.name,
                "api": self.wire.api,
                "purpose": self.purpose,
                "output_cap": cap,
                "held_usd": to_usd(self.hold.amount(cap)),
                "request": self._delta,
            }
            tasks.record(db, task, events.new(EventType.MODEL_REQUESTED, requested), is_intent=True)

    def price(self, exchange: Exchange, cap: int) -> Settlement:
        """From the provider's own count if it arrived whole. Otherwise an estimate that errs high."""
        try:
            reply = exchange.reply()
            reported, kept = self.wire.usage(reply), self.wire.stored_ids(self._request, reply)
        except MALFORMED:
            # Nothing of it can be trusted, so it is charged like a reply that was lost.
            exchange, reply, reported, kept = Exchange(None), {}, None, []
        is_metered = reported is not None and exchange.complete and not reply.get("error")
        usage = reported if reported and is_metered else self._estimate(exchange, reply, reported, cap)
        tier = self.wire.tier(reply) or self.bounds.tier
        # A request can name other models for the provider to fall back on.
        served = self._authorization.helpers.get(_printable(reply.get("model")), self.model)
        rates = served.price.rates(usage.all_input, tier)
        detail: Json = {"call_id": self.id, "purpose": self.purpose, "usd_per_million": rates.in_usd, **tier}
        cost = rates.cost(usage) + self._side_costs(usage, is_metered, detail)
        passes = [usage, *(side for _, side in usage.side_passes)]
        row = self.hold.fallback._replace(
            basis="metered" if is_metered else "estimated",
            model=served.info.name,
            cost=cost,
            input_tokens=sum(p.all_input for p in passes),
            cache_read_tokens=sum(p.cache_read for p in passes),
            cache_write_tokens=sum(p.cache_write + p.cache_write_1h for p in passes),
            output_tokens=sum(p.all_output for p in passes),
            reasoning_tokens=sum(p.reasoning for p in passes),
            request_id=_printable(exchange.request_id or reply.get("id") or reply.get("responseId"))[:200],
            detail=dumps(detail),
        )
        return Settlement(row, reply, kept)

    def _side_costs(self, usage: Usage, is_metered: bool, detail: Json) -> int:
        """Of the provider's own tools and further passes, each of which is noted in `detail`."""
        cost = 0
        for name, side in usage.side_passes:
            model = self._authorization.helpers.get(name, self.model)
            rates = model.price.rates(side.all_input, {} if name else self.bounds.tier)
            cost += rates.cost(side)
            noted = {"model": model.info.name, "cost_usd": to_usd(rates.cost(side)), "usd_per_million": rates.in_usd}
            detail.setdefault("side_passes", []).append(noted)
        uses = dict(usage.tool_uses)
        for tool in self.bounds.provider_tools:
            if not is_metered:
                uses[tool] = max(uses.get(tool, 0), self.model.tool_uses)
            elif tool not in self.wire.counted_tools:
                uses.setdefault(tool, 1)
        for tool, number in uses.items():
            price = self.model.tool_price(tool) or 0
            cost += price * number
            detail.setdefault("provider_tools", {})[tool] = {"uses": number, "usd_each": to_usd(price)}
        return cost

    def _estimate(self, exchange: Exchange, reply: Json, reported: Usage | None, cap: int) -> Usage:
        usage = reported or Usage(input=self._input_bound)
        most = cap * self.bounds.choices
        # A provider stops when its stream is closed, but finishes and bills a plain call that nobody waits for.
        hidden = int((time.monotonic() - exchange.sent_at) * HIDDEN_TOKENS_PER_S)
        seen = len(encode(reply)) + hidden if exchange.assembler or exchange.complete else most
        return replace(usage, output=max(usage.output, min(seen, most)))

    def outcome_event(self, settlement: Settlement | None, error: str | None) -> NewEvent:
        data: Json = {"call_id": self.id, "cost_usd": to_usd(settlement.row.cost if settlement else 0)}
        if settlement:
            row = settlement.row
            data.update(basis=row.basis, input_tokens=row.input_tokens, output_tokens=row.output_tokens)
            data.update(reply=settlement.reply)
        if error:
            return events.new(EventType.MODEL_FAILED, data | {"error": error})
        return events.new(EventType.MODEL_REPLIED, data)

    def settle(self, db: Db, settlement: Settlement | None, error: str | None) -> None:
        holds.settle(db, self.id, settlement.row if settlement else None)
        if settlement and (kept := settlement.stored_ids):
            row = settlement.row
            stored_ids.record(db, row.provider, row.principal, kept, row.input_tokens + row.output_tokens)
        if self.scope.task:
            # The money stands even if the journal cannot take the event.
            with suppress(BrokerError):
                tasks.record(db, self.scope.task, self.outcome_event(settlement, error))


def _printable(value: object) -> str:
    return value if isinstance(value, str) and value.isprintable() else ""

"""One model call: its worst case beforehand, and its ledger row and events afterwards."""

from contextlib import suppress
from dataclasses import dataclass, replace

from broker.errors import BrokerError
from broker.executor import Json
from broker.ids import new_id
from broker.journal import events, tasks
from broker.journal.conversation import Encoded
from broker.journal.events import EventType, NewEvent
from broker.jsontext import dumps, encode
from broker.ledger import audit, holds
from broker.ledger.holds import Hold
from broker.ledger.queue import PATIENCE_S
from broker.ledger.rows import LedgerRow
from broker.meter.models import ADDED_INPUT_TOKENS, LEAST_USEFUL_CAP, Model
from broker.meter.prices import Usage
from broker.meter.upstream import Exchange
from broker.meter.wire import Demand, Wire
from broker.money import to_usd
from broker.policy import Decision
from broker.scope import Scope
from broker.store import Db

EXPIRY_MARGIN_S = 60


@dataclass(slots=True)
class Settlement:
    row: LedgerRow
    reply: Json


class Call:
    def __init__(
        self, scope: Scope, wire: Wire, model: Model, request: Json, demand: Demand, purpose: str, trace_id: str
    ) -> None:
        self.id = new_id("call")
        self.scope, self.wire, self.model, self.demand, self.purpose = scope, wire, model, demand, purpose
        self.encoded = Encoded.of(self.id, request, wire.turns_key) if scope.task else None
        self._delta = self.encoded and scope.conversations.delta(self.encoded)
        context = model.info.context_tokens
        size = context if demand.has_unseen_input else len(encode(request)) + ADDED_INPUT_TOKENS
        self._input_bound = min(size, context)
        self.hold = self._worst_case(trace_id)

    def _worst_case(self, trace_id: str) -> Hold:
        model, demand = self.model, self.demand
        # A provider may serve a cheaper tier's request at its standard rate.
        possible = [model.price.rates(self._input_bound, tier) for tier in ({}, demand.tier)]
        dearest_input = max(max(r.input, r.cache_read, r.cache_write, r.cache_write_1h) for r in possible)
        cap = min(demand.cap or model.info.max_output_tokens, model.info.max_output_tokens)
        row = self.scope.row(
            "model", "estimated", model=model.info.name, provider=model.provider_name, trace_id=trace_id
        )
        return Hold(
            self.id,
            self.scope.accounts(row.at_ms),
            fallback=row,
            expires_ms=row.at_ms + int((model.provider.timeout_s + PATIENCE_S + EXPIRY_MARGIN_S) * 1000),
            fixed=-(-self._input_bound * dearest_input // holds.MILLION),
            output_rate=max(rates.output for rates in possible) * demand.choices,
            cap=cap,
            least_cap=min(cap, demand.thinking_budget + LEAST_USEFUL_CAP),
        )

    def record_intent(self, db: Db, cap: int, decision: Decision) -> None:
        audit.record_decisions(db, self.scope.task_id, decision)
        if task := self.scope.task:
            requested = {
                "call_id": self.id,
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
        reply = exchange.reply()
        reported = self.wire.usage(reply)
        is_metered = reported is not None and exchange.complete and not reply.get("error")
        usage = reported if reported and is_metered else self._estimate(exchange, reply, reported, cap)
        rates = self.model.price.rates(usage.all_input, self.wire.tier(reply) or self.demand.tier)
        row = self.hold.fallback._replace(
            basis="metered" if is_metered else "estimated",
            cost=rates.cost(usage),
            input_tokens=usage.all_input,
            cache_read_tokens=usage.cache_read,
            cache_write_tokens=usage.cache_write + usage.cache_write_1h,
            output_tokens=usage.output,
            reasoning_tokens=usage.reasoning,
            request_id=exchange.request_id or str(reply.get("id", ""))[:200],
            detail=dumps({"call_id": self.id, "purpose": self.purpose, "usd_per_million": rates.in_usd}),
        )
        return Settlement(row, reply)

    def _estimate(self, exchange: Exchange, reply: Json, reported: Usage | None, cap: int) -> Usage:
        usage = reported or Usage(input=self._input_bound)
        most = cap * self.demand.choices
        # A provider stops when its stream is closed, but finishes and bills a plain call that nobody waits for.
        seen = len(encode(reply)) if exchange.assembler or exchange.complete else most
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
        if self.scope.task:
            # The money stands even if the journal cannot take the event.
            with suppress(BrokerError):
                tasks.record(db, self.scope.task, self.outcome_event(settlement, error))

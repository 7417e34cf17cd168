"""The one way to a model: policy, hold, call, settle."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from opentelemetry.trace import Span

from broker.errors import BrokerError, suggest
from broker.executor import Api, Json
from broker.ledger import audit
from broker.ledger.queue import HoldQueue
from broker.meter.anthropic import Anthropic
from broker.meter.call import Call, Settlement
from broker.meter.models import Model
from broker.meter.openai_chat import OpenAiChat
from broker.meter.upstream import Exchange, Sink, Upstream
from broker.meter.wire import Demand, Wire
from broker.money import to_usd
from broker.policy import Decision
from broker.scope import Scope
from broker.store import Store
from broker.telemetry import metrics, traces

WIRES: dict[Api, Wire] = {wire.api: wire for wire in (OpenAiChat(), Anthropic())}


@dataclass(slots=True)
class Answer:
    call_id: str
    body: Json
    unsent: bytes
    """What a sink has not been given: the whole of a plain reply, or the end of a stream."""


class Meter:
    def __init__(self, store: Store, queue: HoldQueue, models: Mapping[str, Model]) -> None:
        self.models = models
        self._store = store
        self._queue = queue
        self._upstream = Upstream()

    async def close(self) -> None:
        await self._upstream.close()

    def find(self, name: object, default: str | None = None) -> Model:
        """By its name here, or else by the provider's name for it."""
        if isinstance(name, str) and name in self.models:
            return self.models[name]
        usual = self.models.get(default or "")
        candidates = [usual, *self.models.values()] if usual else self.models.values()
        if model := next((model for model in candidates if model.info.provider_name == name), usual):
            return model
        raise BrokerError(404, "model_not_found", f"There is no model {name!r}. {suggest(str(name), self.models)}")

    async def call(
        self,
        scope: Scope,
        model: Model,
        api: Api,
        request: Json,
        *,
        purpose: str = "main",
        headers: Mapping[str, str] | None = None,
        sink: Sink | None = None,
    ) -> Answer:
        """Raises `BrokerError`. However it ends, cancelling included, the hold is settled or released."""
        if api not in model.info.apis:
            detail = f"Model {model.info.name!r} speaks {' and '.join(model.info.apis)}, not {api}."
            raise BrokerError(400, "wrong_format", detail)
        wire = WIRES[api]
        with traces.model_span(model.info.provider_name, wire.vendor, scope.trace) as span:
            demand = wire.demand(request)
            decision = await self._authorize(scope, model, demand)
            call = Call(scope, wire, model, request, demand, purpose, traces.trace_id(span))
            cap = await self._hold(call, decision)
            exchange = Exchange(wire.assembler(request) if request.get("stream") else None)
            started, failure = time.monotonic(), None
            try:
                outgoing = wire.outgoing(request, model, cap, headers or {})
                await self._upstream.send(model.provider_name, model.provider.timeout_s, outgoing, exchange, sink)
            except BaseException as error:
                failure = error.detail if isinstance(error, BrokerError) else "The call was broken off."
                raise
            finally:
                settlement = call.price(exchange, cap) if exchange.may_be_billed else None
                await self._store.write(call.settle, settlement, failure)
                _observe(span, model, settlement, time.monotonic() - started)
            assert settlement
            traces.capture(span, "gen_ai.input.messages", request.get(wire.turns_key))
            traces.capture(span, "gen_ai.output.messages", settlement.reply)
            return Answer(call.id, settlement.reply, exchange.unsent)

    async def _authorize(self, scope: Scope, model: Model, demand: Demand) -> Decision:
        decision = scope.decide("call", f"model/{model.info.name}", model=model.facts)
        if not decision.allowed:
            await self._store.write(audit.record_decisions, scope.task_id, decision)
            raise decision.refusal()
        if demand.provider_tools:
            detail = f"The provider would run {demand.provider_tools[0]!r} itself, past the gate. Remove that tool."
            raise BrokerError(403, "provider_tool_refused", detail)
        if demand.stored_ids:
            detail = f"{demand.stored_ids[0]!r} is stored at the provider and is not yours. Send the content itself."
            raise BrokerError(403, "stored_id_refused", detail)
        return decision

    async def _hold(self, call: Call, decision: Decision) -> int:
        task = call.scope.task
        if task:
            if task.progress.steps >= task.terms.max_steps:
                detail = f"The task has made its {task.terms.max_steps} model calls. Raise limits.max_steps."
                raise BrokerError(402, "max_steps", detail)
            task.progress.steps += 1
        try:
            cap = await self._queue.place(call.hold, lambda db, cap: call.record_intent(db, cap, decision))
        except BrokerError:
            if task:
                task.progress.steps -= 1
            raise
        if call.encoded:
            call.scope.conversations.remember(call.encoded)
        return cap


def _observe(span: Span, model: Model, settlement: Settlement | None, seconds: float) -> None:
    name = model.info.name
    metrics.model_calls.labels(name, settlement.row.basis if settlement else "released").inc()
    metrics.model_seconds.labels(name).observe(seconds)
    if settlement is None:
        return
    row = settlement.row
    metrics.tokens.labels(name, "input").inc(row.input_tokens)
    metrics.tokens.labels(name, "output").inc(row.output_tokens)
    if span.is_recording():
        span.set_attributes(
            {
                "gen_ai.response.model": str(settlement.reply.get("model", "")),
                "gen_ai.response.id": row.request_id,
                "gen_ai.usage.input_tokens": row.input_tokens,
                "gen_ai.usage.output_tokens": row.output_tokens,
                "gen_ai.usage.cache_read.input_tokens": row.cache_read_tokens,
                "gen_ai.usage.cache_write.input_tokens": row.cache_write_tokens,
                "gen_ai.usage.reasoning.output_tokens": row.reasoning_tokens,
                "broker.cost_usd": to_usd(row.cost),
                "broker.basis": row.basis,
            }
        )

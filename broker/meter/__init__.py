"""The one way to a model: policy, hold, call, settle."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from opentelemetry.trace import Span

from broker.errors import BrokerError, suggest
from broker.executor import Api, Json
from broker.ledger import audit
from broker.ledger.queue import HoldQueue
from broker.meter import retries
from broker.meter.authorize import clear
from broker.meter.call import Call, Settlement
from broker.meter.send import Exchange, Sink, Upstream
from broker.providers.formats.anthropic import Anthropic
from broker.providers.formats.base import Format, OnText
from broker.providers.formats.gemini import Gemini
from broker.providers.formats.openai_chat import OpenAiChat
from broker.providers.formats.openai_responses import OpenAiResponses
from broker.providers.models import Model
from broker.scope import CallScope
from broker.store import Store
from broker.telemetry import metrics, traces
from broker.util.money import to_usd

FORMATS: dict[Api, Format] = {wire.api: wire for wire in (OpenAiChat(), OpenAiResponses(), Anthropic(), Gemini())}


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
        scope: CallScope,
        model: Model,
        api: Api,
        request: Json,
        *,
        purpose: str = "main",
        headers: Mapping[str, str] | None = None,
        sink: Sink | None = None,
        on_text: OnText | None = None,
        settles_behind: bool = False,
        is_step: bool = True,
    ) -> Answer:
        """Raises `BrokerError`. However it ends, cancelling included, the hold is settled or released.

        A streamed call gives `sink` the provider's events, and `on_text` each piece of the assistant's text.
        `settles_behind` is for a task that can act on the reply only after a later write, which shares its commit.
        A call that the broker makes for itself is no step of the task.
        """
        wire = _wire(model, api)
        ask = partial(self._call, scope, wire, request, purpose, headers or {}, sink, on_text, settles_behind)
        try:
            return await ask(model, is_step=is_step)
        except BrokerError as first:
            if not retries.may_pass(first):
                raise
            for name in model.config.fallbacks:
                if api not in (fallback := self.models[name]).info.apis:
                    continue
                try:
                    # The call that it stands in for has used the step.
                    return await ask(fallback, is_step=False)
                except BrokerError as error:
                    if not retries.may_pass(error) and error.status not in (402, 403):
                        raise
            raise

    async def count_tokens(
        self, scope: CallScope, model: Model, api: Api, request: Json, headers: Mapping[str, str]
    ) -> bytes:
        """Providers do this for nothing, but the text still leaves, so policy judges it like a call."""
        wire, exchange = _wire(model, api), Exchange(None)
        authorization = await clear(self._store, scope, model, wire.bounds(request), self.models)
        await self._store.write(audit.record_decisions, scope.task_id, *authorization.decisions)
        outgoing = wire.counting(request, model, headers)
        await retries.send(self._upstream, model.provider_name, model.provider, outgoing, exchange, None)
        return exchange.unsent

    def offered(self, scope: CallScope) -> list[Model]:
        models = self.models.values()
        return [m for m in models if scope.decide("call", f"model/{m.info.name}", model=m.facts).allowed]

    async def _call(
        self,
        scope: CallScope,
        wire: Format,
        request: Json,
        purpose: str,
        headers: Mapping[str, str],
        sink: Sink | None,
        on_text: OnText | None,
        settles_behind: bool,
        model: Model,
        *,
        is_step: bool,
    ) -> Answer:
        with traces.model_span(model.info.provider_name, wire.vendor, scope.trace) as span:
            bounds = wire.bounds(request)
            authorization = await clear(self._store, scope, model, bounds, self.models)
            call = Call(scope, wire, model, request, bounds, authorization, purpose, traces.trace_id(span))
            cap = await self._hold(call, is_step=is_step)
            exchange = Exchange(wire.assembler(request, on_text) if request.get("stream") else None)
            started, failure = time.monotonic(), None
            try:
                outgoing = wire.outgoing(request, model, cap, headers)
                await retries.send(self._upstream, model.provider_name, model.provider, outgoing, exchange, sink)
            except BaseException as error:
                failure = error.detail if isinstance(error, BrokerError) else "The call was broken off."
                raise
            finally:
                settlement = call.price(exchange, cap) if exchange.may_be_billed else None
                if settles_behind and scope.task and not failure:
                    scope.task.rest_on(self._store.write_behind(call.settle, settlement, None))
                else:
                    await self._store.write(call.settle, settlement, failure)
                _observe(span, model, settlement, time.monotonic() - started)
            assert settlement
            traces.capture(span, "gen_ai.input.messages", request.get(wire.turns_key))
            traces.capture(span, "gen_ai.output.messages", settlement.reply)
            return Answer(call.id, settlement.reply, exchange.unsent)

    async def _hold(self, call: Call, *, is_step: bool) -> int:
        task = call.scope.task if is_step else None
        if task:
            if task.state.steps >= task.spec.max_steps:
                detail = f"The task has made its {task.spec.max_steps} model calls. Raise limits.max_steps."
                raise BrokerError(402, "max_steps", detail)
            task.state.steps += 1
        try:
            cap = await self._queue.place(call.hold, call.record_intent)
        except BrokerError:
            if task:
                task.state.steps -= 1
            raise
        if call.encoded:
            call.scope.conversations.remember(call.encoded)
        return cap


def _wire(model: Model, api: Api) -> Format:
    if api not in model.info.apis:
        detail = f"Model {model.info.name!r} speaks {' and '.join(model.info.apis)}, not {api}."
        raise BrokerError(400, "wrong_format", detail)
    return FORMATS[api]


def _observe(span: Span, model: Model, settlement: Settlement | None, seconds: float) -> None:
    name = model.info.name
    metrics.model_calls(name, settlement.row.basis if settlement else "released").inc()
    metrics.model_seconds(name).observe(seconds)
    if settlement is None:
        return
    row = settlement.row
    metrics.tokens(name, "input").inc(row.input_tokens)
    metrics.tokens(name, "output").inc(row.output_tokens)
    if span.is_recording():
        span.set_attributes(
            {
                "gen_ai.response.model": str(settlement.reply.get("model") or settlement.reply.get("modelVersion", "")),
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

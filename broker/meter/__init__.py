"""The one way to a model: authorize, hold, send, settle."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from msgspec import Struct
from opentelemetry.trace import Span

from broker.errors import BrokerError
from broker.executor import Json
from broker.ledger import audit
from broker.ledger.queue import HoldQueue
from broker.meter.authorize import authorize
from broker.meter.detection import classify
from broker.meter.errors import ProviderError, ProviderRefusal
from broker.meter.failover import Failover, conversation_key
from broker.meter.hold import HeldCall
from broker.meter.send import Exchange, Retries, Sink, Upstream
from broker.meter.settle import Settlement, price, record_settlement
from broker.meter.sizing import Evidence
from broker.providers.deployments import Deployment
from broker.providers.failures import cap_that_fits
from broker.providers.formats.base import OnText
from broker.providers.formats.embeddings import EMBEDDINGS
from broker.providers.request import ModelRequest
from broker.providers.translation import UNTRANSLATABLE, for_deployment
from broker.scope import CallScope
from broker.store import Store
from broker.telemetry import metrics, traces
from broker.util.money import to_usd

# One for the model's limit on output, and one for its context.
MAX_REFITS = 2

T = TypeVar("T")


class Answer(Struct):
    """A call that has been answered and settled."""

    call_id: str
    body: Json
    unsent: bytes
    """What a sink has not been given: the whole of a plain reply, or the end of a stream."""
    output_cap: int


class Meter:
    """Makes model calls, each within the policy and the budgets of whoever it is for."""

    def __init__(self, store: Store, holds: HoldQueue) -> None:
        self.store, self._holds, self._upstream = store, holds, Upstream()
        self._evidence = Evidence(self._upstream)
        self._failover = Failover()

    async def close(self) -> None:
        await self._upstream.close()

    async def call(
        self, scope: CallScope, request: ModelRequest, sink: Sink | None = None, on_text: OnText | None = None
    ) -> Answer:
        """Raises `BrokerError`. However it ends, cancelling included, the hold is settled or released.

        A streamed call gives `sink` the provider's events, and `on_text` each piece of the assistant's text.
        """
        if scope.runtime.config.data_classes:
            await classify(scope, request)
        scope = scope.pinned()
        model, attempt = _model_for(scope, request), partial(self._call, scope, request, sink, on_text)
        try:
            return await self._on_a_deployment(scope, model.info.name, request, attempt)
        except ProviderError as first:
            # Two models' vectors cannot be compared.
            for name in model.config.fallbacks if first.can_fall_back and request.format is not EMBEDDINGS else ():
                try:
                    return await self._on_a_deployment(scope, name, request, attempt)
                except ProviderError as error:
                    if not error.can_fall_back:
                        raise
                except BrokerError as error:
                    # A fallback that policy, money or its format rules out is passed over like one that is down.
                    if error.status not in (402, 403, 429) and error.code != UNTRANSLATABLE:
                        raise
            raise

    async def count_tokens(self, scope: CallScope, request: ModelRequest) -> bytes:
        """Providers do this for nothing, but the text still leaves, so policy judges it like a call."""
        await classify(scope, request)
        scope = scope.pinned()
        name = _model_for(scope, request).info.name
        return await self._on_a_deployment(scope, name, request, partial(self._count, scope, request))

    async def _count(self, scope: CallScope, request: ModelRequest, model: Deployment, retries: Retries) -> bytes:
        request, exchange = for_deployment(request, model), Exchange()
        authorization = await authorize(self.store, scope, model, request.bounds)
        await self.store.write(audit.record_decisions, scope.task_id, *authorization.decisions)
        format, translation = request.format, request.translation
        if outgoing := format.counting_of_call(request, model) if translation else format.counting(request, model):
            try:
                await self._upstream.send(model, request, outgoing, exchange, retries)
            except ProviderError as error:
                _put_in_callers_format(error, request)
                raise
        return translation.count(exchange.body) if translation else exchange.unsent

    async def offered(self, scope: CallScope) -> list[Deployment]:
        """The models that policy lets this caller use now."""
        await scope.read_budget(self.store)
        judged = ((model, *scope.decide_model(name)) for name, model in scope.runtime.models.items())
        return [replace(serving, info=model.info) for model, serving, decision in judged if decision.allowed]

    def _on_a_deployment(
        self, scope: CallScope, name: str, request: ModelRequest, attempt: Callable[[Deployment, Retries], Awaitable[T]]
    ) -> Awaitable[T]:
        deployments = scope.runtime.models.deployments[name]
        if len(deployments) == 1:
            return attempt(deployments[0], Retries(deployments[0].provider))
        return self._on_one_of(scope, deployments, request, attempt)

    async def _on_one_of(
        self,
        scope: CallScope,
        deployments: Sequence[Deployment],
        request: ModelRequest,
        attempt: Callable[[Deployment, Retries], Awaitable[T]],
    ) -> T:
        """Policy takes deployments out. If it leaves none, the first is tried, so that its denial is on record."""
        await scope.read_budget(self.store)
        allowed = [d for d in deployments if scope.decide("call", f"model/{d.info.name}", model=d.facts).allowed]
        conversation = conversation_key(scope.actor.principal, request)
        return await self._failover.call(allowed or deployments[:1], conversation, attempt)

    async def _call(
        self,
        scope: CallScope,
        request: ModelRequest,
        sink: Sink | None,
        on_text: OnText | None,
        model: Deployment,
        retries: Retries,
    ) -> Answer:
        """A failure that may be billed is settled before the next try, which has a hold of its own."""
        if request.format is not EMBEDDINGS:
            request = for_deployment(request, model)
        elif not any(api.startswith("openai") for api in model.info.apis):
            detail = f"Embeddings need a provider with one of OpenAI's formats, and {model.provider_name!r} has none."
            raise BrokerError(400, UNTRANSLATABLE, detail)
        if request.translation and sink:
            sink = request.translation.relaying(sink)
        while True:
            exchange = Exchange(request.is_streamed, sink, on_text)
            try:
                return await self._held_call(scope, model, request, exchange, retries)
            except ProviderError as error:
                if not (exchange.may_be_billed and await retries.wait_after(error)):
                    _put_in_callers_format(error, request)
                    raise

    async def _held_call(
        self, scope: CallScope, model: Deployment, request: ModelRequest, exchange: Exchange, retries: Retries
    ) -> Answer:
        with traces.model_span(
            model.info.provider_name, model.provider_name, model.endpoint.base_url, scope.trace
        ) as span:
            authorization = await authorize(self.store, scope, model, request.bounds)
            call = HeldCall(scope, model, request, authorization, self._evidence, traces.trace_id(span))
            await call.place(self.store, self._holds)
            started, failure = time.monotonic(), None
            try:
                await self._send(call, exchange, retries)
                if request.translation:
                    exchange.unsent = request.translation.finish(exchange.reply, exchange.unsent)
            except BaseException as error:
                failure = error.detail if isinstance(error, BrokerError) else "The call was broken off."
                raise
            finally:
                settlement = price(call, exchange) if exchange.may_be_billed else None
                if scope.on_reply and settlement and not failure:
                    scope.on_reply(scope, request.translation.reply if request.translation else settlement.reply)
                await scope.record_result(self.store, lambda db: record_settlement(db, call, settlement, failure))
                _observe(span, model, settlement, time.monotonic() - started)
            assert settlement
            request.original.cost = settlement.row.cost
            if settlement.row.basis == "metered":
                call.remember_count(settlement.row.input_tokens)
            reply = request.translation.reply if request.translation else settlement.reply
            traces.capture_messages(span, lambda: request.original.body, reply)
            return Answer(call.id, reply, exchange.unsent, call.cap)

    async def _send(self, call: HeldCall, exchange: Exchange, retries: Retries) -> None:
        """A provider that refuses the output cap, and says which it would take, gets that one."""
        model, request = call.model, call.request
        for refits_left in range(MAX_REFITS, -1, -1):
            try:
                outgoing = request.format.outgoing(request, model, call.cap)
                await self._upstream.send(model, request, outgoing, exchange, retries)
                return
            except ProviderRefusal as refusal:
                cap = cap_that_fits(refusal.detail, call.cap)
                if not (refits_left and cap and cap < call.cap) or exchange.may_be_billed or exchange.has_relayed:
                    raise
                call.set_cap(cap)


def _model_for(scope: CallScope, request: ModelRequest) -> Deployment:
    """An agent asks for its vendor's models by habit, so in a task a name that is not ours means the task's model."""
    default = scope.task.state.model if scope.task and request.format is not EMBEDDINGS else None
    return scope.runtime.models.find(request.outline.get("model"), default)


def _put_in_callers_format(error: ProviderError, request: ModelRequest) -> None:
    if request.translation and isinstance(error, ProviderRefusal):
        error.body, error.events = request.translation.refusal(error)


def _observe(span: Span, model: Deployment, settlement: Settlement | None, seconds: float) -> None:
    name = model.info.name
    metrics.model_calls.add(1, name, settlement.row.basis if settlement else "released")
    metrics.model_seconds(name).observe(seconds)
    if settlement is None:
        return
    row = settlement.row
    metrics.tokens.add(row.input_tokens, name, "input")
    metrics.tokens.add(row.output_tokens, name, "output")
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

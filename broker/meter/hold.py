"""Before a call: the most that it could cost, held in every account that pays for it."""

from broker.events import ModelRequested
from broker.journal.conversation import Encoded
from broker.ledger import audit
from broker.ledger.holds import Hold
from broker.ledger.queue import HOLD_TIMEOUT_S, HoldQueue
from broker.meter.authorize import CallAuthorization
from broker.providers.deployments import ADDED_INPUT_TOKENS, MIN_USEFUL_CAP, Deployment
from broker.providers.request import ModelRequest
from broker.scope import CallScope
from broker.store import Db
from broker.util.ids import new_id
from broker.util.money import cost_of_tokens, to_usd

EXPIRY_MARGIN_S = 60
LONG_CACHE_MARKS = (b'"ttl"', b'"prompt_cache_retention"')


class HeldCall:
    """One request to one deployment, with the hold that covers its worst case."""

    def __init__(
        self,
        scope: CallScope,
        model: Deployment,
        request: ModelRequest,
        authorization: CallAuthorization,
        trace_id: str,
    ) -> None:
        self.id = new_id("call")
        self.scope, self.model, self.request, self.authorization = scope, model, request, authorization
        self.cap = 0
        """The most output tokens that the placed hold covers."""
        bounds, data = request.bounds, request.encode(request.body)
        self._writes_long = any(mark in data for mark in LONG_CACHE_MARKS)
        self._writes = bounds.caches_unasked or b'"cache_control"' in data
        images = bounds.images * (model.config.max_image_tokens or request.format.image_tokens)
        size = len(data) - bounds.image_bytes + images + authorization.stored_tokens + ADDED_INPUT_TOKENS
        context = model.info.context_tokens
        self.max_input_tokens = context if bounds.has_unseen_input or bounds.provider_tools else min(size, context)
        self.hold = self._worst_case(trace_id)

    async def place(self, queue: HoldQueue) -> None:
        """Makes the hold durable, with the decisions and the task's intent. Raises `BrokerError`."""
        scope, request, allowed = self.scope, self.request, self.authorization.decisions[0]
        encoded = Encoded.of(self.id, request.body, request.format.turns_key) if scope.writer else None
        delta = scope.conversations.delta(encoded) if encoded else {}

        def record_intent(db: Db, cap: int) -> None:
            audit.record_decisions(db, scope.task_id, *self.authorization.decisions)
            if scope.writer:
                requested = ModelRequested(
                    call_id=self.id,
                    effect=allowed.effect,
                    rule=str(allowed.rule),
                    model=self.model.info.name,
                    api=request.format.api,
                    purpose=request.purpose,
                    output_cap=cap,
                    held_usd=to_usd(self.hold.amount(cap)),
                    request=delta,
                )
                scope.writer.record(db, requested, is_intent=True)

        self.cap = await queue.place(self.hold, record_intent)
        if encoded:
            scope.conversations.remember(encoded)

    def _worst_case(self, trace_id: str) -> Hold:
        model, bounds, tool_uses = self.model, self.request.bounds, self.model.config.max_tool_uses
        input_cost, output_rate = self._dearest(model)
        fixed = input_cost * bounds.passes
        fixed += sum(model.tool_price(tool) or 0 for tool in bounds.provider_tools) * tool_uses
        for helper in self.authorization.helpers.values():
            its_input, its_rate = self._dearest(helper)
            fixed += its_input + cost_of_tokens(helper.info.max_output_tokens * tool_uses, its_rate)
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
            least_cap=min(cap, bounds.thinking_budget + MIN_USEFUL_CAP),
        )

    def _dearest(self, model: Deployment) -> tuple[int, int]:
        """The cost of the whole input, and the rate of output, at the worst that this request can bring about."""
        bounds, input_rate, output_rate = self.request.bounds, 0, 0
        # A provider may serve a cheaper tier's request at its standard rate.
        for tier in ({}, bounds.tier) if bounds.tier else ({},):
            rates = model.price.rates(self.max_input_tokens, tier)
            writes = rates.cache_write * self._writes, rates.cache_write_1h * self._writes_long
            audio = rates.input_audio * (bounds.has_unseen_input or bool(bounds.stored_ids))
            input_rate = max(input_rate, rates.input, rates.cache_read, *writes, audio)
            output_rate = max(output_rate, rates.output, rates.output_audio, rates.output_image)
        return cost_of_tokens(self.max_input_tokens, input_rate), output_rate

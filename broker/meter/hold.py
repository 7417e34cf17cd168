"""Before a call: the most that it could cost, held in every account that pays for it."""

from functools import partial

from stringzilla import contains

from broker.events import ModelRequested
from broker.journal.conversation import Encoded
from broker.ledger import audit
from broker.ledger.holds import Hold
from broker.ledger.queue import HOLD_TIMEOUT_S, HoldQueue
from broker.meter.authorize import CallAuthorization
from broker.meter.sizing import MIN_TOKENS_TO_TIGHTEN, Evidence, visible_tokens
from broker.providers.deployments import MIN_USEFUL_CAP, USUAL_CAP, Deployment
from broker.providers.prices import Tier
from broker.providers.request import ModelRequest
from broker.scope import CallScope
from broker.store import Db, Store
from broker.util.ids import new_id
from broker.util.money import cost_of_tokens, to_usd

EXPIRY_MARGIN_S = 60
CACHE_CONTROL = b'"cache_control"'
CACHE_MARKS = (CACHE_CONTROL, b'"ttl"', b'"prompt_cache_retention"')
CUTTING_FIELDS = ("context_management", "truncation", "transforms", "truncate_prompt_tokens")
USUAL_BYTES_PER_TOKEN = 3
# What an estimate allows for input that the broker never sees: fetched documents, or one use of a provider's tool.
UNSEEN_TOKENS = 50_000
TOOL_USE_TOKENS = 10_000


class HeldCall:
    """One request to one deployment, with the hold that covers its worst case."""

    def __init__(
        self,
        scope: CallScope,
        model: Deployment,
        request: ModelRequest,
        authorization: CallAuthorization,
        evidence: Evidence,
        trace_id: str,
    ) -> None:
        self.id = new_id("call")
        self.scope, self.model, self.request, self.authorization = scope, model, request, authorization
        self.cap = 0
        """The most output tokens that the placed hold covers."""
        self._evidence, self._decisions = evidence, authorization.decisions
        bounds, pieces = request.bounds, request.pieces(request.outline)
        size = sum(map(len, pieces))
        # Python's own search takes twenty times as long.
        marks = {mark for piece in pieces for mark in CACHE_MARKS if contains(piece, mark)}
        self._writes_long = bool(marks - {CACHE_CONTROL})
        self._writes = bounds.caches_unasked or CACHE_CONTROL in marks
        self._is_open_ended = bounds.has_unseen_input or bool(bounds.provider_tools) or model.searches_unasked
        self._has_unsized_documents = bool(bounds.documents)
        self._known_tokens = visible_tokens(model, request, size) + authorization.stored_tokens
        row = scope.row("model", "estimated", model=model.info.name, provider=model.provider_name, trace_id=trace_id)
        cap = self._wanted_cap(size - bounds.media_bytes)
        least_cap = min(cap, bounds.thinking_budget + MIN_USEFUL_CAP)
        self.hold = Hold(
            self.id,
            scope.accounts(row.at_ms),
            fallback=row,
            expires_ms=row.at_ms + int((model.provider.timeout_s + HOLD_TIMEOUT_S + EXPIRY_MARGIN_S) * 1000),
            fixed=0,
            cap=cap,
            least_cap=least_cap,
            usual_cap=max(USUAL_CAP, least_cap),
        )
        self._price_hold()

    @property
    def max_input_tokens(self) -> int:
        context = self.model.info.context_tokens * self.request.bounds.sequences
        return context if self._is_open_ended or self._has_unsized_documents else min(self._known_tokens, context)

    @property
    def likely_input_tokens(self) -> int:
        """For an estimate. It errs high, but not so far as to assume that what it cannot see fills the context."""
        bounds, tokens, context = self.request.bounds, self._known_tokens, self.model.info.context_tokens
        if tokens >= self.authorization.stored_tokens >= context:
            tokens += UNSEEN_TOKENS - self.authorization.stored_tokens
        elif bounds.has_unseen_input or self._has_unsized_documents or self.model.searches_unasked:
            tokens += UNSEEN_TOKENS
        if bounds.provider_tools:
            tokens += TOOL_USE_TOKENS * self.model.config.max_tool_uses
        return min(tokens, context * bounds.sequences)

    async def place(self, store: Store, queue: HoldQueue) -> None:
        """Makes the hold durable, with the decisions and the task's intent. Raises `BrokerError`."""
        scope, request, allowed = self.scope, self.request.original, self.authorization.decisions[0]
        encoded = Encoded.of(self.id, request.body, request.format.turns_key, request.bulk) if scope.writer else None
        if not scope.task:
            self.request.set_turns_aside()
        delta = scope.conversations.delta(encoded) if encoded else {}

        def record_intent(db: Db, cap: int) -> None:
            audit.record_decisions(db, scope.task_id, *self._decisions)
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

        tighten = partial(self._tighten, store) if self._known_tokens >= MIN_TOKENS_TO_TIGHTEN else None
        if request.bounds.documents or self.authorization.stored_tokens >= self.model.info.context_tokens:
            # The cheap bound on these is the whole context, which would crowd out other calls.
            await self._tighten(store)
            tighten = None
        self.set_cap(await queue.place(self.hold, record_intent, tighten))
        request.rooms = self.hold.rooms
        if encoded:
            scope.conversations.remember(encoded)

    def set_cap(self, cap: int) -> None:
        self.cap = cap
        asked = self.model.info.max_output_tokens if self.request.bounds.cap is None else self.request.bounds.cap
        self.request.original.lowered_cap = cap if cap < asked else None

    def remember_count(self, input_tokens: int) -> None:
        bounds = self.request.bounds
        # Otherwise the count is not that of the request's bytes: the provider has added to them, or cut them.
        is_added_to = self._is_open_ended or bounds.documents or bounds.stored_ids
        if not is_added_to and self.request.outline.keys().isdisjoint(CUTTING_FIELDS):
            self._evidence.remember(self.model, self.request, self.scope.actor.principal, input_tokens)

    async def _tighten(self, store: Store) -> None:
        model, request, evidence = self.model, self.request, self._evidence
        counted = None
        if request.format.count_paths and not self._is_open_ended:
            # The text is about to leave, whatever becomes of the hold.
            await store.write(audit.record_decisions, self.scope.task_id, *self._decisions)
            self._decisions = []
            counted = await evidence.counted(model, request)
        if counted is not None:
            self._known_tokens = counted if request.bounds.documents else min(counted, self._known_tokens)
            self._has_unsized_documents = False
        elif not request.bounds.documents:
            self._known_tokens -= evidence.excess(model, request, self.scope.actor.principal)
        elif (in_documents := await evidence.in_documents(request)) is not None:
            self._known_tokens += in_documents
            self._has_unsized_documents = False
        self._price_hold()

    def _wanted_cap(self, text_bytes: int) -> int:
        """Some servers refuse a cap that does not fit beside the input. If this one is too high, they say so."""
        info, asked = self.model.info, self.request.bounds.cap
        cap = info.max_output_tokens if asked is None else min(asked, self.model.config.max_output_tokens or asked)
        return min(cap, max(info.context_tokens - text_bytes // USUAL_BYTES_PER_TOKEN, info.context_tokens // 4, 1))

    def _price_hold(self) -> None:
        model, bounds, hold, helpers = self.model, self.request.bounds, self.hold, self.authorization.helpers
        tokens, tool_uses = self.max_input_tokens, model.config.max_tool_uses
        own_input, own_output = input_rate, output_rate = self._dearest(model, bounds.tier)
        for name, tier in bounds.fallbacks:
            its_input, its_output = self._dearest(helpers[name], tier)
            input_rate, output_rate = input_rate + its_input, output_rate + its_output
        tool_cost = sum(model.tool_price(tool) or 0 for tool in bounds.provider_tools) * tool_uses
        hold.fixed = cost_of_tokens(tokens, input_rate) * bounds.passes + tool_cost
        hold.output_rate = output_rate * bounds.choices * bounds.passes
        for name in bounds.other_models:
            its_input, its_output = self._dearest(helpers[name], bounds.tier)
            hold.fixed += cost_of_tokens(tokens, its_input) + cost_of_tokens(USUAL_CAP * tool_uses, its_output)
        if hold.cap > USUAL_CAP or self.likely_input_tokens < tokens or hold.fallback.cost:
            # What a crash is charged.
            likely, output = self.likely_input_tokens, min(hold.cap, USUAL_CAP) * bounds.choices
            cost = cost_of_tokens(likely, own_input) + cost_of_tokens(output, own_output) + tool_cost
            hold.fallback = hold.fallback._replace(cost=cost)

    def _dearest(self, model: Deployment, asked_tier: Tier) -> tuple[int, int]:
        """The rates of input and of output, at the worst that this request can bring about."""
        bounds, input_rate, output_rate = self.request.bounds, 0, 0
        # A provider may serve a cheaper tier's request at its standard rate.
        for tier in ({}, asked_tier) if asked_tier else ({},):
            rates = model.price.rates(self.max_input_tokens, tier)
            writes = rates.cache_write * self._writes, rates.cache_write_1h * self._writes_long
            audio = rates.input_audio * (bounds.has_audio or bounds.has_unseen_input or bool(bounds.stored_ids))
            input_rate = max(input_rate, rates.input, rates.cache_read, *writes, audio)
            output_rate = max(output_rate, rates.output, rates.output_audio, rates.output_image)
        return input_rate, output_rate

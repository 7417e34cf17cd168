"""The gate in the meter: the tool calls in a reply are judged before the caller gets them."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from broker.errors import BrokerError
from broker.executor import Json
from broker.ledger.sessions import Session, session_id
from broker.meter import Answer
from broker.meter.detection import classify
from broker.meter.send import MALFORMED, Sink
from broker.notifications.session_approvals import expiry_ms
from broker.providers.formats.tool_calls import TOOL_CALLS
from broker.providers.formats.tool_calls.openai_responses import add_results, named_calls
from broker.providers.request import ModelRequest
from broker.scope import CallScope
from broker.sessions import conversations, gate, kept
from broker.sessions.gate import ALLOWED, HangUp, Judged, Unjudgeable, Verdict
from broker.sessions.kept import KeptReplies
from broker.sessions.known_tools import as_shared, is_restricted
from broker.sessions.withholding import Withholder
from broker.store import Db
from broker.util.ids import new_id
from broker.util.jsontext import encode

ModelCall = Callable[[Sink | None], Awaitable[Answer]]
# How agents tell their model where they work, as it stands in JSON.
_FOLDER = re.compile(rb'(?:orking directory: |<cwd>)((?:/|[A-Za-z]:\\\\)(?:[^\\"<]|\\\\)*)')
UNREADABLE = "the reply cannot be read"
TAKEN_OVER = "The tool call has not run here: a retry of the same request now waits for its approval."


class GatedReply:
    """One model call of a caller that runs its own tools."""

    @classmethod
    def if_needed(cls, replies: KeptReplies, scope: CallScope, request: ModelRequest) -> "GatedReply | None":
        if not (scope.runtime.policy.restricted_tools(scope.actor) or conversations.id_in(request)):
            return None
        # Only Responses declares tools in its turns, and turns that do are never skimmed.
        declared = TOOL_CALLS[request.format.api].declared(request.outline)
        # Any tool will do, since a client may run more than it offers in one turn. The provider may have some on file.
        return cls(replies, scope, request, declared) if declared or request.bounds.stored_ids else None

    def __init__(self, replies: KeptReplies, scope: CallScope, request: ModelRequest, declared: dict[str, Any]) -> None:
        self._replies, self._store = replies, replies.store
        self._scope, self._request, self._declared = scope, request, declared
        self._calls, self._session = TOOL_CALLS[request.format.api], scope.session or Session()
        self._asker: gate.Asker = "meter_before_hook" if self._session.hooked else "meter"
        self._verdict: Verdict | asyncio.Future[Verdict] | None = None
        """None while a person may have to be asked."""
        self._withholder: Withholder | None = None
        self._started = time.monotonic()
        self._conversation = conversations.id_in(request)
        self._hash = ""
        """Of the request as it came, if results have been added to it since."""
        self.withheld = ""
        """`denied` or `pending`, once the reply has lost its calls."""

    @property
    def keep_alive(self) -> bytes:
        """What to send now and then. Clients give up on a quiet stream."""
        return self._calls.keep_alive if self._withholder and self._withholder.kept else b""

    def passing(self, events: bytes) -> bytes:
        """Of the last events of a stream that has failed."""
        return self._withholder.passing(events) if self._withholder else events

    async def answer(self, call: ModelCall, wait_s: Callable[[], float], hang_up: HangUp, sink: Sink | None) -> Answer:
        """Makes the call, and leaves in `unsent` what the caller may have. `wait_s` is how long the client waits."""
        scope, actor = self._scope, self._scope.actor
        # A method here would make a cycle, and keep the request in memory until the next collection.
        is_free = partial(_is_free, scope, self._declared)
        withholder = self._withholder = sink and Withholder(self._calls, is_free, sink)
        owner = session_id(actor.principal, actor.team, self._session.name)
        earlier = await self._replies.find(owner, self._request)
        if earlier:
            await classify(scope, self._request)
            answer = Answer("", earlier.reply, earlier.events if sink else encode(earlier.reply), 0)
        else:
            answer = await self._new_answer(call, withholder)
        reply, unsent = answer.body, answer.unsent
        verdict = await self._verdict if isinstance(self._verdict, asyncio.Future) else self._verdict
        if withholder and verdict is not ALLOWED:
            await withholder.finish(unsent)
            unsent = b""
        if verdict is None:
            events = b"".join(withholder.sent + withholder.kept) if withholder else b""
            left_s = wait_s() - (time.monotonic() - ((withholder and withholder.kept_since) or self._started))
            key = kept.Key(owner, self._hash or kept.hash_of(self._request))
            attempt = self._attempts(key, kept.Kept(reply, events))
            verdict = await gate.until_decided(self._store, scope, attempt, left_s, hang_up)
        if verdict is not ALLOWED:
            answer.unsent = self._without_calls(reply, verdict)
            return answer
        if self._conversation and self._verdict is not ALLOWED:
            await self._store.write(conversations.set_withheld, self._conversation, [])
        if withholder:
            answer.unsent = b"".join([*withholder.kept, unsent])
        return answer

    async def _new_answer(self, call: ModelCall, withholder: Withholder | None) -> Answer:
        conversation = self._conversation
        unanswered = await self._store.read(conversations.withheld, conversation) if conversation else []
        if unanswered:
            self._hash = kept.hash_of(self._request)
            add_results(self._request.body, unanswered)
        self._scope.on_reply = self._review
        try:
            answer = await call(withholder)
        finally:
            self._scope.on_reply = None
        if conversation:
            # They count as withheld until they are let through, since the client may leave while they wait.
            calls = [] if self._verdict is ALLOWED else named_calls(answer.body.get("output"))
            if calls or unanswered:
                await self._store.write(conversations.set_withheld, conversation, calls)
        return answer

    def _review(self, scope: CallScope, reply: Json) -> None:
        """The meter calls it just before it settles, so that the decisions share that commit. It must not raise."""
        try:
            judged = self._judge(scope, reply)
        except (BrokerError, *MALFORMED) as error:
            refusal = error if isinstance(error, BrokerError) else Unjudgeable(UNREADABLE)
            self._verdict = Verdict("denied", refusal.detail)
            return
        if gate.needs_approval(judged):
            return
        if all(each.decision.allowed for each in judged) and (self._session.hooked or not judged):
            self._verdict = ALLOWED
        else:
            self._verdict = self._store.write(gate.clear, scope, judged, self._asker)

    def _judge(self, scope: CallScope, reply: Json) -> list[Judged]:
        if not reply:
            raise Unjudgeable(UNREADABLE)
        calls = []
        for name, args in self._calls.calls(reply):
            if not is_restricted(scope.runtime.policy, scope.actor, name):
                continue
            if args is None:
                raise Unjudgeable(f"the arguments of {name[:100]} are cut off or are not a JSON object")
            schema = self._declared.get(name)
            parameters = schema.get("properties") if isinstance(schema, dict) else None
            calls += as_shared(name, args, parameters or (), is_hooked=self._session.hooked)
        return gate.judge(scope, calls, lambda: self._folder) if calls else []

    @cached_property
    def _folder(self) -> str:
        """The first mention counts, since later ones may be in a tool's result."""
        bulk = self._request.bulk if self._session.client else {}
        texts = (bulk.get(name, b"") for name in ("system", "instructions", self._request.format.turns_key))
        found = next(filter(None, map(_FOLDER.search, texts)), None)
        return found[1].replace(b"\\\\", b"/").decode().strip() if found else ""

    def _attempts(self, key: kept.Key, waiting: kept.Kept) -> Callable[[Db], Verdict]:
        holder, is_kept = new_id("wait"), False

        def attempt(db: Db) -> Verdict:
            nonlocal is_kept
            # A proxy can hide that the first client has gone, which must not then use up the approval.
            if is_kept and kept.holder_of(db, key) != holder:
                return Verdict("pending", TAKEN_OVER, is_final=True)
            verdict = gate.clear(db, self._scope, self._judge(self._scope, waiting.reply), self._asker)
            if verdict.status != "pending":
                kept.drop(db, key)
            elif not is_kept:
                kept.keep(db, key, holder, waiting, expiry_ms(self._scope))
                is_kept = True
            return verdict

        return attempt

    def _without_calls(self, reply: Json, verdict: Verdict) -> bytes:
        self.withheld = verdict.status
        note = f"[Broker] {verdict.reason}"
        with suppress(*MALFORMED):
            if self._withholder is None:
                return encode(self._calls.without_calls(reply, note))
            if self._withholder.kept_since:
                return self._withholder.ending(reply, note)
        # The reply has a shape that cannot be ended in the usual way.
        raise BrokerError(403, "tool_call_refused", verdict.reason)


def _is_free(scope: CallScope, declared: dict[str, Any], name: str) -> bool:
    """Whether no rule could match a call. A name can be streamed in pieces, so it may be the start of another."""
    names = (each for each in declared if each.startswith(name))
    return name in declared and not any(is_restricted(scope.runtime.policy, scope.actor, each) for each in names)

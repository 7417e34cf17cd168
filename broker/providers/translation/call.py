"""One translated call: its request on the way out, and its reply or failure on the way back."""

import secrets
from collections.abc import Awaitable, Callable, Iterable
from itertools import groupby
from operator import itemgetter

import orjson

from broker.errors import BrokerError
from broker.executor import Api, Json
from broker.providers.deployments import Deployment
from broker.providers.endpoints.framing import ServerSentEvents
from broker.providers.formats import FORMATS
from broker.providers.formats.base import count
from broker.providers.request import ModelRequest
from broker.providers.translation import UNTRANSLATABLE, history
from broker.providers.translation.callers import CALLERS
from broker.providers.translation.neutral import Piece, Reply, Stop, Untranslatable
from broker.providers.translation.targets import TARGETS
from broker.providers.translation.targets.openai import REASONING_MODEL
from broker.replies import Kind, ending_of
from broker.util.jsontext import dumps, encode

MAX_NOTED = 32
MAX_NOTED_CHARS = 64
BYTES_PER_TOKEN = 4
TOKENS_PER_FILE = 1500
STOPS: dict[Kind, Stop] = {"complete": "end", "cut_off": "length", "withheld": "refused"}
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


def without_our_reasoning(request: ModelRequest) -> ModelRequest:
    """After a fallback, a conversation goes back to a provider that would refuse the signatures made for another."""
    key = request.format.turns_key
    try:
        turns = CALLERS[request.format.api].without_our_reasoning(request.body[key])
    except _MALFORMED:
        return request
    return ModelRequest(request.format, request.body | {key: turns}, request.headers, request.purpose, source=request)


class Translation:
    """Between one caller and one deployment. The meter judges, holds and settles `request`, the provider's side."""

    def __init__(self, asked: ModelRequest, model: Deployment) -> None:
        api = _format_for(model)
        self._asked, self._target, self._model = asked, TARGETS[api], model.info.name
        self._usual_cap = model.info.max_output_tokens
        self._author, self._id = f"{api}/{model.info.name}", secrets.token_hex(12)
        try:
            _refuse_what_the_provider_keeps(asked)
            prompt = CALLERS[asked.format.api].read(asked.body)
            prompt.cap = asked.bounds.cap
            history.tidy_turns(prompt)
            history.pair_calls(prompt.turns)
            history.restore_reasoning(prompt, self._author)
            body = self._target.write(prompt, model.info) | {"model": model.info.name}
        except Untranslatable as what:
            fix = f"Leave it out, or use a model whose provider's api is {asked.format.api}."
            detail = f"Model {self._model!r} speaks {api}, and translation cannot carry {str(what)[:200]}. {fix}"
            raise BrokerError(400, UNTRANSLATABLE, detail) from None
        except _MALFORMED as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            detail = f"This is not a valid {asked.format.api} request: {cause[:200]}."
            raise BrokerError(400, "invalid_request", detail) from error
        if asked.is_streamed:
            body |= self._target.STREAMED
        self.request = ModelRequest(FORMATS[api], body, prompt.headers, asked.purpose, source=asked, translation=self)
        dropped = [name[:MAX_NOTED_CHARS] for name in sorted(prompt.dropped)[:MAX_NOTED]]
        self.detail: Json = {"translated_from": asked.format.api} | ({"dropped": dropped} if dropped else {})
        """For the ledger's row."""
        self.reply: Json = {}
        """In the caller's format, once the call has finished."""
        self._writer = CALLERS[asked.format.api](asked.body, prompt.tools, self._id, self._model)

    def relaying(self, sink: Callable[[bytes], Awaitable[None]]) -> Callable[[bytes], Awaitable[None]]:
        async def relay(events: bytes) -> None:
            if translated := self._writer.stream(self._pieces(events)):
                await sink(translated)

        return relay

    def finish(self, assemble: Callable[[], Json], unsent: bytes) -> bytes:
        """Puts the provider's reply together, and gives what the caller has not had yet. Raises `BrokerError`."""
        try:
            reply = self._read(assemble())
            self.reply = self._writer.reply(reply)
            if not reply.failure:
                return self._writer.end(self._pieces(unsent), reply) if self._asked.is_streamed else encode(self.reply)
        except _MALFORMED as error:
            raise BrokerError(502, "reply_lost", f"The reply of model {self._model!r} is unreadable.") from error
        raise BrokerError(502, "provider_error", f"Model {self._model!r} gave no usable answer: {reply.failure}.")

    def refusal(self, error: BrokerError) -> tuple[str, bytes]:
        """A provider's error as the caller's vendor would put it: as a body, and as the events that end a stream."""
        if error.code == "context_overflow":
            # Agents shorten their conversation only on their own vendor's words.
            error = BrokerError(error.status, "context_length_exceeded", f"{self._writer.OVERFLOW} {error.detail}")
        return dumps(self._asked.format.error(error)), self._writer.failure(error) if self._asked.is_streamed else b""

    def count(self, counted: Json) -> bytes:
        """The provider's count, or an estimate where its format has none."""
        tokens = count(counted, "input_tokens") or count(counted, "totalTokens")
        if not tokens:
            request, bounds = self.request, self.request.bounds
            text_bytes = len(request.encode(request.body)) - bounds.media_bytes
            tokens = text_bytes // BYTES_PER_TOKEN + TOKENS_PER_FILE * (bounds.images + len(bounds.documents))
        return encode(self._writer.count(tokens))

    def _read(self, answer: Json) -> Reply:
        reply = self._target.read(answer)
        reply.usage = self.request.format.usage(answer) or reply.usage
        ending = ending_of(answer, self._asked.lowered_cap or self.request.bounds.cap or self._usual_cap)
        reply.stop = STOPS.get(ending.kind, "end")
        if ending.kind not in STOPS:
            reply.failure = f"it ended with {ending.reason[:100]}"
        elif reply.stop == "length":
            # The last call may be cut short, and in another format it could look whole.
            del reply.calls[-1:]
        elif reply.stop == "refused":
            reply.calls.clear()
        elif reply.calls:
            reply.stop = "calls"
        seen = {""}
        for n, call in enumerate(reply.calls):
            if call.id in seen:
                call.id = f"call_{self._id}_{n}"
            seen.add(call.id)
        reply.signature = history.signature_for(self._author, reply.reasoning)
        return reply

    def _pieces(self, events: bytes) -> Iterable[Piece]:
        """Pieces that arrived together go on as one."""
        documents = (orjson.loads(data) for _, data in ServerSentEvents().events(events) if data.startswith(b"{"))
        pieces = [piece for document in documents for piece in self._target.pieces(document) if piece[1]]
        return [(kind, "".join([text for _, text in run])) for kind, run in groupby(pieces, itemgetter(0))]


def _format_for(model: Deployment) -> Api:
    """OpenAI's models keep their reasoning between calls only in Responses."""
    apis = model.info.apis
    return (
        "openai-responses"
        if "openai-responses" in apis and REASONING_MODEL.search(model.info.provider_name)
        else apis[0]
    )


def _refuse_what_the_provider_keeps(asked: ModelRequest) -> None:
    bounds = asked.bounds
    # A search among the caller's own tools is not needed, since the model is given them all.
    if tools := [tool for tool in bounds.provider_tools if not tool.startswith("tool_search")]:
        raise Untranslatable(f"the provider's tool {tools[0]!r}")
    if bounds.stored_ids:
        raise Untranslatable(f"the reference {bounds.stored_ids[0][:100]!r}, which only its own provider can follow")
    if bounds.choices > 1:
        raise Untranslatable("a request for several answers")

"""OpenAI's embeddings, which a provider of either of OpenAI's formats serves at the same address."""

from collections.abc import Sequence

from broker.errors import BrokerError
from broker.executor import Json
from broker.providers.deployments import Deployment
from broker.providers.formats.base import RequestBounds, count, reported_cost
from broker.providers.formats.openai_chat import OpenAiChat
from broker.providers.prices import Usage
from broker.providers.request import ModelRequest, Outgoing

# A server may add a prefix and special tokens to each input.
ADDED_TOKENS_EACH = 16


class Embeddings(OpenAiChat):
    """It shares keys and errors with the chat format. It has no output, no stream and no translation."""

    call_paths: Sequence[str] = ("/v1/embeddings",)
    turns_key = "input"

    def bounds(self, request: Json) -> RequestBounds:
        given = request.get("input")
        inputs = given if isinstance(given, list) and not _is_tokens(given) else [given]
        if not given or not all(isinstance(one, str) or _is_tokens(one) for one in inputs):
            raise BrokerError(400, "invalid_request", "`input` must be a text, a list of tokens, or a list of either.")
        if request.get("stream"):
            raise BrokerError(400, "invalid_request", "Embeddings are not streamed. Remove `stream`.")
        added = ADDED_TOKENS_EACH * len(inputs)
        return RequestBounds(cap=0, sequences=len(inputs), added_tokens=added, caches_unasked=False)

    def outgoing(self, request: ModelRequest, model: Deployment, cap: int) -> Outgoing:
        return Outgoing("/embeddings", request.outline | {"model": model.info.provider_name})

    def has_output(self, reply: Json) -> bool:
        return bool(reply.get("data"))

    def usage(self, reply: Json) -> Usage | None:
        usage = reply.get("usage")
        tokens = count(usage, "prompt_tokens") or count(usage, "total_tokens")
        return Usage(input=tokens, cost=reported_cost(usage)) if tokens else None


EMBEDDINGS = Embeddings()


def _is_tokens(value: object) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {int}

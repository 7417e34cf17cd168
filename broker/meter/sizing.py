"""Upper bounds on a request's input. The cheap one serves while there is room, and evidence tightens it."""

import asyncio
import re
from collections import deque
from contextlib import suppress

from msgspec import Struct

from broker.meter.errors import ProviderError
from broker.meter.send import Exchange, Retries, Upstream
from broker.providers.deployments import ADDED_INPUT_TOKENS, Deployment
from broker.providers.documents import max_pdf_tokens
from broker.providers.formats.base import count
from broker.providers.request import ModelRequest

COUNT_TIMEOUT_S = 5
# Providers call their counts estimates.
COUNT_MARGIN_PERCENT = 3
COUNT_MARGIN_TOKENS = 100
# For a smaller request, evidence would save next to nothing.
MIN_TOKENS_TO_TIGHTEN = 2000
MAX_KNOWN_BYTES = 32 * 2**20
MAX_KNOWN_REQUESTS = 1000
# An agent moves this mark to the end of its conversation with every call.
_CACHE_MARK = re.compile(rb',"cache_control":\{[^{}]{0,60}\}')


def visible_tokens(model: Deployment, request: ModelRequest, size: int) -> int:
    """A token for each byte of text, and the most for each image. It leaves out documents and what is stored."""
    bounds = request.bounds
    images = bounds.images * (model.config.max_image_tokens or request.format.image_tokens)
    return size - bounds.media_bytes + images + bounds.added_tokens + ADDED_INPUT_TOKENS


class _Known(Struct):
    """An answered request, as a prefix of those that may follow it."""

    owner: tuple[str, str, str]
    bulk: dict[str, bytes]
    size: int
    excess: int
    """By how many tokens the cheap bound on its bulk was over the provider's count."""
    has_marks: bool = True

    def take_out_marks(self) -> None:
        """Only when it is first compared, which most never are."""
        if self.has_marks:
            self.bulk, self.has_marks = _unmarked(self.bulk), False
            self.excess -= self.size - _size(self.bulk)


class Evidence:
    """Finds out more about a request's size than its length tells."""

    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._known: deque[_Known] = deque()
        self._known_bytes = 0

    async def counted(self, model: Deployment, request: ModelRequest) -> int | None:
        """The provider's own free count, with a margin. None if it gives none."""
        if outgoing := request.format.counting_of_call(request, model):
            with suppress(ProviderError):
                exchange = Exchange()
                await self._upstream.send(model, request, outgoing, exchange, Retries(model.provider, COUNT_TIMEOUT_S))
                if tokens := count(exchange.body, "input_tokens") or count(exchange.body, "totalTokens"):
                    margin = tokens * COUNT_MARGIN_PERCENT // 100 + COUNT_MARGIN_TOKENS
                    return tokens + margin + request.bounds.added_tokens
        return None

    async def in_documents(self, request: ModelRequest) -> int | None:
        """None unless all are PDFs whose pages can be counted."""
        sizes = await asyncio.to_thread(lambda: [max_pdf_tokens(data) for data in request.bounds.documents])
        return None if None in sizes else sum(filter(None, sizes))

    def excess(self, model: Deployment, request: ModelRequest, principal: str) -> int:
        """What comes off the cheap bound, because the provider has counted a byte-identical start of this request."""
        owner, turns, bulk = _owner(model, request, principal), request.format.turns_key, _unmarked(request.bulk)
        for known in reversed(self._known):
            if known.owner == owner and known.bulk.keys() == bulk.keys():
                known.take_out_marks()
                # Without its closing bracket, the earlier list of turns is how this one starts.
                starts = (
                    bulk[name].startswith(data[:-1] if name == turns else data) for name, data in known.bulk.items()
                )
                if all(starts):
                    return max(known.excess, 0)
        return 0

    def remember(self, model: Deployment, request: ModelRequest, principal: str, input_tokens: int) -> None:
        """It keeps the bytes that were sent, since hashing them would slow every call for the sake of a few."""
        size = _size(request.bulk)
        if size < MIN_TOKENS_TO_TIGHTEN:
            return
        excess = visible_tokens(model, request, size) - ADDED_INPUT_TOKENS - request.bounds.added_tokens - input_tokens
        self._known.append(_Known(_owner(model, request, principal), request.bulk, size, excess))
        self._known_bytes += size
        while self._known_bytes > MAX_KNOWN_BYTES or len(self._known) > MAX_KNOWN_REQUESTS:
            self._known_bytes -= self._known.popleft().size


def _size(bulk: dict[str, bytes]) -> int:
    return sum(map(len, bulk.values()))


def _unmarked(bulk: dict[str, bytes]) -> dict[str, bytes]:
    return {name: _CACHE_MARK.sub(b"", data) for name, data in bulk.items()}


def _owner(model: Deployment, request: ModelRequest, principal: str) -> tuple[str, str, str]:
    return principal, model.id, request.format.api

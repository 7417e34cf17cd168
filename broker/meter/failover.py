"""Which of a model's deployments gets a call, and which gets it next."""

import math
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from hashlib import blake2b
from itertools import dropwhile, takewhile
from typing import Any, NamedTuple, TypeVar

from broker.errors import BrokerError
from broker.meter.errors import CoolingDown, ProviderError
from broker.meter.send import Retries
from broker.providers.deployments import Deployment
from broker.providers.request import ModelRequest
from broker.providers.translation import UNTRANSLATABLE
from broker.util.jsontext import encode

# For a deployment that fails and names no time.
COOL_DOWN_S = 30
MAX_COOL_DOWN_S = 600
MAX_MOVED_CONVERSATIONS = 20_000
OPENING_CHARS = 4096

T = TypeVar("T")


class _CoolDown(NamedTuple):
    """A time in which a deployment goes last or, if its provider has asked for that, gets no call."""

    until: float
    is_asked_for: bool
    is_rate_limit: bool


class Failover:
    """Spreads conversations over deployments by weight, and moves them off those that fail."""

    def __init__(self) -> None:
        self._cool_downs: dict[str, _CoolDown] = {}
        self._moved: dict[bytes, str] = {}
        """Where each conversation that had to leave its own deployment has its cache now."""

    async def call(
        self,
        deployments: Sequence[Deployment],
        conversation: bytes,
        attempt: Callable[[Deployment, Retries], Awaitable[T]],
    ) -> T:
        """Tries each once, with no wait. Only when all have failed does it wait, and go round again."""
        ranked = sorted(deployments, key=lambda deployment: _rank(deployment, conversation))
        rounds, moved_to = Retries(ranked[0].provider), self._moved.get(conversation)
        while True:
            failures: list[ProviderError] = []
            refusals: list[BrokerError] = []
            for deployment in sorted(ranked, key=lambda d: (bool(self._cool_down(d)), d.id != moved_to)):
                if (cool_down := self._cool_down(deployment)) and cool_down.is_asked_for:
                    wait_s = cool_down.until - time.monotonic()
                    failures.append(CoolingDown(deployment.provider_name, wait_s, cool_down.is_rate_limit))
                    continue
                try:
                    result = await attempt(deployment, Retries(deployment.provider, deployment.provider.timeout_s))
                except ProviderError as error:
                    self._note(deployment, error)
                    if not (error.can_fall_back or error.is_key_refused):
                        raise
                    failures.append(error)
                except BrokerError as error:
                    # Another may have the stored response, the price or the format that this one lacks.
                    if error.status not in (403, 404) and error.code != UNTRANSLATABLE:
                        raise
                    refusals.append(error)
                else:
                    self._remember(conversation, deployment, is_own=deployment is ranked[0])
                    return result
            if not failures:
                raise refusals[0]
            soonest = min(failures, key=lambda e: (not e.can_retry, not e.can_fall_back, e.wait_s or 0))
            if not await rounds.wait_after(soonest):
                raise soonest

    def _cool_down(self, deployment: Deployment) -> _CoolDown | None:
        cool_down = self._cool_downs.get(deployment.id)
        # The event loop's timers can be a millisecond early.
        return cool_down if cool_down and cool_down.until - time.monotonic() > 0.01 else None

    def _note(self, deployment: Deployment, error: ProviderError) -> None:
        if error.can_retry or error.is_key_refused or error.code == "reply_lost":
            wait_s = COOL_DOWN_S if error.wait_s is None else min(error.wait_s, MAX_COOL_DOWN_S)
            until = time.monotonic() + wait_s
            self._cool_downs[deployment.id] = _CoolDown(until, error.wait_s is not None, error.is_rate_limit)

    def _remember(self, conversation: bytes, deployment: Deployment, is_own: bool) -> None:
        self._moved.pop(conversation, None)
        # A standby is left as soon as another can serve.
        if not is_own and deployment.weight:
            self._moved[conversation] = deployment.id
            if len(self._moved) > MAX_MOVED_CONVERSATIONS:
                del self._moved[next(iter(self._moved))]


def _rank(deployment: Deployment, conversation: bytes) -> float:
    """Weighted rendezvous hashing: all nodes agree, and taking a deployment away moves only its own conversations."""
    drawn = int.from_bytes(blake2b(deployment.id.encode(), key=conversation, digest_size=6).digest())
    return -math.log((drawn + 1) / 2**48) / deployment.weight if deployment.weight else math.inf


def conversation_key(principal: str, request: ModelRequest) -> bytes:
    """From what stays the same as a conversation grows: the text of the user's opening turns.

    System prompts hold dates and counters, and cache marks move from turn to turn, so neither counts.
    """
    begun = dropwhile(lambda turn: turn.get("role", "user") != "user", request.each_turn())
    opening = takewhile(lambda turn: turn.get("role", "user") == "user" and "call_id" not in turn, begun)
    said = [turn.get("content") or turn.get("parts") for turn in opening]
    outline = request.outline
    texts = _texts(said or outline.get(request.format.turns_key))
    edges = [text[:OPENING_CHARS] + text[OPENING_CHARS:][-OPENING_CHARS:] for text in texts]
    known_by = outline.get("prompt_cache_key") or edges
    return blake2b(encode([principal, outline.get("model"), known_by]), digest_size=16).digest()


def _texts(content: Any) -> Iterator[str]:
    if isinstance(content, str):
        yield content
    elif isinstance(content, dict) and isinstance(content.get("text"), str):
        yield content["text"]
    elif isinstance(content, list):
        for part in content[:32]:
            yield from _texts(part)

"""What the meter has to know of a format. Everything else in a request passes through."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from msgspec import Struct, field
from stringzilla import contains

from broker.errors import BrokerError
from broker.executor import Api, Json
from broker.providers.deployments import Deployment
from broker.providers.prices import Tier, Usage
from broker.providers.request import ModelRequest, Outgoing
from broker.util.money import NANO

MAX_REPORTED_USD = 100_000
MAX_COUNT = 2**40
OnText = Callable[[str], None]
_NUMBERS = (int, float)
_TOOL_VERSION = re.compile(r"(_preview)?(_\d{8}|_\d{4}_\d\d_\d\d)?$")


class RequestBounds(Struct):
    """What a request could cost, as far as the request itself says."""

    cap: int | None
    thinking_budget: int = 0
    choices: int = 1
    sequences: int = 1
    """How many separate inputs it has, each of which may fill the context."""
    has_unseen_input: bool = False
    """Documents and video that the provider fetches, so that nothing in the request bounds them."""
    documents: list[str] = field(default_factory=list)
    """Those that the request holds, in base64. Their size does not bound their tokens either."""
    has_audio: bool = False
    images: int = 0
    media_bytes: int = 0
    added_tokens: int = 0
    """Instructions that the provider adds for a feature."""
    caches_unasked: bool = True
    """Whether the provider may bill cache writes for a request that asks for none."""
    passes: int = 1
    """How often the provider may go over the whole input."""
    other_models: list[str] = field(default_factory=list)
    """Those that the provider may consult."""
    fallbacks: list[tuple[str, Tier]] = field(default_factory=list)
    """Models that the provider may give the whole request to."""
    provider_tools: list[str] = field(default_factory=list)
    stored_ids: list[str] = field(default_factory=list)
    """Things kept at the provider, under an account that every caller shares."""
    tier: Tier = field(default_factory=dict)

    def add_image(self, data: Any) -> None:
        """An image is billed by its pixels, up to a ceiling, and not as the text that encodes it."""
        self.images += 1
        self.media_bytes += len(data) if isinstance(data, str) else 0

    def add_document(self, data: Any) -> None:
        """With no data, or an address in its place, the provider fetches it."""
        if isinstance(data, str) and not data.startswith(("http:", "https:")):
            self.documents.append(data)
            self.media_bytes += len(data)
        else:
            self.has_unseen_input = True

    def refer_to(self, *ids: Any) -> None:
        """Takes ids, lists of ids, and None."""
        for given in filter(None, ids):
            self.stored_ids += map(str, given if isinstance(given, list) else [given])


class Assembler(ABC):
    """Puts a stream together into the reply that a plain call would have got."""

    finished = False
    """The stream's last event has come, so its usage is final."""
    has_output = False
    """The model has begun to write."""
    failure: Json | None = None
    """The provider's error, once an event has had one."""

    @abstractmethod
    def feed(self, data: bytes) -> bool:
        """Takes the data of one event, and says whether the caller should get the event."""

    @abstractmethod
    def reply(self) -> Json: ...

    def is_whole(self) -> bool:
        """Asked once the provider has closed the stream."""
        return self.finished


class Format(Protocol):
    """All that the broker knows of one kind of request. Addresses and credentials are an endpoint's business."""

    api: Api
    call_paths: Sequence[str]
    """Where its clients post a call, under `/llm`."""
    count_paths: Sequence[str]
    turns_key: str
    """The list that grows as a conversation goes on."""
    image_tokens: int
    """The most that one image counts for."""
    counted_tools: Collection[str]
    """The provider's tools whose uses a reply shows. Any other is charged once for each call that offers it."""

    def key_headers(self, key: str) -> dict[str, str]:
        """How its vendor takes an API key."""

    def bounds(self, request: Json) -> RequestBounds: ...

    def has_only_text(self, turns: bytes) -> bool:
        """Whether these turns, in JSON with no letter escaped, add nothing to `bounds` and may go on unread."""

    def outgoing(self, request: ModelRequest, model: Deployment, cap: int) -> Outgoing:
        """The request with the provider's name for the model, and with every limit that the hold relies on."""

    def counting(self, request: ModelRequest, model: Deployment) -> Outgoing:
        """The call that counts a request's tokens."""

    def counting_of_call(self, request: ModelRequest, model: Deployment) -> Outgoing | None:
        """The same for a request that was meant to be answered. None if no count would cover all of it."""

    def failure(self, reply: Json) -> Json | None:
        """The error in a reply whose status was 200."""

    def has_output(self, reply: Json) -> bool:
        """Whether the model wrote anything."""

    def usage(self, reply: Json) -> Usage | None: ...

    def tier(self, reply: Json) -> Tier: ...

    def stored_ids(self, request: Json, reply: Json) -> list[str]:
        """What the provider has kept of this call."""

    def assembler(self, request: Json, on_text: OnText | None) -> Assembler: ...

    def error(self, error: BrokerError) -> Json:
        """The body with which its vendor would refuse a call."""

    def error_event(self, error: BrokerError) -> str:
        """The same for a stream that has begun."""


def has_any(text: bytes, marks: Sequence[bytes]) -> bool:
    """Python's own search takes twenty times as long."""
    return any(map(partial(contains, text), marks))


def error_in(holder: Json) -> Json | None:
    error = holder.get("error")
    return None if not error else error if isinstance(error, dict) else {"message": str(error)}


def positive(request: Json, key: str) -> int | None:
    value = request.get(key)
    if value is None or (type(value) is int and 0 < value < 2**31):
        return value
    raise BrokerError(400, "invalid_request", f"`{key}` must be a positive whole number.")


def count(usage: Any, *path: str) -> int:
    """A token count from a provider, or 0 where it gave none."""
    for key in path:
        if type(usage) is not dict or not (usage := usage.get(key)):
            return 0
    return int(usage) if type(usage) in _NUMBERS and 0 < usage < MAX_COUNT else 0


def counts(usage: Any) -> Mapping[str, int]:
    """`count` for each key of one object."""
    found: defaultdict[str, int] = defaultdict(int)
    for key, value in usage.items() if type(usage) is dict else ():
        if value and type(value) in _NUMBERS and 0 < value < MAX_COUNT:
            found[key] = int(value)
    return found


def reported_cost(usage: Any) -> int | None:
    """What OpenRouter, Perplexity and xAI say that they have charged, in nano-dollars."""
    if type(usage) is not dict or not ("cost" in usage or "cost_in_usd_ticks" in usage):
        return None
    match usage:
        # With the customer's own key, OpenRouter's charge is only its fee.
        case {
            "cost": int(a) | float(a),
            "is_byok": True,
            "cost_details": {"upstream_inference_cost": int(b) | float(b)},
        }:
            usd = a + b
        case {"is_byok": True}:
            return None
        case {"cost": int(usd) | float(usd)} | {"cost": {"total_cost": int(usd) | float(usd)}}:
            pass
        case {"cost_in_usd_ticks": int(ticks)}:
            usd = ticks / 10**10
        case _:
            return None
    return round(usd * NANO) if 0 <= usd < MAX_REPORTED_USD else None


def objects(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def content_parts(turns: Any) -> list[Json]:
    """Every part of every turn's `content`, and the parts inside those."""
    parts = [
        part
        for turn in (turns if isinstance(turns, list) else ())
        if isinstance(turn, dict) and isinstance(content := turn.get("content"), list)
        for part in content
        if isinstance(part, dict)
    ]
    return parts + content_parts(parts) if parts else parts


def tool_name(kind: Any) -> str:
    """A tool's type without its version, so that a rule outlasts the provider's releases."""
    return _TOOL_VERSION.sub("", re.sub(r"\W", "_", str(kind)[:100]), 1)


def tier_of(source: Any, *keys: str) -> Tier:
    return {key: source[key][:32] for key in keys if isinstance(source, dict) and isinstance(source.get(key), str)}

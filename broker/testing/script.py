"""What a scripted model is asked, and what it answers."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from broker.executor import Api, Json
from broker.testing.vendors import PLAIN, Vendor


@dataclass(frozen=True)
class Failure:
    """An error, before a vendor has put it in its own shape."""

    status: int
    message: str = ""
    cause: Literal["overflow", "rate_limit", "no_credit", "bad_key", "no_model"] | None = None
    """With a cause and no message, the vendor's own words are used."""
    retry_after_s: float | None = None


@dataclass(frozen=True)
class Turn:
    text: str = ""
    tool_calls: Sequence[tuple[str, Json | str]] = ()
    """Arguments that are a string are sent as they are, in the formats that carry them as text."""
    input_tokens: int = 100
    """Neither read from the cache nor written to it."""
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 20
    """Above the request's cap, the reply is cut off and the cap is billed."""
    thinking: str = ""
    """Comes before the text, signed or encrypted as the vendor does it."""
    finish: str | None = None
    """Replaces the reason that the reply gives for its end, in the format's own word."""
    failure: Failure | None = None
    inside_200: bool = False
    """The failure comes after the status line and any text. It is billed only if there was text."""
    headers: Mapping[str, str] = field(default_factory=dict)
    reply_fields: Json = field(default_factory=dict)
    """Replace those of the reply, such as its `usage`."""
    recorded: str | None = None
    """A real reply's body, to be sent in place of all the above."""
    delay_s: float = 0
    wait_for: threading.Event | None = None
    """The reply is kept back until this is set."""
    chunks: int = 3
    """How many pieces the text is streamed in."""
    chunk_delay_s: float = 0
    drop_after: int | None = None
    """The connection is closed after this many stream events, or in place of a plain reply."""

    def pieces(self) -> list[str]:
        size = max(-(-len(self.text) // self.chunks), 1)
        return [self.text[start : start + size] for start in range(0, len(self.text), size)]


def says(text: str, **options: Any) -> Turn:
    return Turn(text, **options)


def calls(tool: str, args: Json | str, **options: Any) -> Turn:
    return Turn(tool_calls=[(tool, args)], **options)


def fails(status: int, message: str = "The scripted provider refuses.", **options: Any) -> Turn:
    return Turn(failure=Failure(status, message), **options)


def overflows(**options: Any) -> Turn:
    return Turn(failure=Failure(400, cause="overflow"), **options)


def rate_limited(retry_after_s: float | None = None, **options: Any) -> Turn:
    return Turn(failure=Failure(429, cause="rate_limit", retry_after_s=retry_after_s), **options)


def out_of_credit(**options: Any) -> Turn:
    return Turn(failure=Failure(429, cause="no_credit"), **options)


@dataclass(frozen=True)
class Asked:
    api: Api
    body: Json
    headers: Mapping[str, str]
    """With names in lower case."""
    model: str
    streamed: bool
    cap: int | None
    step: int
    """How many turns the model has already had in this conversation."""
    prompt: str
    """All that the user has said."""
    tool_results: Sequence[str]
    tools: Sequence[str]


@dataclass(frozen=True)
class Served:
    """A call that a real provider would bill."""

    id: str
    asked: Asked
    turn: Turn
    output_tokens: int
    vendor: Vendor = PLAIN

    @property
    def cut_off(self) -> bool:
        return self.output_tokens < self.turn.output_tokens

    @property
    def all_input_tokens(self) -> int:
        return self.turn.input_tokens + self.turn.cache_read_tokens + self.turn.cache_write_tokens


Script = Sequence[Turn] | Callable[[Asked], Turn]
"""A list is indexed by the conversation's step, and its last turn repeats, so many tasks can share it."""

"""What a scripted model is asked, and what it answers."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from broker.executor import Api, Json


@dataclass(frozen=True)
class Turn:
    text: str = ""
    tool_calls: Sequence[tuple[str, Json]] = ()
    input_tokens: int = 100
    """Neither read from the cache nor written to it."""
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 20
    """Above the request's cap, the reply is cut off and the cap is billed."""
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)
    reply_fields: Json = field(default_factory=dict)
    """Replace those of the reply, such as its `usage`."""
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


def calls(tool: str, args: Json, **options: Any) -> Turn:
    return Turn(tool_calls=[(tool, args)], **options)


def fails(status: int, message: str = "The scripted provider refuses.", **options: Any) -> Turn:
    return Turn(message, status=status, **options)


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

    @property
    def cut_off(self) -> bool:
        return self.output_tokens < self.turn.output_tokens

    @property
    def all_input_tokens(self) -> int:
        return self.turn.input_tokens + self.turn.cache_read_tokens + self.turn.cache_write_tokens


Script = Sequence[Turn] | Callable[[Asked], Turn]
"""A list is indexed by the conversation's step, and its last turn repeats, so many tasks can share it."""

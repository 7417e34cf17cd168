"""What the gate has to know of a format."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from broker.executor import Json
from broker.util.jsontext import encode, loads


class ToolCall(NamedTuple):
    """A call of a tool that the caller runs."""

    name: str
    args: Json | None
    """None if they are cut off or are not a JSON object. A tool that takes plain text has it as `input`."""


class ToolCalls(Protocol):
    """Reads and takes out the tool calls of one format."""

    marks: Sequence[bytes]
    """An event that has none of these has no part of a call, and need not be parsed."""
    keep_alive: bytes
    """An event that means nothing, and that the format's clients count as a sign of life."""

    def declared(self, request: Json) -> dict[str, Any]:
        """The JSON Schema of each of the caller's tools, by name."""

    def calls(self, reply: Json) -> list[ToolCall]: ...

    def begun_in(self, event: Json) -> list[str]:
        """The names of the calls that an event begins."""

    def without_calls(self, reply: Json, note: str) -> Json:
        """The reply as if the model had ended its turn with the note."""

    def ending(self, kept: list[Json], reply: Json, note: str, *, has_calls: bool) -> bytes:
        """The same for a stream, in place of the events from the first call that was kept back.

        `has_calls` says that the client has had other calls before it, which it is still to run.
        """


def arguments(given: Any) -> Json | None:
    """Servers give them as JSON text, as an object or, for a tool that takes none, not at all."""
    try:
        args = loads(given) if given and isinstance(given, str) else given or {}
    except (ValueError, RecursionError):
        return None
    return args if isinstance(args, dict) else None


def after(said: object, note: str) -> str:
    """Clients join the note to the model's own text."""
    return f"\n\n{note}" if said else note


def data_event(data: Json) -> bytes:
    return b"data: %b\n\n" % encode(data)


def named_event(data: Json) -> bytes:
    return b"event: %b\n%b" % (data["type"].encode(), data_event(data))

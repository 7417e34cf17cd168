"""What the loop needs of a wire format."""

import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import msgspec

from broker.executor import Api, Image, Json, ToolResult

MAX_NAME_CHARS = 64
UNREADABLE = (LookupError, TypeError, AttributeError)
"""What reading a reply of the wrong shape raises."""


@dataclass(slots=True)
class ToolCall:
    """One call that the model asks for."""

    id: str
    tool: str
    args: Json | None
    """None if the model's arguments were not a JSON object."""


@dataclass(slots=True)
class Turn:
    """What a reply holds. Whether it may be used depends on its ending."""

    entries: list[Json]
    """What it adds to the conversation, in a form that the provider takes back."""
    text: str
    calls: list[ToolCall]
    input_tokens: int
    output_tokens: int


Results = Sequence[tuple[ToolCall, ToolResult]]


class Format(ABC):
    """One wire format, for one model."""

    api: ClassVar[Api]
    key: ClassVar[str]
    """The request's list of entries. Its first entry from the user is the task."""
    image_types: ClassVar[Sequence[str]] = ("image/png", "image/jpeg", "image/gif", "image/webp")

    def __init__(self, model: str) -> None:
        self.model = model
        """The provider's name for it."""

    @abstractmethod
    def begin(self, system: str) -> Json: ...

    @abstractmethod
    def declare(self, name: str, description: str, schema: Json) -> Json: ...

    @abstractmethod
    def read(self, reply: Json) -> Turn: ...

    @abstractmethod
    def results(self, results: Results) -> list[Json]: ...

    @abstractmethod
    def is_models(self, entry: Json) -> bool: ...

    @abstractmethod
    def without_output(self, entry: Json, notice: str) -> Json:
        """The entry with any long tool output replaced by the notice."""

    @abstractmethod
    def from_other_model(self, entries: list[Json]) -> list[Json]:
        """The entries without what only the model that wrote them can read."""

    def after_edit(self, entries: list[Json]) -> list[Json]:
        """The entries as they can be sent once the instructions, the tools or an earlier entry have changed."""
        return entries

    def user_says(self, text: str) -> Json:
        return {"role": "user", "content": text}

    def extend(self, entries: list[Json], more: list[Json]) -> None:
        entries += more

    def declared(self, request: Json) -> list[Json]:
        return list(request.get("tools", ()))

    def offer(self, request: Json, declared: list[Json]) -> None:
        request["tools"] = declared


@lru_cache(4096)
def wire_name(name: str) -> str:
    """Providers take only letters, digits, `_` and `-`, and Gemini wants no digit or `-` first."""
    safe = re.sub(r"^(?![A-Za-z_])", "_", re.sub(r"[^A-Za-z0-9_-]", "__", name))
    return safe if len(safe) <= MAX_NAME_CHARS else f"{safe[: MAX_NAME_CHARS - 9]}_{zlib.crc32(name.encode()):08x}"


def parsed(arguments: Any) -> Json | None:
    """Most servers send arguments as text, and a few as an object."""
    try:
        value = msgspec.json.decode(arguments or "{}") if isinstance(arguments, str | None) else arguments
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def sendable(arguments: Any, call: ToolCall) -> str:
    """Servers that parse earlier calls refuse the request if one's arguments are broken."""
    return arguments if call.args and isinstance(arguments, str) else msgspec.json.encode(call.args or {}).decode()


def count(usage: Any, *names: str) -> int:
    return sum((usage or {}).get(name) or 0 for name in names)


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{image.base64}"


def shortened(holder: Json, field: str, notice: str) -> Json:
    output = holder[field]
    return holder if isinstance(output, str) and len(output) <= 2 * len(notice) else holder | {field: notice}


def without(holder: Json, *fields: str) -> Json:
    return {name: value for name, value in holder.items() if name not in fields}

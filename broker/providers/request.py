"""A request to a model, read once however many deployments are tried."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import msgspec
from orjson import Fragment
from stringzilla import contains

from broker.executor import Json
from broker.util.jsontext import encode, encode_compactly, parse_object

if TYPE_CHECKING:
    from broker.ledger.holds import Room
    from broker.providers.formats.base import Format, RequestBounds
    from broker.providers.translation.call import Translation

# With the turns, these make up nearly all of an agent's request.
BULKY_FIELDS = ("tools", "system", "instructions")
LONG_BYTES = 2**15
# With these, a key could be spelled in a way that a search for it would miss.
ESCAPED_LETTERS = (rb"\u004", rb"\u005", rb"\u006", rb"\u007")
_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_items = msgspec.json.Decoder(list[msgspec.Raw]).decode
_IS_OBJECT = re.compile(rb"\{").match


@dataclass
class ModelRequest:
    """What a caller asks of a model, in one format. Do not change its body while a call is under way."""

    format: "Format"
    outline: Json
    """The body, in which long turns may be bytes that only an encoder can read. To look at turns, use `body`."""
    headers: Mapping[str, str] = field(default_factory=dict)
    purpose: str = "main"
    lowered_cap: int | None = None
    """Set by the meter, before any of the reply comes, if it sends a lower output cap than the caller asked for."""
    rooms: "Sequence[Room]" = ()
    """Set with it: what the accounts that pay had left before this call."""
    cost: int = 0
    """Set once the call is settled."""
    source: "ModelRequest | None" = None
    """The caller's request, where this one was made from it for one deployment."""
    translation: "Translation | None" = None
    _unread_turns: bytes = b""

    @classmethod
    def skimmed(cls, format: "Format", text: bytes, headers: Mapping[str, str]) -> "ModelRequest | None":
        """For a long conversation of nothing but text, whose turns can go on unread. Otherwise None."""
        if len(text) < LONG_BYTES:
            return None
        try:
            fields = _fields(text)
            turns = bytes(fields.pop(format.turns_key))
        except (ValueError, RecursionError, KeyError):
            return None
        # Spaces between values would count as tokens in the hold.
        is_compact = turns.startswith(b'[{"') and b'": ' not in turns[:32]
        if not is_compact or _may_hide_keys(turns) or not format.has_only_text(turns):
            return None
        outline = parse_object(msgspec.json.encode(fields), from_agent=True) | {format.turns_key: Fragment(turns)}
        return cls(format, outline, headers, _unread_turns=turns)

    @property
    def body(self) -> Json:
        """Raises `BrokerError`."""
        if self._unread_turns:
            turns = parse_object(b'{"turns":%b}' % self._unread_turns)["turns"]
            self.outline, self._unread_turns = self.outline | {self.format.turns_key: turns}, b""
        return self.outline

    def each_turn(self) -> Iterator[Json]:
        """For a reader that stops early. Turns that are unread stay so. Raises `BrokerError`."""
        if self._unread_turns.startswith(b"["):
            return (parse_object(bytes(turn)) for turn in _items(self._unread_turns) if _IS_OBJECT(turn))
        turns = self.body.get(self.format.turns_key)
        return (turn for turn in (turns if isinstance(turns, list) else ()) if isinstance(turn, dict))

    def set_turns_aside(self) -> None:
        """Long turns take several times their bytes as objects, which a call that waits has no use for."""
        key = self.format.turns_key
        # The bounds are worked out while the turns can be read.
        if self.bounds and not self._unread_turns and len(turns := self.bulk.get(key, b"")) >= LONG_BYTES:
            self.outline, self._unread_turns = self.outline | {key: Fragment(turns)}, turns

    @property
    def original(self) -> "ModelRequest":
        return self.source or self

    @property
    def is_streamed(self) -> bool:
        return bool(self.outline.get("stream"))

    @cached_property
    def bounds(self) -> "RequestBounds":
        """Raises `BrokerError` for a request that the meter cannot bound."""
        return self.format.bounds(self.outline)

    def encode(self, body: Json) -> bytes:
        return b"".join(self.pieces(body))

    def pieces(self, body: Json) -> list[bytes]:
        """The JSON of its own body, or of one made from that. The large fields that they share are encoded only once.

        Long turns are a piece of their own, so that they are never copied.
        """
        key, bulk = self.format.turns_key, self.bulk
        shared = {name: Fragment(data) for name, data in bulk.items() if body.get(name) is self.outline[name]}
        if key not in shared or len(bulk[key]) < LONG_BYTES:
            return [encode(body | shared)]
        # An encoder never writes this byte by itself.
        start, _, end = encode(body | shared | {key: Fragment(b"\0")}).partition(b"\0")
        return [start, bulk[key], end]

    @cached_property
    def bulk(self) -> dict[str, bytes]:
        key, outline = self.format.turns_key, self.outline
        others = {name: encode_compactly(outline[name]) for name in BULKY_FIELDS if outline.get(name)}
        return {key: self._unread_turns or encode_compactly(outline[key]), **others} if outline.get(key) else others


def _may_hide_keys(turns: bytes) -> bool:
    return contains(turns, rb"\u00") and any(contains(turns, mark) for mark in ESCAPED_LETTERS)


class Outgoing(msgspec.Struct):
    """A request as its format has it for one deployment, before an endpoint adds the address and credentials."""

    path: str
    body: Json
    headers: dict[str, str] = msgspec.field(default_factory=dict)
    renamed: Mapping[str, str] | None = None
    """Fields of a plain reply that the endpoint has its own names for, each with the format's name."""

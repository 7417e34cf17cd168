"""A request to a model, read once however many deployments are tried."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from orjson import Fragment

from broker.executor import Json
from broker.util.jsontext import encode, encode_compactly

if TYPE_CHECKING:
    from broker.ledger.holds import Room
    from broker.providers.formats.base import Format, RequestBounds
    from broker.providers.translation.call import Translation

# With the turns, these make up nearly all of an agent's request.
BULKY_FIELDS = ("tools", "system", "instructions")


@dataclass
class ModelRequest:
    """What a caller asks of a model, in one format. Do not change its body while a call is under way."""

    format: "Format"
    body: Json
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

    @property
    def original(self) -> "ModelRequest":
        return self.source or self

    @property
    def is_streamed(self) -> bool:
        return bool(self.body.get("stream"))

    @cached_property
    def bounds(self) -> "RequestBounds":
        """Raises `BrokerError` for a request that the meter cannot bound."""
        return self.format.bounds(self.body)

    def encode(self, body: Json) -> bytes:
        """Its own body, or one made from that. The large fields that they share are encoded only once."""
        shared = {name: Fragment(data) for name, data in self.bulk.items() if body.get(name) is self.body[name]}
        return encode(body | shared)

    @cached_property
    def bulk(self) -> dict[str, bytes]:
        names = (name for name in (self.format.turns_key, *BULKY_FIELDS) if self.body.get(name))
        return {name: encode_compactly(self.body[name]) for name in names}


@dataclass(slots=True)
class Outgoing:
    """A request as its format has it for one deployment, before an endpoint adds the address and credentials."""

    path: str
    body: Json
    headers: dict[str, str] = field(default_factory=dict)
    renamed: Mapping[str, str] | None = None
    """Fields of a plain reply that the endpoint has its own names for, each with the format's name."""

"""An endpoint gives a call its address and credentials, and splits a streamed reply into events."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from broker.providers.request import ModelRequest, Outgoing


@dataclass(slots=True)
class HttpRequest:
    """A POST that is ready to send."""

    url: str
    headers: dict[str, str]
    body: bytes


class Framing(Protocol):
    """Reads one streamed reply."""

    def events(self, chunk: bytes) -> Iterable[tuple[bytes, bytes]]:
        """Each event that this chunk completes: as a server-sent event for the caller, and its data alone."""


class Endpoint(Protocol):
    """One provider's server."""

    async def prepare(self, request: ModelRequest, outgoing: Outgoing) -> HttpRequest:
        """Called for each try, so that credentials can be renewed. Raises `BrokerError`."""

    def framing(self) -> Framing: ...

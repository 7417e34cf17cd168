"""A server that takes its format as the vendor defines it: under `base_url`, with a key, streaming events."""

import re

from broker.config.models import ProviderConfig
from broker.providers.endpoints import HttpRequest
from broker.providers.request import ModelRequest, Outgoing

_EVENT_END = re.compile(rb"\r?\n\r?\n")
_DATA = re.compile(rb"^data: ?([^\r\n]*)", re.MULTILINE)


class DirectEndpoint:
    """The endpoint of a provider that is configured by `base_url` and `api_key`."""

    def __init__(self, provider: ProviderConfig) -> None:
        self._base_url = provider.base_url.rstrip("/")
        self._key = provider.api_key

    async def prepare(self, request: ModelRequest, outgoing: Outgoing) -> HttpRequest:
        headers = {"Content-Type": "application/json", **outgoing.headers}
        if self._key:
            headers |= request.format.key_headers(self._key.get_secret_value())
        if request.is_streamed and self._base_url.startswith("http:"):
            # llama.cpp drops a connection after a stream, and a call lost on it would be charged as an estimate.
            headers["Connection"] = "close"
        return HttpRequest(self._base_url + outgoing.path, headers, request.encode(outgoing.body))

    def framing(self) -> "ServerSentEvents":
        return ServerSentEvents()


class ServerSentEvents:
    """Splits a `text/event-stream`."""

    def __init__(self) -> None:
        self._partial = bytearray()

    def events(self, chunk: bytes) -> list[tuple[bytes, bytes]]:
        searched = max(len(self._partial) - 3, 0)
        self._partial += chunk
        if not _EVENT_END.search(self._partial, searched):
            return []
        *events, rest = _EVENT_END.split(bytes(self._partial))
        self._partial = bytearray(rest)
        return [(event + b"\n\n", b"\n".join(_DATA.findall(event))) for event in events]

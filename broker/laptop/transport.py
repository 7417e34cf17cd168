"""HTTP to the broker. Connections are kept, since a hook cannot afford a handshake for each tool call."""

import json
import select
import time
from base64 import b64encode
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import unquote, urlsplit

from broker.errors import BrokerError, SetupError, Unreachable
from broker.util.environment import LOOPBACK

CONNECT_TIMEOUT_S = 10
TIMEOUT_S = 30
# Load balancers commonly drop a connection that has been idle for a minute.
IDLE_S = 50
NETWORK_FAULTS = (OSError, HTTPException)


class Transport:
    """Threads may share one."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        try:
            self._parts = urlsplit(self.url)
            self._host, self._port = self._parts.hostname or "", self._parts.port
            if self._parts.scheme not in ("http", "https") or not self._host:
                raise ValueError
        except ValueError:
            raise SetupError(f"{url!r} is not a broker's address. Give one such as https://broker.example.") from None
        self._idle: list[tuple[HTTPConnection, float]] = []

    @property
    def is_secure(self) -> bool:
        return self._parts.scheme == "https" or self._host in LOOPBACK

    def call(
        self, method: str, path: str, body: bytes, headers: Mapping[str, str], timeout_s: float | None = TIMEOUT_S
    ) -> Any:
        """Returns the answer's JSON. Raises `BrokerError` for a refusal."""
        with self.connection(timeout_s) as connection:
            reply = self.send(connection, method, path, body, headers)
            text = reply.read()
        try:
            answer = json.loads(text)
            if reply.status >= 300:
                detail = answer.get("detail") or answer.get("error_description") or answer["error"]["message"]
                raise BrokerError(reply.status, str(answer.get("code") or answer["error"]), detail)
        except (ValueError, LookupError, AttributeError, TypeError):
            raise SetupError(f"{self.url} answered {path} with {reply.status} and no JSON. Is it a broker?") from None
        return answer

    def send(
        self, connection: HTTPConnection, method: str, path: str, body: bytes, headers: Mapping[str, str]
    ) -> HTTPResponse:
        connection.request(method, self._parts.path + path, body or None, dict(headers))
        return connection.getresponse()

    @contextmanager
    def connection(self, timeout_s: float | None) -> Iterator[HTTPConnection]:
        """Read each answer to its end, or raise. A fault of the network becomes `Unreachable`."""
        connection = self._kept() or self._new()
        try:
            if connection.sock is None:
                connection.connect()
            connection.sock.settimeout(timeout_s)
            yield connection
        except BaseException as error:
            connection.close()
            if isinstance(error, NETWORK_FAULTS):
                raise Unreachable(f"No answer from {self.url} ({str(error) or type(error).__name__}).") from None
            raise
        if connection.sock:
            self._idle.append((connection, time.time()))

    def _kept(self) -> HTTPConnection | None:
        while True:
            try:
                connection, since = self._idle.pop()
            except IndexError:
                return None
            # One with something to read has been closed. The wall clock goes on while a laptop sleeps.
            if time.time() - since < IDLE_S and not select.select([connection.sock], [], [], 0)[0]:
                return connection
            connection.close()

    def _new(self) -> HTTPConnection:
        if self._parts.scheme == "http":
            return HTTPConnection(self._host, self._port, CONNECT_TIMEOUT_S)
        from urllib.request import getproxies, proxy_bypass  # Slow to import.

        address = getproxies().get("https")
        if not address or self._host in LOOPBACK or proxy_bypass(self._host):
            return HTTPSConnection(self._host, self._port, timeout=CONNECT_TIMEOUT_S)
        proxy = urlsplit(address if "://" in address else f"//{address}")
        connection = HTTPSConnection(proxy.hostname or "", proxy.port or 80, timeout=CONNECT_TIMEOUT_S)
        account = b64encode(unquote(f"{proxy.username}:{proxy.password or ''}").encode()).decode()
        headers = {"Proxy-Authorization": f"Basic {account}"} if proxy.username else {}
        connection.set_tunnel(self._host, self._port or 443, headers)
        return connection

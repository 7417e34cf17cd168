"""A server on loopback that an agent takes for the broker. It adds a current token to each request.

Most agents read their key once, so they could not use one that lasts minutes. The key that they get from here opens
only models, the hook and connectors, and only until the agent exits.
"""

import hmac
import json
import secrets
import socket
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from http.client import HTTPResponse
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from broker.errors import BrokerError, SetupError
from broker.laptop.credentials import Credentials

KEY_HEADERS = ("authorization", "x-api-key", "x-goog-api-key")
HOP_HEADERS = ("host", "connection", "keep-alive", "transfer-encoding", "upgrade", "expect")
CHUNK_BYTES = 2**16
# The longest that closing waits for the serving thread.
POLL_S = 0.05


class Relay(ThreadingTCPServer):
    """`headers` gives those to add to a request. Each replaces the agent's own."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, credentials: Credentials, headers: Callable[[], Mapping[str, str]]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.credentials, self.headers = credentials, headers
        # The broker's own shape, so that it is masked wherever a key is.
        self.key = f"hbt_{secrets.token_hex(24)}"
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self._serving = threading.Thread(target=self.serve_forever, args=[POLL_S], daemon=True)
        self._serving.start()

    def __exit__(self, *_: object) -> None:
        # Left running, the thread would go on polling whichever file gets the socket's number next.
        self.shutdown()
        self._serving.join()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """An agent that hangs up is no fault, and a traceback would spoil its screen."""
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    """One request to a connection, so that an answer ends when the connection does."""

    server: Relay
    disable_nagle_algorithm = True
    _has_answered = False
    _is_read = False
    """The broker's answer has all come, so its connection can be used again."""

    def do_POST(self) -> None:
        try:
            self._pass_on(self._body())
        except (BrokerError, SetupError) as error:
            if not self._has_answered:
                self._refuse(error.status if isinstance(error, BrokerError) else 502, str(error))

    do_GET = do_DELETE = do_POST

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _body(self) -> bytes:
        shown = (self.headers.get(name, "").removeprefix("Bearer ").encode() for name in KEY_HEADERS)
        if not any(hmac.compare_digest(key, self.server.key.encode()) for key in shown):
            raise BrokerError(
                401, "unauthenticated", "This address is only for the agent that `broker launch` started."
            )
        if not (length := self.headers.get("content-length", "0")).isdecimal() or "transfer-encoding" in self.headers:
            raise BrokerError(411, "length_required", "Send the body with a Content-Length.")
        body, path = self.rfile.read(int(length)), self.path.partition("?")[0]
        if not (path.startswith("/llm/") or path == "/mcp") or ".." in path or "%2e" in path.lower():
            raise BrokerError(404, "no_such_route", "`broker launch` passes on only /llm and /mcp.")
        return body

    def _pass_on(self, body: bytes) -> None:
        credentials = self.server.credentials
        dropped = (*KEY_HEADERS, *HOP_HEADERS, "broker-hook")
        headers = {name.lower(): value for name, value in self.headers.items() if name.lower() not in dropped}
        headers |= {**self.server.headers(), **credentials.header()}
        with credentials.transport.connection(None) as upstream:
            threading.Thread(target=self._hang_up_with_agent, args=[upstream.sock], daemon=True).start()
            self._answer(credentials.transport.send(upstream, self.command, self.path, body, headers))

    def _hang_up_with_agent(self, upstream: socket.socket) -> None:
        """When the agent gives up on a call, the broker has to see that, or it would go on spending."""
        with suppress(OSError):
            self.connection.recv(1)
        with suppress(OSError):
            if not self._is_read:
                upstream.shutdown(socket.SHUT_RDWR)

    def _answer(self, reply: HTTPResponse) -> None:
        self._has_answered = True
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            if name.lower() not in HOP_HEADERS:
                self.send_header(name, value)
        self.end_headers()
        while chunk := reply.read1(CHUNK_BYTES):
            self._is_read = reply.length == 0
            self.wfile.write(chunk)
        self._is_read = True
        reply.close()

    def _refuse(self, status: int, message: str) -> None:
        """Every vendor's SDK reads `error.message`."""
        body = json.dumps({"type": "error", "error": {"type": "api_error", "code": status, "message": message}})
        self.send_response_only(status)
        self.send_header("content-type", "application/json")
        self.send_header("x-should-retry", "true" if status >= 500 else "false")
        self.end_headers()
        self.wfile.write(body.encode())

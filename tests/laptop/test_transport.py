"""TLS, through a company's proxy."""

import socketserver
import threading
from base64 import b64encode
from itertools import takewhile

import pytest

from broker.errors import Unreachable
from broker.laptop.transport import Transport
from tests.support.relay import server_tls


def test_it_tunnels_through_the_proxy_and_checks_the_certificate(tmp_path, monkeypatch):
    (tls, certificate), asked = server_tls(tmp_path, "broker.test"), []

    def head(connection):
        return b"".join(takewhile(bytes.strip, connection.makefile("rb")))

    class ProxyAndBroker(socketserver.BaseRequestHandler):
        def handle(self):
            asked.append(head(self.request))
            self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            with tls.wrap_socket(self.request, server_side=True) as inner:
                asked.append(head(inner))
                inner.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\n{}")

    with socketserver.TCPServer(("127.0.0.1", 0), ProxyAndBroker) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.02], daemon=True).start()
        monkeypatch.setenv("https_proxy", f"http://dev:p%40ss@127.0.0.1:{proxy.server_address[1]}")
        monkeypatch.setenv("no_proxy", "")
        with pytest.raises(Unreachable, match="certificate"):
            Transport("https://broker.test").call("GET", "/v1/me", b"", {})
        monkeypatch.setenv("SSL_CERT_FILE", certificate)
        assert Transport("https://broker.test/base/").call("GET", "/v1/me", b"", {}) == {}
        proxy.shutdown()
    assert asked[1].startswith(b"CONNECT broker.test:443") and b64encode(b"dev:p@ss") in asked[1]
    assert asked[2].startswith(b"GET /base/v1/me")

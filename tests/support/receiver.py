"""A loopback listener that keeps what it is sent."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Receiver:
    """Gives its `replies`, each a status, headers and body, in turn. The last one repeats.

    A reply may be a function of the request's body.
    """

    def __init__(self, *replies):
        self.replies, self.received = list(replies) or [(200, {}, b"")], []
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers.get("content-length", 0)))
                given = receiver.replies[min(len(receiver.received), len(receiver.replies) - 1)]
                status, headers, reply = given(body) if callable(given) else given
                receiver.received.append(({name.lower(): value for name, value in self.headers.items()}, body))
                self.send_response(status)
                for name, value in {"Content-Length": len(reply), **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(reply)

            do_GET = do_POST

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}/hook"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    @property
    def messages(self):
        return [json.loads(body) for _, body in self.received]

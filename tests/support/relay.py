"""A way to a loopback server that can be cut, or guarded by TLS, which Temporal's development server lacks."""

import asyncio
import ssl
import subprocess
import threading
from contextlib import suppress


class Relay:
    def __init__(self, target_port, tls=None):
        self._target_port, self._tls = target_port, tls
        self.is_cut, self.dropped = False, 0

    def __enter__(self):
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._server = self._runner.run(asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=self._tls))
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._server.close()
        self._runner.close()

    async def _serve(self, reader, writer):
        inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", self._target_port)
        with suppress(asyncio.CancelledError):
            await asyncio.gather(self._pour(reader, inner_writer), self._pour(inner_reader, writer))

    async def _pour(self, reader, writer):
        try:
            with suppress(OSError):
                while (chunk := await reader.read(65536)) and not self.is_cut:
                    writer.write(chunk)
                self.dropped += bool(chunk)
        finally:
            writer.close()


def server_tls(folder, name):
    """A server's context for this name and for loopback, and the self-signed certificate to trust."""
    certificate, key = str(folder / "server.crt"), str(folder / "server.key")
    command = f"openssl req -x509 -nodes -newkey rsa:2048 -subj /CN={name}".split()
    names = ["-addext", f"subjectAltName=DNS:{name},IP:127.0.0.1"]
    subprocess.run([*command, *names, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    return context, certificate


def mutual_tls(folder, name):
    """A server's context, and the config's `tls`. One self-signed certificate stands for both ends."""
    certificate, key = str(folder / "tls.crt"), str(folder / "tls.key")
    command = f"openssl req -x509 -nodes -newkey rsa:2048 -subj /CN={name} -addext subjectAltName=DNS:{name}".split()
    files = ["-addext", "basicConstraints=CA:FALSE", "-out", certificate, "-keyout", key]
    subprocess.run([*command, *files], check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    context.load_cert_chain(certificate, key)
    context.verify_mode = ssl.CERT_REQUIRED
    context.set_alpn_protocols(["h2"])
    return context, {"ca": certificate, "certificate": certificate, "key": key, "server_name": name}

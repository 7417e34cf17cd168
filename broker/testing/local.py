"""A real broker on a free loopback port, made from a config and a policy."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self, TypeVar

import httpx2
import uvloop

from broker.app import running
from broker.config.load import load_config
from broker.errors import SetupError
from broker.executor import Json
from broker.identity import keys
from broker.ops.reload import load_runtime
from broker.server import http_server
from broker.services import Services
from broker.store import write_once

T = TypeVar("T")
START_TIMEOUT_S = 60


class LocalBroker:
    """Use it as a context manager. It runs on a thread or, with `own_process`, as a `broker serve` to kill."""

    def __init__(
        self,
        folder: Path,
        config: Json,
        policy: str,
        *,
        own_process: bool = False,
        env: Mapping[str, str] | None = None,
        command: Sequence[str] = ("serve",),
    ) -> None:
        self.config_path = folder / "config" / "broker.yaml"
        self.policy_path = folder / "policies" / "policy.csv"
        self.log_path = folder / "broker.log"
        for path, text in ((self.config_path, json.dumps(config, indent=2)), (self.policy_path, policy)):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        self.port = 0
        self.process: subprocess.Popen[bytes] | None = None
        self.services: Services
        """Only on a thread. Use it through `run`."""
        self._own_process, self._env, self._command = own_process, env or {}, command
        self._stop: Callable[[], None] | None = None
        self._keys: dict[str, str] = {}
        self._clients: dict[str, httpx2.Client] = {}

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        for client in self._clients.values():
            client.close()
        self.stop()

    def start(self) -> None:
        """A restart keeps the port and the data."""
        self._stop = self._start_process() if self._own_process else self._start_thread()

    def stop(self) -> None:
        if self._stop:
            self._stop()
            self._stop = None

    def kill(self) -> None:
        assert self.process, "only a broker with own_process can be killed"
        self.process.kill()
        self.stop()

    def key(self, principal: str) -> str:
        if principal not in self._keys:
            config = load_config(self.config_path, needs_secrets=False)
            self._keys[principal] = write_once(config, keys.create, principal, by="testing")["key"]
        return self._keys[principal]

    def client(self, principal: str) -> httpx2.Client:
        if principal not in self._clients:
            headers = {"Authorization": f"Bearer {self.key(principal)}"}
            self._clients[principal] = httpx2.Client(base_url=self.url, headers=headers, timeout=600, trust_env=False)
        return self._clients[principal]

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Runs a coroutine on the broker's own event loop."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _start_thread(self) -> Callable[[], None]:
        runtime, started = load_runtime(self.config_path), Future[Any]()

        async def serve() -> None:
            try:
                async with running(runtime) as self.services:
                    self._loop = asyncio.get_running_loop()
                    listener = socket.create_server(("127.0.0.1", self.port))
                    self.port = listener.getsockname()[1]
                    started.set_result(server := http_server(self.services))
                    await server.serve([listener])
            except Exception as error:
                if started.done():
                    raise
                started.set_exception(error)

        thread = threading.Thread(target=lambda: uvloop.run(serve()), daemon=True)
        thread.start()
        server = started.result(START_TIMEOUT_S)

        def stop() -> None:
            server.should_exit = True
            thread.join()

        return stop

    def _start_process(self) -> Callable[[], None]:
        options = ["--config", str(self.config_path), "--port", str(self.port)]
        command = [sys.executable, "-m", "broker", *self._command, *options]
        with self.log_path.open("ab") as log:
            already_logged = log.tell()
            self.process = process = subprocess.Popen(command, env={**os.environ, **self._env}, stdout=log, stderr=log)

        def stop() -> None:
            process.send_signal(signal.SIGINT)
            process.wait()

        deadline = time.monotonic() + START_TIMEOUT_S
        while process.poll() is None and time.monotonic() < deadline:
            for line in self.log_path.read_bytes()[already_logged:].splitlines(keepends=True):
                if b'"message":"serving"' in line and line.endswith(b"\n"):
                    self.port = int(json.loads(line)["url"].rpartition(":")[2])
                    return stop
            time.sleep(0.01)
        stop()
        raise SetupError(f"The broker did not start: {self.log_path.read_bytes()[already_logged:].decode()}")

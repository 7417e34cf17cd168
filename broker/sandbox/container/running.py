"""The broker's end of a running container, and of the command in it."""

import asyncio
import os
import socket
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from broker.executor import ProcessError
from broker.sandbox.container import relay
from broker.sandbox.container.engine import client_environment
from broker.sandbox.interface import ENVIRONMENT, ProcessSpec, ProtocolFactory, Usage
from broker.sandbox.staging import Staging

ERRORS_SHOWN_BYTES = 1000
MAX_CONNECTIONS = 512
CLEAR_TIMEOUT_S = 10
REMOVE_TIMEOUT_S = 30


class Container:
    """The engine's client, attached to a supervisor. It runs one command at a time, and is that `Started` process."""

    stdin: asyncio.StreamWriter
    stdout: asyncio.StreamReader
    stderr: asyncio.StreamReader

    def __init__(self, command: Sequence[str], staging: Staging, working_folder: Path) -> None:
        self._program, self._staging, self._loop = command[0], staging, asyncio.get_running_loop()
        # The files and the client outlive the event loop if the broker stops, so a thread sees to them.
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._client = subprocess.Popen(
            command,
            cwd=working_folder,
            env=client_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            start_new_session=True,
        )
        assert self._client.stdin and self._client.stdout
        with self._client.stdin as outgoing, self._client.stdout as incoming:
            pipes = os.dup(incoming.fileno()), os.dup(outgoing.fileno())
        self._relay = relay.Relay(self._loop, *pipes, self._take, self._on_close)
        self._changed = asyncio.Event()
        self._is_idle = False
        self._exit_code: int | None = None
        self._usage = Usage()
        self._listeners: Mapping[int, ProtocolFactory] = {}
        self._writers: list[asyncio.StreamWriter] = []
        self._accepting: set[asyncio.Task[object]] = set()

    @property
    def is_idle(self) -> bool:
        return self._is_idle and not self._relay.is_closed

    async def start(self, spec: ProcessSpec, max_line_bytes: int) -> None:
        """Raises `ProcessError`."""
        texts = [" ".join(map(str, spec.listeners)), *spec.argv]
        texts += [f"{name}={value}" for name, value in {**ENVIRONMENT, **spec.env}.items()]
        payload = b"\0".join(map(os.fsencode, texts))
        if payload.count(0) >= len(texts) or len(payload) > relay.MAX_PAYLOAD_BYTES:
            raise ProcessError("The command or its variables are too long, or hold a NUL character.")
        await self._until_idle()
        _, self.stdin, stdin = await self._stream(max_line_bytes)
        self.stdout, _, stdout = await self._stream(max_line_bytes)
        self.stderr, _, stderr = await self._stream(relay.CHUNK_BYTES)
        if not self.is_idle:
            raise await self._failure("did not start")
        self._is_idle, self._exit_code, self._usage, self._listeners = False, None, Usage(), spec.listeners
        self._relay.send(relay.START, len(spec.argv), payload)
        self._relay.add_source(relay.STDIN, stdin.detach())
        self._relay.add_sink(relay.STDOUT, stdout.detach())
        self._relay.add_sink(relay.STDERR, stderr.detach())

    def kill(self) -> None:
        self._relay.send(relay.KILL)

    async def wait(self) -> int:
        while self._exit_code is None:
            if self._relay.is_closed:
                raise await self._failure("has stopped")
            await self._change()
        return self._exit_code

    def usage(self) -> Usage:
        return self._usage

    async def clear(self) -> None:
        """Returns when none of the command's processes is alive."""
        self._listeners = {}
        self._relay.drop_streams()
        self._relay.send(relay.CLEAR)
        with suppress(TimeoutError):
            async with asyncio.timeout(CLEAR_TIMEOUT_S):
                await self._until_idle()
        self._close_streams()
        if not self.is_idle:
            self._relay.close()
            await asyncio.to_thread(self._remove)

    def close(self) -> None:
        """The engine takes a while to remove a container, and nobody has to wait for that."""
        self._close_streams()
        self._relay.close()
        threading.Thread(target=self._see_out, name="container", daemon=True).start()
        self._staging.remove()

    def _take(self, kind: int, number: int, payload: bytes) -> None:
        if kind == relay.CONNECTED:
            self._accept(number, self._listeners.get(int(payload)))
        elif kind == relay.USAGE:
            processes, memory_bytes, oom_kills = map(int, payload.split())
            self._usage = Usage(processes, memory_bytes, oom_kills > 0)
        elif kind == relay.EXITED:
            self._exit_code = number
        elif kind == relay.IDLE:
            self._is_idle = True
        self._changed.set()

    def _on_close(self) -> None:
        self._changed.set()

    def _accept(self, stream: int, protocol: ProtocolFactory | None) -> None:
        sources, sinks = self._relay.sources, self._relay.sinks
        if stream in sources or stream in sinks:
            raise ValueError("the stream is open")
        if protocol is None or max(len(sources), len(sinks)) >= MAX_CONNECTIONS:
            self._relay.send(relay.END, stream)
            self._relay.send(relay.UNWANTED, stream)
            return
        served, relayed = socket.socketpair()
        self._relay.add_socket(stream, relayed.detach())
        accepting = asyncio.create_task(self._loop.connect_accepted_socket(protocol, served))
        self._accepting.add(accepting)
        accepting.add_done_callback(self._accepting.discard)

    async def _stream(self, limit: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter, socket.socket]:
        ours, relayed = socket.socketpair()
        reader, writer = await asyncio.open_unix_connection(sock=ours, limit=limit)
        self._writers.append(writer)
        return reader, writer, relayed

    def _close_streams(self) -> None:
        while self._writers:
            self._writers.pop().close()

    async def _until_idle(self) -> None:
        while not (self._is_idle or self._relay.is_closed):
            await self._change()

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def _failure(self, what: str) -> ProcessError:
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._client.wait, CLEAR_TIMEOUT_S)
        start = max(os.fstat(self._errors.fileno()).st_size - ERRORS_SHOWN_BYTES, 0)
        errors = os.pread(self._errors.fileno(), ERRORS_SHOWN_BYTES, start).decode(errors="replace").strip()
        if self._client.returncode == 128 + 9:
            errors = "it was killed, as happens above sandbox.max_memory_mb."
        return ProcessError(f"The container {what}: {errors or f'exit code {self._client.returncode}.'}")

    def _see_out(self) -> None:
        with self._errors:
            try:
                self._client.wait(REMOVE_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                self._client.kill()
                self._client.wait()
                self._remove()

    def _remove(self) -> None:
        for action in (["kill"], ["rm", "--force"]):
            with suppress(subprocess.TimeoutExpired):
                command = [self._program, *action, self._staging.folder.name]
                subprocess.run(command, env=client_environment(), capture_output=True, timeout=REMOVE_TIMEOUT_S)

"""Starts a confined process, holds it to the sandbox's limits, and leaves nothing of it behind."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

import orjson

from broker.config import Config
from broker.config.limits import SandboxConfig
from broker.executor import HOME, ProcessError
from broker.sandbox import bubblewrap, seccomp, syscalls
from broker.sandbox.disk import MEBIBYTE, DiskWatch, OutOfDisk
from broker.workspaces.tree import PathError, Tree

ProtocolFactory = Callable[[], asyncio.Protocol]
"""Serves one connection that a confined process has made."""

ERRORS_KEPT_BYTES = 4000
WATCH_INTERVAL_S = 0.25
SHORTEST_INTERVAL_S = 0.005


class Confined:
    """A running process in the sandbox."""

    def __init__(self, process: asyncio.subprocess.Process, limits: SandboxConfig, disk: DiskWatch) -> None:
        assert process.stdin and process.stdout and process.stderr
        self._process, self._limits, self._disk = process, limits, disk
        self._stdin, self._stdout = process.stdin, process.stdout
        self._errors = b""
        self._breach: ProcessError | None = None
        self._error_reader = asyncio.create_task(self._keep_errors(process.stderr))

    @property
    def errors(self) -> str:
        return self._errors.decode(errors="replace").strip()

    def send(self, data: bytes) -> None:
        if not self._stdin.is_closing():
            self._stdin.write(data)

    def close_input(self) -> None:
        self._stdin.close()

    async def line(self) -> bytes:
        try:
            line = await self._stdout.readline()
        except ValueError:
            line = b""
            self._break_off(f"wrote a line of over {self._limits.max_output_mb} MB (sandbox.max_output_mb)")
        self._check()
        return line

    async def output(self, so_far: bytearray | None = None) -> bytes:
        output, most = bytearray() if so_far is None else so_far, self._limits.max_output_mb
        while not self._breach and (chunk := await self._stdout.read(MEBIBYTE)):
            output += chunk
            if len(output) > most * MEBIBYTE:
                self._break_off(f"wrote over {most} MB (sandbox.max_output_mb)")
        self._check()
        return bytes(output)

    async def wait(self) -> int:
        code = await self._process.wait()
        await asyncio.wait([self._error_reader])
        self._check()
        await self._disk.check_size()
        return code

    async def watch_tree(self, init_pid: int) -> None:
        """Sums up the whole tree, which the kernel's per-process limits do not, and which they skip for root."""
        limits = self._limits
        while not self._breach:
            await asyncio.sleep(WATCH_INTERVAL_S)
            processes, resident = _census(init_pid, limits.max_processes)
            if processes >= limits.max_processes:
                self._break_off(f"started {limits.max_processes} processes (sandbox.max_processes)")
            elif resident > limits.max_memory_mb * MEBIBYTE:
                self._break_off(f"used over {limits.max_memory_mb} MB of memory (sandbox.max_memory_mb)")

    async def watch_free_space(self) -> None:
        with self._ended_when_out_of_disk():
            while True:
                await asyncio.sleep(min(max(self._disk.check_free(), SHORTEST_INTERVAL_S), WATCH_INTERVAL_S))

    async def watch_size(self) -> None:
        with self._ended_when_out_of_disk():
            while True:
                await asyncio.sleep(WATCH_INTERVAL_S)
                await self._disk.check_size()

    async def end(self) -> None:
        self._kill()
        self._stdin.close()
        await self._stdout.read()
        await self._process.wait()
        await asyncio.wait([self._error_reader])

    @contextmanager
    def _ended_when_out_of_disk(self) -> Iterator[None]:
        try:
            yield
        except OutOfDisk as error:
            self._breach = error
            self._kill()

    def _kill(self) -> None:
        with suppress(ProcessLookupError):
            self._process.kill()

    def _break_off(self, breach: str) -> None:
        self._breach = self._breach or ProcessError(f"The process was stopped: it {breach}.")
        self._kill()

    def _check(self) -> None:
        if self._breach:
            raise self._breach

    async def _keep_errors(self, stream: asyncio.StreamReader) -> None:
        while chunk := await stream.read(MEBIBYTE):
            self._errors = (self._errors + chunk)[-ERRORS_KEPT_BYTES:]


def _census(init_pid: int, most: int) -> tuple[int, int]:
    """The number of processes in a sandbox, and the memory that is theirs alone."""
    table = f"/proc/{init_pid}/root/proc"
    pids, pages = [], 0
    with suppress(OSError):
        pids = [name for name in os.listdir(table) if name.isdigit()]
    for pid in pids[:most]:
        with suppress(OSError, ValueError), open(f"{table}/{pid}/statm") as figures:
            _, resident, shared, *_ = map(int, figures.read().split())
            pages += resident - shared
    return len(pids), pages * os.sysconf("SC_PAGESIZE")


@asynccontextmanager
async def confine(
    config: Config,
    argv: Sequence[str],
    workspace: Path,
    *,
    home: Path | None = None,
    env: Mapping[str, str] | None = None,
    mounts: Sequence[Path] = (),
    listeners: Mapping[int, ProtocolFactory] | None = None,
    read_only: Sequence[str] = (),
    masked: Sequence[str] = (),
    files: Mapping[str, str] | None = None,
) -> AsyncIterator[Confined]:
    """`listeners` are the loopback ports that the process can reach. Without a `home`, it gets an empty one.

    `read_only` and `masked` are paths in the workspace. `files` are read-only texts, by their path in the sandbox.
    """
    if problem := bubblewrap.problem():
        raise ProcessError(problem)
    listeners, files = listeners or {}, files or {}
    _refuse_links(workspace, [*read_only, *masked])
    for path in masked:
        Tree(workspace).make_folder(path)
    if home:
        _refuse_links(home, [path.removeprefix(f"{HOME}/") for path in files if path.startswith(HOME)])
    disk = DiskWatch([workspace, *([home] if home else ())], config.sandbox)
    disk.check_free()
    loop = asyncio.get_running_loop()
    async with AsyncExitStack() as stack:
        channel, their_channel = map(stack.enter_context, socket.socketpair())
        info, their_info = map(stack.enter_context, socket.socketpair())
        overlays = [*bubblewrap.read_only(workspace, read_only), *bubblewrap.masked(workspace, masked)]
        passed = [their_channel.fileno(), their_info.fileno()]

        def handed_over(content: bytes) -> str:
            passed.append(syscalls.memory_file())
            stack.callback(os.close, passed[-1])
            os.pwrite(passed[-1], content, 0)
            return str(passed[-1])

        for path, text in files.items():
            overlays += ["--ro-bind-data", handed_over(text.encode()), path]
        command = [
            *bubblewrap.on_shared_cores(config),
            *bubblewrap.arguments(config, workspace, home, mounts, overlays),
            *(("--seccomp", handed_over(rules)) if (rules := seccomp.program()) else ()),
            *("--info-fd", str(their_info.fileno())),
            *bubblewrap.launch(config, their_channel.fileno(), list(listeners), argv),
        ]
        with their_channel, their_info:
            started = await asyncio.create_subprocess_exec(
                *command,
                env={**bubblewrap.ENVIRONMENT, **(env or {})},
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                pass_fds=passed,
                limit=config.sandbox.max_output_mb * MEBIBYTE,
            )
        process = Confined(started, config.sandbox, disk)
        stack.push_async_callback(process.end)

        await _readable(channel.fileno())
        greeting, descriptors, _, _ = socket.recv_fds(channel, 1, len(listeners), socket.MSG_CMSG_CLOEXEC)
        if not greeting:
            await process.wait()
            raise ProcessError(f"The sandbox did not start: {process.errors}")
        for descriptor, protocol in zip(descriptors, listeners.values(), strict=True):
            server = await loop.create_server(protocol, sock=socket.socket(fileno=descriptor))
            stack.callback(server.close)

        init_pid = orjson.loads(info.recv(4096))["child-pid"]
        with suppress(ProcessLookupError):
            stack.push_async_callback(_end_namespace, syscalls.open_process(init_pid))
        for watch in (process.watch_tree(init_pid), process.watch_free_space(), process.watch_size()):
            stack.callback(asyncio.create_task(watch).cancel)
        yield process


def _refuse_links(folder: Path, paths: Sequence[str]) -> None:
    """bubblewrap follows links when it mounts, and does so outside the sandbox."""
    try:
        for path in paths:
            Tree(folder).resolve(path)
    except PathError:
        raise ProcessError(f"{path} cannot be protected, since it is a symbolic link. Remove the link.") from None


async def run_script(confined: AbstractAsyncContextManager[Confined], what: str) -> str:
    """Returns what a process with no input prints. Raises `ProcessError` if it fails."""
    async with confined as process:
        process.close_input()
        output = (await process.output()).decode(errors="replace").strip()
        if code := await process.wait():
            raise ProcessError(f"{what} failed with exit code {code}: {process.errors or output[-ERRORS_KEPT_BYTES:]}")
    return output


async def _end_namespace(init_pidfd: int) -> None:
    """The first process of a namespace exits only after all the others."""
    try:
        with suppress(ProcessLookupError):
            syscalls.kill_process(init_pidfd)
        await _readable(init_pidfd)
    finally:
        os.close(init_pidfd)


async def _readable(descriptor: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)

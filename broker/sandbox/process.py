"""Starts a confined process, holds it to the sandbox's limits, and leaves nothing of it behind."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager, contextmanager
from pathlib import Path

from broker.config import Config
from broker.config.limits import SandboxConfig
from broker.executor import ProcessError
from broker.sandbox.backends import Sandboxes
from broker.sandbox.disk import MEBIBYTE, DiskWatch, OutOfDisk
from broker.sandbox.interface import ProcessSpec, Started
from broker.workspaces.tree import PathError, Tree

ERRORS_KEPT_BYTES = 4000
WATCH_INTERVAL_S = 0.25
SHORTEST_INTERVAL_S = 0.005


class Confined:
    """A running process in the sandbox."""

    def __init__(self, process: Started, limits: SandboxConfig, disk: DiskWatch) -> None:
        self._process, self._limits, self._disk = process, limits, disk
        self._stdin, self._stdout = process.stdin, process.stdout
        self._errors = b""
        self.refusals: Sequence[str] = ()
        """Why it could not reach hosts, which few programs pass on."""
        self._breach: ProcessError | None = None
        self._error_reader = asyncio.create_task(self._keep_errors(process.stderr))

    @property
    def errors(self) -> str:
        return self.errors_or("")

    def errors_or(self, output: str) -> str:
        return "\n".join([self._errors.decode(errors="replace").strip() or output, *self.refusals]).strip()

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
        self._check_usage()
        self._check()
        await self._disk.check_size()
        return code

    async def watch_usage(self) -> None:
        while not self._breach:
            await asyncio.sleep(WATCH_INTERVAL_S)
            self._check_usage()

    async def watch_free_space(self) -> None:
        with self._ended_when_out_of_disk():
            while True:
                await asyncio.sleep(min(max(self._disk.check_free(), SHORTEST_INTERVAL_S), WATCH_INTERVAL_S))

    async def watch_size(self) -> None:
        with self._ended_when_out_of_disk():
            while True:
                await asyncio.sleep(WATCH_INTERVAL_S)
                await self._disk.check_size()

    @contextmanager
    def _ended_when_out_of_disk(self) -> Iterator[None]:
        try:
            yield
        except OutOfDisk as error:
            self._breach = error
            self._process.kill()

    def _check_usage(self) -> None:
        usage, limits = self._process.usage(), self._limits
        if usage.processes >= limits.max_processes:
            self._break_off(f"started {limits.max_processes} processes (sandbox.max_processes)")
        elif usage.is_out_of_memory or usage.memory_bytes > limits.max_memory_mb * MEBIBYTE:
            self._break_off(f"used over {limits.max_memory_mb} MB of memory (sandbox.max_memory_mb)")

    def _break_off(self, breach: str) -> None:
        self._breach = self._breach or ProcessError(f"The process was stopped: it {breach}.")
        self._process.kill()

    def _check(self) -> None:
        if self._breach:
            raise self._breach

    async def _keep_errors(self, stream: asyncio.StreamReader) -> None:
        while chunk := await stream.read(MEBIBYTE):
            self._errors = (self._errors + chunk)[-ERRORS_KEPT_BYTES:]


@asynccontextmanager
async def confine(config: Config, spec: ProcessSpec, sandboxes: Sandboxes | None = None) -> AsyncIterator[Confined]:
    """Raises `ProcessError`. Without `sandboxes`, nothing is kept for a next process."""
    _refuse_links(spec.workspace, [*spec.read_only, *spec.masked])
    for path in spec.masked:
        Tree(spec.workspace).make_folder(path)
    if spec.home:
        _refuse_links(spec.home, spec.files_in_home)
    disk = DiskWatch([spec.workspace, *([spec.home] if spec.home else ())], config.sandbox)
    disk.check_free()
    async with AsyncExitStack() as stack:
        sandboxes = sandboxes or await stack.enter_async_context(aclosing(Sandboxes()))
        started = await stack.enter_async_context(sandboxes.get(config, spec).start(config, spec))
        process = Confined(started, config.sandbox, disk)
        for watch in (process.watch_usage(), process.watch_free_space(), process.watch_size()):
            stack.callback(asyncio.create_task(watch).cancel)
        yield process


def _refuse_links(folder: Path, paths: Sequence[str]) -> None:
    """A mount follows links, and does so outside the sandbox."""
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
            raise ProcessError(f"{what} failed with exit code {code}: {process.errors_or(output[-ERRORS_KEPT_BYTES:])}")
    return output

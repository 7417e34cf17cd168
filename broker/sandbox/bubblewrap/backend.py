"""Starts a process under bubblewrap, in namespaces that end with it."""

import asyncio
import os
import shutil
import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import orjson

from broker.config import Config
from broker.executor import HOME, WORKSPACE, ProcessError
from broker.sandbox import bubblewrap, linux
from broker.sandbox.bubblewrap import syscalls
from broker.sandbox.disk import MEBIBYTE
from broker.sandbox.interface import ProcessSpec, Sandbox, Started, Usage


class Bubblewrap(Sandbox):
    """The machine's own programs, in unprivileged Linux namespaces."""

    @classmethod
    def problem(cls, config: Config) -> str | None:
        return bubblewrap.problem()

    @classmethod
    def describe(cls, config: Config) -> str:
        return "bubblewrap"

    @classmethod
    def lacks(cls, program: str, env: Mapping[str, str]) -> bool:
        folders = env.get("PATH", bubblewrap.ENVIRONMENT["PATH"]).split(":") if "/" not in program else [""]
        places = [os.path.join(WORKSPACE, folder, program) for folder in folders]
        # What a task has in its own folders is not known yet.
        return not any(place.startswith((WORKSPACE, HOME)) or shutil.which(place) for place in places)

    @asynccontextmanager
    async def start(self, config: Config, spec: ProcessSpec) -> AsyncIterator[Started]:
        loop = asyncio.get_running_loop()
        async with AsyncExitStack() as stack:
            channel, their_channel = map(stack.enter_context, socket.socketpair())
            info, their_info = map(stack.enter_context, socket.socketpair())
            overlays = [*bubblewrap.read_only(spec), *bubblewrap.masked(spec)]
            passed = [their_channel.fileno(), their_info.fileno()]

            def handed_over(content: bytes) -> str:
                passed.append(syscalls.memory_file())
                stack.callback(os.close, passed[-1])
                os.pwrite(passed[-1], content, 0)
                return str(passed[-1])

            for path, text in spec.files.items():
                overlays += ["--ro-bind-data", handed_over(text.encode()), path]
            command = [
                *bubblewrap.on_shared_cores(config),
                *bubblewrap.arguments(config, spec.workspace, spec.home, spec.mounts, overlays),
                *(("--seccomp", handed_over(rules)) if (rules := linux.seccomp_filter()) else ()),
                *("--info-fd", str(their_info.fileno())),
                *bubblewrap.launch(config, their_channel.fileno(), list(spec.listeners), spec.argv),
            ]
            with their_channel, their_info:
                process = await asyncio.create_subprocess_exec(
                    *command,
                    env={**bubblewrap.ENVIRONMENT, **spec.env},
                    stdin=asyncio.subprocess.PIPE,
                    stdout=asyncio.subprocess.PIPE,
                    stderr=asyncio.subprocess.PIPE,
                    pass_fds=passed,
                    limit=config.sandbox.max_output_mb * MEBIBYTE,
                )
            started = _Wrapped(process, config.sandbox.max_processes)
            stack.push_async_callback(started.end)

            await _readable(channel.fileno())
            greeting, descriptors, _, _ = socket.recv_fds(channel, 1, len(spec.listeners), socket.MSG_CMSG_CLOEXEC)
            if not greeting:
                errors = (await started.stderr.read()).decode(errors="replace").strip()
                raise ProcessError(f"The sandbox did not start: {errors}")
            for descriptor, protocol in zip(descriptors, spec.listeners.values(), strict=True):
                server = await loop.create_server(protocol, sock=socket.socket(fileno=descriptor))
                stack.callback(server.close)

            started.init_pid = orjson.loads(info.recv(4096))["child-pid"]
            with suppress(ProcessLookupError):
                stack.push_async_callback(_end_namespace, syscalls.open_process(started.init_pid))
            yield started


class _Wrapped:
    """A running `bwrap`."""

    def __init__(self, process: asyncio.subprocess.Process, max_processes: int) -> None:
        assert process.stdin and process.stdout and process.stderr
        self.stdin, self.stdout, self.stderr = process.stdin, process.stdout, process.stderr
        self.init_pid = 0
        self._process, self._max_processes = process, max_processes

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            self._process.kill()

    async def wait(self) -> int:
        return await self._process.wait()

    def usage(self) -> Usage:
        """Of the whole tree, which the kernel's per-process limits do not sum up, and which they skip for root."""
        if self._process.returncode is not None:
            return Usage()
        return Usage(*linux.census(f"/proc/{self.init_pid}/root/proc", self._max_processes))

    async def end(self) -> None:
        self.kill()
        self.stdin.close()
        await self.stdout.read()
        await self._process.wait()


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

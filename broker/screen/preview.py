"""A server of the agent's, which the screen reaches as localhost.

A sandbox takes no connections. So for each one that the browser makes, a script beside the server is told to connect to
both the server and the broker. The server can answer the browser, and has no way to start anything on the screen.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from itertools import count

from broker.executor import Process, ProcessError
from broker.sandbox import proxy
from broker.sandbox.proxy import Streams

HOST = "localhost"
BRIDGE_PORT = 3129
OWN_PORTS = (BRIDGE_PORT, proxy.PORT)
CONNECT_TIMEOUT_S = 10
POLL_S = 0.2
OUTPUT_KEPT_BYTES = 4000
# In bash, which every sandbox that runs commands has. A command that fails ends the script, and so the sandbox.
SCRIPT = f"""
exec 2>&1
IFS= read -r -d '' command
{{ (eval "$command") || {{ echo "[exit code $?]"; kill $$; }}; }} </dev/null &
while read -r number port; do
  (
    exec 3<>/dev/tcp/127.0.0.1/{BRIDGE_PORT}
    exec 4<>/dev/tcp/127.0.0.1/$port || exec 4<>/dev/tcp/::1/$port || {{ echo $number closed >&3; exit; }}
    echo $number open >&3
    cat <&3 >&4 &
    cat <&4 >&3 &
    wait -n
    kill $(jobs -p)
  ) &>/dev/null &
done
"""

Confine = Callable[..., AbstractAsyncContextManager[Process]]


class Preview:
    """One command, and the ports that it listens on."""

    def __init__(self) -> None:
        self._process: Process | None = None
        self._output = b""
        self._numbers = count()
        self._awaited: dict[int, asyncio.Future[Streams | None]] = {}

    @property
    def output(self) -> str:
        """The end of it, in whole lines, since a secret that was cut in two would not be masked."""
        is_cut = len(self._output) >= OUTPUT_KEPT_BYTES
        return (self._output.partition(b"\n")[2] if is_cut else self._output).decode(errors="replace")

    @asynccontextmanager
    async def running(self, confine: Confine, command: str) -> AsyncIterator[None]:
        async with confine(("bash", "-c", SCRIPT), listeners={BRIDGE_PORT: self._protocol}) as process:
            process.send(command.encode() + b"\0")
            self._process = process
            reading = asyncio.create_task(self._read_output(process))
            try:
                yield
            finally:
                self._process = None
                reading.cancel()
                await asyncio.wait([reading])

    async def listens_within(self, port: int, seconds: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._process:
                    if streams := await self.connect(port):
                        streams[1].close()
                        return True
                    await asyncio.sleep(POLL_S)
        return False

    async def connect(self, port: int) -> Streams | None:
        """None if nothing listens there."""
        if self._process is None or port in OWN_PORTS:
            return None
        number = next(self._numbers)
        self._awaited[number] = asyncio.get_running_loop().create_future()
        self._process.send(b"%d %d\n" % (number, port))
        try:
            return await asyncio.wait_for(self._awaited[number], CONNECT_TIMEOUT_S)
        except TimeoutError:
            return None
        finally:
            del self._awaited[number]

    def _protocol(self) -> asyncio.Protocol:
        return asyncio.StreamReaderProtocol(asyncio.StreamReader(), self._accept)

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """The server can connect here too, so a connection counts only as the answer to a request."""
        with suppress(ValueError, KeyError, OSError, asyncio.InvalidStateError):
            if self._awaited:
                number, state = (await asyncio.wait_for(reader.readline(), CONNECT_TIMEOUT_S)).split()
                self._awaited[int(number)].set_result((reader, writer) if state == b"open" else None)
                if state == b"open":
                    return
        writer.close()

    async def _read_output(self, process: Process) -> None:
        try:
            while line := await process.line():
                self._output = (self._output + line)[-OUTPUT_KEPT_BYTES:]
        except ProcessError as error:
            self._output += f"\n[{error}]".encode()
        self._process = None
        for awaited in self._awaited.values():
            if not awaited.done():
                awaited.set_result(None)

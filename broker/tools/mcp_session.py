"""A connection to one MCP server, kept open between calls and made anew when it has died."""

import asyncio
import logging
import warnings
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from broker.config.tools import ConnectorConfig
from broker.executor import Json
from broker.tools.tool import ToolError

if TYPE_CHECKING:
    from mcp import Client
    from mcp.types import CallToolResult, Tool

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_S = 30
MAX_EVENT_BYTES = 16 * 2**20
MAX_TOOLS = 5000


class McpSession:
    def __init__(self, name: str, config: ConnectorConfig, folder: Path, command: Sequence[str] | None) -> None:
        self._name, self._config, self._folder, self._command = name, config, folder, command
        self.open_calls = 0
        self._holder: asyncio.Task[None] | None = None
        self._ready: asyncio.Future[Client | None]

    async def tools(self) -> list["Tool"]:
        client, cursor = await self._client(), None
        found: list[Tool] = []
        while True:
            page = await client.list_tools(cursor=cursor)
            found += page.tools
            cursor = page.next_cursor
            if not cursor or len(found) >= MAX_TOOLS:
                return found

    async def call(self, tool: str, args: Json, *, repeatable: bool) -> "CallToolResult":
        self.open_calls += 1
        try:
            return await self._call(tool, args, repeatable)
        finally:
            self.open_calls -= 1

    async def _call(self, tool: str, args: Json, repeatable: bool) -> "CallToolResult":
        await self._client()
        from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

        lost = (ConnectionClosedError, SessionNotFoundError)
        if not repeatable:
            # A call that meets a dead server has an unknown outcome, so look first. Any answer is a sign of life.
            client = await self._client()
            with suppress(MCPError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                try:
                    await client.send_ping()
                except lost:
                    await self._drop(client)
        for may_retry in (repeatable, False):
            client = await self._client()
            try:
                return await client.call_tool(tool, args)
            except lost:
                await self._drop(client)
                if not may_retry:
                    break
            except MCPError as error:
                raise ToolError(f"{self._name} refused the call: {error}. Change it before you try again.") from None
        advice = "Try again later." if repeatable else "Its outcome is unknown: check before you repeat it."
        raise ToolError(f"The connection to {self._name} was lost during the call. {advice}")

    async def close(self) -> None:
        if holder := self._holder:
            self._holder = None
            holder.cancel()
            await asyncio.wait([holder])

    async def _drop(self, client: "Client") -> None:
        """Another call may have replaced the dead connection already."""
        if self._ready.done() and self._ready.result() is client:
            await self.close()

    async def _client(self) -> "Client":
        if self._holder is None or self._holder.done():
            self._ready = ready = asyncio.get_running_loop().create_future()
            self._holder = asyncio.create_task(self._hold(ready))
            self._holder.add_done_callback(lambda _: None if ready.done() else ready.set_result(None))
        if client := await asyncio.shield(self._ready):
            return client
        raise ToolError(f"{self._name} cannot be reached, so nothing was done. It may work later.")

    async def _hold(self, ready: "asyncio.Future[Client | None]") -> None:
        """The SDK's connection has to be opened and closed by one task."""
        try:
            # The SDK takes over a second to import, which would stall every task.
            await asyncio.to_thread(import_module, "mcp")
            async with asyncio.timeout(CONNECT_TIMEOUT_S) as connecting, AsyncExitStack() as stack:
                ready.set_result(await self._connect(stack))
                connecting.reschedule(None)
                await asyncio.Event().wait()
        except Exception as error:
            log.warning("a connector failed", extra={"connector": self._name, "error": repr(error)})

    async def _connect(self, stack: AsyncExitStack) -> "Client":
        import httpx2
        from mcp import Client, StdioServerParameters
        from mcp.client.streamable_http import streamable_http_client

        config = self._config
        server: Any
        if self._command:
            program, *args = self._command
            server = StdioServerParameters(command=program, args=args, env=config.env, cwd=self._folder)
        else:
            headers = {name: value.get_secret_value() for name, value in config.headers.items()}
            http = await stack.enter_async_context(httpx2.AsyncClient(headers=headers, timeout=None))
            server = streamable_http_client(
                config.url or "", http_client=http, max_sse_event_size=MAX_EVENT_BYTES, keep_open_on_network_error=True
            )
        return await stack.enter_async_context(Client(server, validate_tool_results=False, cache=None))

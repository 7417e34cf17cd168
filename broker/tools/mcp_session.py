"""A connection to one MCP server, kept open between calls and made anew when it has died."""

import asyncio
import logging
import warnings
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from importlib import import_module
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson
from pydantic import ValidationError

from broker.config.tools import ConnectorConfig
from broker.executor import Json
from broker.tools.tool import ToolError
from broker.util.stderr_log import StderrLog

if TYPE_CHECKING:
    import httpx2
    from mcp import Client
    from mcp.client import MCPMessage, SendNext
    from mcp.types import CallToolResult

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_S = 30
MAX_EVENT_BYTES = 16 * 2**20
MAX_TOOLS = 5000
GATEWAY_ERRORS = (502, 503, 504)
METHOD_NOT_FOUND = b"-32601"


class McpSession:
    """Its methods raise `ToolError`, in words for the model."""

    def __init__(
        self,
        name: str,
        config: ConnectorConfig,
        folder: Path,
        command: Sequence[str] | None,
        auth: "httpx2.Auth | None" = None,
    ) -> None:
        self._auth = auth
        self._name, self._config, self._folder, self._command = name, config, folder, command
        self.open_calls = 0
        self.failure = ""
        """Why the latest connection could not be made, or broke."""
        self._refusal = ""
        """Set while the server refuses the broker's credentials."""
        self._holder: asyncio.Task[None] | None = None
        self._ready: asyncio.Future[Client | None]

    async def tools(self) -> list[Json]:
        """As the server lists them, unchecked."""
        found: list[Json] = []
        cursor = None
        while True:
            page = await self._request(methodcaller("list_tools", cursor=cursor), repeatable=True)
            found += [tool.meta["listed"] for tool in page.tools]
            cursor = page.next_cursor
            if not cursor or len(found) >= MAX_TOOLS:
                return found

    async def call(self, tool: str, args: Json, *, repeatable: bool) -> "CallToolResult":
        self.open_calls += 1
        try:
            # A call that meets a dead server has an unknown outcome, so look first.
            if not repeatable:
                await self._drop_if_dead(await self._client())
            result: CallToolResult = await self._request(methodcaller("call_tool", tool, args), repeatable=repeatable)
            return result
        finally:
            self.open_calls -= 1

    async def _request(self, send: Callable[["Client"], Awaitable[Any]], *, repeatable: bool) -> Any:
        await self._client()
        from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

        for is_last_try in (False, True):
            client = await self._client()
            try:
                return await send(client)
            except ValidationError:
                raise ToolError(f"{self._name} gave an answer that is not valid MCP. It may have acted.") from None
            except MCPError as error:
                if self._refusal:
                    raise ToolError(self._refusal) from None
                was_dead = await self._drop_if_dead(client)
                if not was_dead and not isinstance(error, ConnectionClosedError):
                    detail = f"{self._name} refused the call: {error}. Change it before you try again."
                    raise ToolError(detail) from None
                # A server that does not know the session has done nothing.
                if is_last_try or not (repeatable or isinstance(error, SessionNotFoundError)):
                    break
        advice = "Try again later." if repeatable else "Its outcome is unknown: check before you repeat it."
        raise ToolError(f"The connection to {self._name} was lost during the call. {advice}")

    async def close(self) -> None:
        if holder := self._holder:
            self._holder = None
            holder.cancel()
            await asyncio.wait([holder])

    async def _drop_if_dead(self, client: "Client") -> bool:
        """Any answer to a ping is a sign of life, also an error."""
        from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

        try:
            with warnings.catch_warnings(action="ignore"):
                ping = client.send_ping()
            await ping
        except (ConnectionClosedError, SessionNotFoundError, RuntimeError):
            # Another call may have replaced the dead connection already.
            if self._ready.done() and self._ready.result() is client:
                await self.close()
            return True
        except (MCPError, ValidationError):
            pass
        return False

    async def _client(self) -> "Client":
        if self._holder is None or self._holder.done():
            self._ready = ready = asyncio.get_running_loop().create_future()
            self._holder = asyncio.create_task(self._hold(ready))
            self._holder.add_done_callback(lambda _: None if ready.done() else ready.set_result(None))
        if client := await asyncio.shield(self._ready):
            return client
        raise ToolError(self._refusal or f"{self._name} cannot be reached, so nothing was done. It may work later.")

    async def _hold(self, ready: "asyncio.Future[Client | None]") -> None:
        """The SDK's connection has to be opened and closed by one task."""
        self._refusal = self.failure = ""
        try:
            # The SDK takes over a second to import, which would stall every task.
            await asyncio.to_thread(import_module, "mcp")
            async with asyncio.timeout(CONNECT_TIMEOUT_S) as connecting, AsyncExitStack() as stack:
                ready.set_result(await self._connect(stack))
                connecting.reschedule(None)
                await asyncio.Event().wait()
        except Exception as error:
            self.failure = self._refusal or cause(error)
            log.warning("a connector failed", extra={"connector": self._name, "error": self.failure})

    async def _connect(self, stack: AsyncExitStack) -> "Client":
        import httpx2
        from mcp import Client, StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        config = self._config
        server: Any
        stderr = StderrLog(f"Connector {self._name}")
        if self._command:
            program, *args = self._command
            process = StdioServerParameters(command=program, args=args, env=config.env, cwd=self._folder)
            server = stdio_client(process, stack.enter_context(stderr).file)
        else:
            headers = {name: value.get_secret_value() for name, value in config.headers.items()}
            http = await stack.enter_async_context(
                httpx2.AsyncClient(
                    headers=headers, auth=self._auth, timeout=None, event_hooks={"response": [self._read_status]}
                )
            )
            server = streamable_http_client(
                config.url or "", http_client=http, max_sse_event_size=MAX_EVENT_BYTES, keep_open_on_network_error=True
            )
        client = Client(server, validate_tool_results=False, cache=None, middleware=[_shield_listing])
        await stack.enter_async_context(client)
        stderr.has_started = True
        return client

    async def _read_status(self, response: "httpx2.Response") -> None:
        """The SDK reports every HTTP error but 404 alike, as if the server had refused the request's content."""
        import httpx2

        request, status = response.request, response.status_code
        if request.method != "POST":
            return
        whose, fix = "the broker's credentials", f"Check connectors.{self._name}.headers."
        if self._auth:
            whose, fix = (
                "this person's account",
                "Call it again: if they have to connect anew, the task waits for that.",
            )
        # Within a session, a 403 is about one call.
        is_refused = status == 401 or (status == 403 and not self._ready.done())
        self._refusal = f"{self._name} refused {whose} ({status}). {fix}" if is_refused else ""
        if status in GATEWAY_ERRORS and self._ready.done():
            raise httpx2.RemoteProtocolError(f"A gateway answered {status}.", request=request)
        # Many servers answer a session that they have lost with 400. A ping has nothing else in it to be wrong.
        if status == 400 and "mcp-session-id" in request.headers:
            is_ping = orjson.loads(request.content).get("method") == "ping"
            if is_ping and METHOD_NOT_FOUND not in await response.aread():
                response.status_code = 404


async def _shield_listing(message: "MCPMessage[Any]", call_next: "SendNext") -> Json:
    """The SDK refuses a whole listing for one odd tool. So it gets only what it needs of each, with the rest aside."""
    result = await call_next(message)
    if message.method != "tools/list":
        return result
    return result | {"tools": [_outline(tool) for tool in result.get("tools") or () if isinstance(tool, dict)]}


def _outline(tool: Json) -> Json:
    """The SDK reads the properties for those that a call has to repeat in its headers."""
    try:
        properties = {name: form for name, form in tool["inputSchema"]["properties"].items() if isinstance(form, dict)}
    except (KeyError, TypeError, AttributeError):
        properties = {}
    schema = {"type": "object", "properties": properties}
    return {"name": str(tool.get("name")), "inputSchema": schema, "_meta": {"listed": tool}}


def cause(error: BaseException) -> str:
    """For the log. The SDK wraps a failure in a group for each of its layers."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) if isinstance(error, ToolError) else repr(error)

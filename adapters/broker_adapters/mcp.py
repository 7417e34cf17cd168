"""An agent behind an MCP tool, over stdio or HTTP. Such agents have no common shape, so each part is a setting."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from decimal import Decimal, InvalidOperation
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, model_validator

from broker.executor import Adapter, ConfigPath, Done, Failed, Guarantees, Json, Result, Run

if TYPE_CHECKING:
    from mcp import Client
    from mcp.types import CallToolResult


class McpAgent(Adapter):
    url: str | None = Field(default=None, pattern="^https?://")
    headers: dict[str, str] = Field(default_factory=dict, repr=False)
    command: list[str] | None = Field(default=None, min_length=1)
    """The operator's trusted code: it runs unconfined."""
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    cwd: ConfigPath = Field(default=Path(), validate_default=True)
    tool: str = "run"
    argument: str = "prompt"
    """The argument that takes the task's input."""
    arguments: Json = Field(default_factory=dict)
    """Fixed arguments beside it."""
    result: str | None = None
    """A dotted path to the answer in the tool's structured result. Default: its text."""
    reported_cost: str | None = None
    """A dotted path to the cost in USD that the agent reports."""
    idempotent: bool = False
    connect_timeout_s: float = Field(default=30, gt=0)

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if (self.url is None) == (self.command is None):
            raise ValueError("give either `url` or `command`")
        return self

    @property
    def guarantees(self) -> Guarantees:
        return Guarantees(resumable=self.idempotent)

    async def run(self, run: Run) -> Result:
        async def relay(progress: float, total: float | None, message: str | None) -> None:
            await run.emit("agent.progress", {"done": progress, "total": total, "text": message})

        # The SDK takes over a second to import, which would stall every other task.
        await asyncio.to_thread(import_module, "mcp")
        connected, reply = False, None
        try:
            async with asyncio.timeout(self.connect_timeout_s) as connecting, self._client() as client:
                connecting.reschedule(None)
                connected = True
                arguments = self.arguments | {self.argument: run.task.input}
                reply = await client.call_tool(self.tool, arguments, progress_callback=relay)
        except Exception as error:
            if not connected:
                return Failed(f"The MCP agent cannot be reached: {_cause(error)}", never_started=True)
            if reply is None:
                return Failed(f"The MCP agent failed: {_cause(error)}")
        assert reply
        return self._read(reply)

    @asynccontextmanager
    async def _client(self) -> AsyncIterator["Client"]:
        import httpx2
        from mcp import Client, StdioServerParameters
        from mcp.client.streamable_http import streamable_http_client

        async with AsyncExitStack() as stack:
            server: Any
            if self.command:
                server = StdioServerParameters(
                    command=self.command[0], args=self.command[1:], env=self.env, cwd=self.cwd
                )
            else:
                # The task's own timeout is the only one on a call.
                http = await stack.enter_async_context(httpx2.AsyncClient(headers=self.headers, timeout=None))
                server = streamable_http_client(self.url or "", http_client=http, max_sse_event_size=16 * 2**20)
            yield await stack.enter_async_context(Client(server, validate_tool_results=False))

    def _read(self, reply: "CallToolResult") -> Result:
        text = "\n".join(block.text for block in reply.content if block.type == "text")
        structured = reply.structured_content or _json_or_none(text)
        cost = _as_decimal(_at(structured, self.reported_cost)) if self.reported_cost else None
        if reply.is_error:
            return Failed(f"The MCP agent reported an error: {text[:2000]}", reported_cost_usd=cost)
        answer = _at(structured, self.result) if self.result else text or structured or ""
        if answer is None:
            error = f"The MCP agent's result has nothing at {self.result!r}. Correct the executor's `result`."
            return Failed(error, detail={"reply": text}, reported_cost_usd=cost)
        return Done(answer if isinstance(answer, str) else json.dumps(answer), reported_cost_usd=cost)


def _at(value: Any, path: str) -> Any:
    try:
        for step in path.split("."):
            value = value[int(step)] if isinstance(value, list) else value[step]
    except (LookupError, TypeError, ValueError):
        return None
    return value


def _json_or_none(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _as_decimal(value: Any) -> Decimal | None:
    try:
        return Decimal(str(value))
    except InvalidOperation:
        return None


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return "it did not answer in time" if isinstance(error, TimeoutError) else str(error) or type(error).__name__

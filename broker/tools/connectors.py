"""MCP servers whose tools join the catalogue as CONNECTOR.TOOL."""

import asyncio
import logging
import re
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from broker.config.tools import ConnectorConfig
from broker.executor import Image, Json, ToolResult, ToolSpec
from broker.outbound import permitted_addresses
from broker.policy import effects
from broker.policy.patterns import matches
from broker.sandbox.proxy import Proxy
from broker.tools.input_schema import InputSchema
from broker.tools.mcp_session import CONNECT_TIMEOUT_S, McpSession, cause
from broker.tools.tool import Tool, ToolContext, ToolError
from broker.util.jsontext import dumps

if TYPE_CHECKING:
    import httpx2
    from mcp import types

log = logging.getLogger(__name__)

RELIST_S = 300
RETRY_S = 5
MAX_DESCRIPTION_CHARS = 2000
_NAME = re.compile(r"[\w./-]{1,128}")


class Connector:
    """One configured MCP server, and the tools that it last listed."""

    def __init__(self, name: str, config: ConnectorConfig, folder: Path, auth: "httpx2.Auth | None" = None) -> None:
        self.name, self.config = name, config
        self.tools: dict[str, Tool] = {}
        self.failure = ""
        """Why the latest listing failed."""
        # For a connector that runs once for each task, this one only lists the tools. Its proxy leads nowhere.
        self._shared = McpSession(name, config, folder, self._command(proxy="http://127.0.0.1:9"), auth)
        self._listing: asyncio.Task[None] | None = None
        self.left_out: dict[str, str] = {}
        """The tools that cannot be used, each with the reason."""
        self._listed: list[Json] = []
        self._stale_at = 0.0
        self._has_tried = False

    def refresh(self) -> None:
        if time.monotonic() >= self._stale_at and (self._listing is None or self._listing.done()):
            self._listing = asyncio.create_task(self._list())

    async def ready(self) -> None:
        """Waits only for the first listing, so that a server that is down does not hold up every task."""
        self.refresh()
        if self._listing and not self._has_tried:
            await asyncio.wait([self._listing])

    async def close(self) -> None:
        if self._listing:
            self._listing.cancel()
        await self._shared.close()

    async def _list(self) -> None:
        try:
            async with asyncio.timeout(2 * CONNECT_TIMEOUT_S):
                listed = await self._shared.tools()
            if listed != self._listed:
                self.tools, self._listed = await asyncio.to_thread(self._usable, listed), listed
            self._stale_at, self.failure = time.monotonic() + RELIST_S, ""
            if self.config.per_task:
                await self._shared.close()
        except Exception as error:
            self.failure = self._shared.failure or cause(error)
            log.warning("a connector's tools cannot be listed", extra={"connector": self.name, "error": cause(error)})
            self._stale_at = time.monotonic() + RETRY_S
            # A server that does one thing at a time is not dead while it works on a call.
            if not self._shared.open_calls:
                await self._shared.close()
        self._has_tried = True

    def _usable(self, listed: Sequence[Json]) -> dict[str, Tool]:
        tools, self.left_out = {}, {}
        for entry in listed:
            name = str(entry.get("name") or "")
            try:
                if _among(name, self.config.tools):
                    tools[f"{self.name}.{name}"] = self._as_tool(name, entry)
            except ValueError as error:
                self.left_out[name[:200]] = str(error)
                about = {"connector": self.name, "tool": name[:200], "error": str(error)}
                log.warning("a connector's tool is left out", extra=about)
        return tools

    def _as_tool(self, name: str, listed: Json) -> Tool:
        """Raises `ValueError` for one that cannot be used."""
        if not _NAME.fullmatch(name):
            raise ValueError("its name is not 1 to 128 letters, digits and the signs _ . / -")
        schema = InputSchema(listed.get("inputSchema") or {})
        config, among = self.config, partial(_among, name)
        effect = effects.of_connectors_tool(name, config)
        repeatable = effect == "reads" or among(config.idempotent)

        def prepare(context: ToolContext, args: Json) -> Json:
            # Policy has to see a default that the server would fill in.
            if fault := schema.misfit(schema.defaults | args):
                raise ToolError(f"The arguments are wrong {fault}. Correct them and call again.")
            return schema.defaults | args

        async def run(context: ToolContext, args: Json) -> ToolResult:
            session = await self._own_session(context) if config.per_task else self._shared
            return _as_result(await session.call(name, args, repeatable=repeatable))

        description = str(listed.get("description") or "")[:MAX_DESCRIPTION_CHARS]
        category, polling = config.category or self.name, among(config.polling)
        spec = ToolSpec(f"{self.name}.{name}", description, schema.shown, effect, category, polling)
        return Tool(
            spec, prepare, run, repeatable, needs_task=config.per_task, timeout_s=config.timeout_s, data=config.data
        )

    async def _own_session(self, context: ToolContext) -> McpSession:
        async with context.sessions.setdefault(f"starting {self.name}", asyncio.Lock()):
            if self.name not in context.sessions:
                folder = Path(context.resources.enter_context(TemporaryDirectory(ignore_cleanup_errors=True)))
                way_out = Proxy(partial(permitted_addresses, context.store, context.scope))
                context.resources.callback(way_out.close)
                proxy = await asyncio.get_running_loop().create_server(way_out.protocol, "127.0.0.1", 0)
                context.resources.callback(proxy.close)
                command = self._command(proxy=f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
                context.sessions[self.name] = McpSession(self.name, self.config, folder, command)
                context.resources.push_async_callback(context.sessions[self.name].close)
        session: McpSession = context.sessions[self.name]
        return session

    def _command(self, proxy: str) -> list[str]:
        return [part.replace("{proxy}", proxy) for part in self.config.command or ()]


def _among(name: str, patterns: Sequence[str]) -> bool:
    return any(matches(pattern, name) for pattern in patterns)


def _as_result(reply: "types.CallToolResult") -> ToolResult:
    texts, images = [], []
    for block in reply.content:
        if block.type == "text":
            texts.append(block.text)
        elif block.type == "image":
            images.append(Image(block.mime_type, block.data))
        elif block.type == "resource":
            texts.append(getattr(block.resource, "text", f"[binary resource {block.resource.uri}]"))
        else:
            texts.append(f"[{block.type} {getattr(block, 'uri', '')}]")
    structured = reply.structured_content
    text = "\n".join(texts) or ("" if structured is None else dumps(structured))
    return ToolResult(text, bool(reply.is_error), structured=structured, images=images)

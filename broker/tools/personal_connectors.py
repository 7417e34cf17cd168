"""Connectors that are reached with each person's own grant. People share no session, and no list of tools."""

import asyncio
import time
from collections.abc import AsyncGenerator, Mapping
from dataclasses import replace

import httpx2

from broker.config import Config
from broker.errors import MustWait
from broker.executor import CONNECT_TOOL, Effect, Json, ToolResult, ToolSpec
from broker.scope import CallScope
from broker.store import Store
from broker.tools.connectors import Connector
from broker.tools.grants import Grant
from broker.tools.tool import Tool, ToolContext, ToolError
from broker.util.jsontext import dumps, loads
from broker.util.redaction import redact

IDLE_S = 600


class ConnectionNeeded(MustWait):
    """The call waits for a person to connect their account."""

    def __init__(self, grant: Grant, config: Config) -> None:
        page = f"{config.public_url}/account" if config.public_url else "/account in the broker's console"
        super().__init__(f"{grant.person} has to connect their {grant.connector} account first, at {page}.")
        self.detail = {"connector": grant.connector, "principal": grant.person, "reason": str(self)}


class PersonalConnector:
    """One configured server, with a connection for each person who has used it lately."""

    def __init__(self, name: str, config: Config, store: Store) -> None:
        self.name, self._config, self._store = name, config, store
        self._open: dict[str, _Connection] = {}
        self._closing: set[asyncio.Task[None]] = set()

    def serves(self, config: Config) -> bool:
        """Whether it can stay as it is after a reload."""
        old = self._config
        return (old.connectors[self.name], old.encryption_key) == (config.connectors[self.name], config.encryption_key)

    async def tools(self, scope: CallScope) -> Mapping[str, Tool]:
        """A server lists its tools only to someone who has connected. Anyone else gets one that asks them to."""
        if connection := await self._connection(scope):
            return connection.tools
        return {(name := f"{self.name}.{CONNECT_TOOL}"): self._stand_in(name, scope)}

    async def find(self, name: str, scope: CallScope) -> Tool | None:
        if (connection := await self._connection(scope)) is None:
            return self._stand_in(name, scope)
        if tool := connection.tools.get(name):
            return replace(tool, run=lambda context, args: connection.run(tool, context, args))
        if name != f"{self.name}.{CONNECT_TOOL}":
            return None

        async def confirm(context: ToolContext, args: Json) -> ToolResult:
            return ToolResult(f"The account is connected. Go on with the tools of {self.name}.")

        return replace(self._stand_in(name, scope), run=confirm, waits_for=None)

    async def close(self) -> None:
        await asyncio.gather(*self._closing, *(connection.close() for connection in self._open.values()))

    def _grant(self, scope: CallScope) -> Grant:
        return Grant(self._store, self._config, scope.actor.on_behalf_of or scope.actor.principal, self.name)

    async def _connection(self, scope: CallScope) -> "_Connection | None":
        grant = self._grant(scope)
        is_connected = await grant.current() is not None
        for person, each in list(self._open.items()):
            if each.is_idle or (person == grant.person and not is_connected):
                self._closing.add(closing := asyncio.create_task(self._open.pop(person).close()))
                closing.add_done_callback(self._closing.discard)
        if not is_connected:
            return None
        if (connection := self._open.get(grant.person)) is None:
            connection = self._open[grant.person] = _Connection(grant, self._config)
        await connection.ready()
        return connection

    def _stand_in(self, name: str, scope: CallScope) -> Tool:
        needed = ConnectionNeeded(self._grant(scope), scope.runtime.config)

        async def refuse(context: ToolContext, args: Json) -> ToolResult:
            raise ToolError(str(needed))

        about = f"Asks the user to connect their {self.name} account. Call it if you need {self.name}'s tools."
        category = self._config.connectors[self.name].category or self.name
        effect: Effect = "reads" if name.endswith(f".{CONNECT_TOOL}") else "changes"
        spec = ToolSpec(name, about, {"type": "object", "properties": {}}, effect, category)
        return Tool(spec, lambda context, args: args, refuse, waits_for=needed)


class _Bearer(httpx2.Auth):
    """A request that gets 401 has done nothing, so it is sent once more, with a new token."""

    def __init__(self, grant: Grant) -> None:
        self._grant = grant
        self.sent: list[str] = []
        """The latest tokens, which a server could repeat in an answer."""

    async def async_auth_flow(self, request: httpx2.Request) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        tokens = await self._grant.current()
        if (yield self._signed(request, tokens.access if tokens else None)).status_code == 401 and tokens:
            renewed = await self._grant.current(refused=tokens.access)
            if renewed and renewed.access != tokens.access:
                yield self._signed(request, renewed.access)

    def _signed(self, request: httpx2.Request, token: str | None) -> httpx2.Request:
        if token:
            request.headers["Authorization"] = f"Bearer {token}"
            self.sent = self.sent if token in self.sent else [token, *self.sent[:9]]
        return request


class _Connection(Connector):
    """One person's."""

    def __init__(self, grant: Grant, config: Config) -> None:
        self._bearer, self._used_at = _Bearer(grant), time.monotonic()
        super().__init__(grant.connector, config.connectors[grant.connector], config.folder, self._bearer)

    @property
    def is_idle(self) -> bool:
        return not self._shared.open_calls and time.monotonic() - self._used_at > IDLE_S

    async def ready(self) -> None:
        self._used_at = time.monotonic()
        await super().ready()

    async def run(self, tool: Tool, context: ToolContext, args: Json) -> ToolResult:
        try:
            result = await tool.run(context, args)
        except ToolError as error:
            raise ToolError(redact(str(error), self._bearer.sent)) from None
        structured = result.structured and dumps(result.structured)
        if structured and any(token in structured for token in self._bearer.sent):
            result = replace(result, structured=loads(redact(structured, self._bearer.sent)))
        return replace(result, text=redact(result.text, self._bearer.sent))

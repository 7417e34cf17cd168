"""What an agent can reach by task token: the meter, the gate and the broker's tools, and nothing else."""

import asyncio
import socket
from collections.abc import Mapping
from functools import cached_property, partial

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from broker.api import llm
from broker.api.http import credential, problem, read_agent_json
from broker.api.mcp import content
from broker.errors import BrokerError
from broker.executor import Json, Stop, ToolResult
from broker.meter import Meter
from broker.sandbox.interface import ProtocolFactory
from broker.tasks.channel import AgentChannel, TaskTokens
from broker.util.jsontext import dumps

# The handshake revisions, which every current client speaks or falls back to. The SDK would add a second to each
# node's first agent run, for four methods.
MCP_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
METHOD_NOT_FOUND, INVALID_PARAMS = -32601, -32602
STOPPING = "The task is being stopped. Do nothing more."


class AgentListener:
    """Takes task tokens on one loopback port, both in this process's network and in each sandbox's own.

    It is opened on first use, which a broker that only runs the loop never makes.
    """

    def __init__(self, meter: Meter, tokens: TaskTokens) -> None:
        self._meter, self._tokens = meter, tokens
        self._serving: asyncio.Task[asyncio.Server] | None = None

    @cached_property
    def protocol(self) -> ProtocolFactory:
        routes = [
            *llm.routes(self._meter, self._tokens, authority=None),
            Route("/mcp", partial(_mcp, self._tokens), methods=["POST"]),
            Route("/hook", partial(_hook, self._tokens), methods=["POST"]),
        ]
        app = Starlette(routes=routes)
        config = uvicorn.Config(
            app, lifespan="off", log_config=None, access_log=False, ws="none", timeout_keep_alive=600
        )
        config.load()
        state = ServerState()
        return lambda: HttpToolsProtocol(config, state, {})

    @cached_property
    def port(self) -> int:
        listener = socket.create_server(("127.0.0.1", 0))
        self._serving = asyncio.create_task(asyncio.get_running_loop().create_server(self.protocol, sock=listener))
        return int(listener.getsockname()[1])

    async def close(self) -> None:
        if self._serving:
            (await self._serving).close()


def routes(tokens: TaskTokens) -> list[Route]:
    """For remote agents, on the main listener."""
    return [Route("/agent/mcp", partial(_mcp, tokens), methods=["POST"])]


async def _read(tokens: TaskTokens, request: Request) -> tuple[AgentChannel, Json]:
    token = credential(request.headers)
    if tokens.channel_for(token):
        body = await read_agent_json(request)
        # The task may have stopped while the body was on its way.
        if channel := tokens.channel_for(token):
            return channel, body
    raise BrokerError(401, "invalid_token", "This needs the token of a running task.")


async def _hook(tokens: TaskTokens, request: Request) -> Response:
    try:
        channel, body = await _read(tokens, request)
        return _json(await channel.serve_hook(body))
    except Stop:
        return problem(BrokerError(409, "task_not_running", STOPPING))
    except (LookupError, TypeError, ValueError, AttributeError):
        return problem(BrokerError(422, "invalid_request", "This is not what the agent's hook sends."))
    except BrokerError as error:
        return problem(error)


async def _mcp(tokens: TaskTokens, request: Request) -> Response:
    try:
        channel, message = await _read(tokens, request)
        if "id" not in message or "method" not in message:
            return Response(status_code=202)
        return _json({"jsonrpc": "2.0", "id": message["id"], **await _answer(channel, message, request.query_params)})
    except BrokerError as error:
        return problem(error)


async def _answer(channel: AgentChannel, message: Json, options: Mapping[str, str]) -> Json:
    left_out, prefix = options.get("except", "").split(","), options.get("prefix", "")
    params = message.get("params")
    params = params if isinstance(params, dict) else {}
    match message["method"]:
        case "initialize":
            asked = params.get("protocolVersion")
            version = asked if asked in MCP_VERSIONS else MCP_VERSIONS[0]
            server = {"name": "broker", "version": "1"}
            return {"result": {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": server}}
        case "ping":
            return {"result": {}}
        case "tools/list":
            served = await channel.served_tools(has_own_shell="shell" in left_out)
            return {"result": {"tools": [content.listed(spec, prefix) for spec in served if spec.name not in left_out]}}
        case "tools/call":
            name, args = params.get("name"), params.get("arguments") or {}
            if not isinstance(name, str) or not isinstance(args, dict):
                return {"error": {"code": INVALID_PARAMS, "message": "Give the tool's name and its arguments."}}
            try:
                result = await channel.serve_tool(name.removeprefix(prefix), args)
            except Stop:
                result = ToolResult(STOPPING, is_error=True)
            return {"result": content.called(result)}
    return {"error": {"code": METHOD_NOT_FOUND, "message": "Method not found"}}


def _json(body: Json) -> Response:
    return Response(dumps(body), media_type="application/json")

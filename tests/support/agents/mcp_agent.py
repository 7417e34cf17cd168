"""An MCP agent on the official SDK: over stdio, or over HTTP on the listening socket whose descriptor is given."""

import asyncio
import socket
import sys
from typing import Annotated

import httpx2
import uvicorn
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Elicit, Resolve
from pydantic import BaseModel

server = MCPServer("agent", log_level="ERROR")


@server.tool()
async def run(prompt: str, context: Context) -> str:
    await context.report_progress(1, 2, "half way")
    if prompt == "hang":
        await asyncio.sleep(600)
    if prompt == "slow":
        await asyncio.sleep(70)
    if prompt == "fail":
        raise RuntimeError("no")
    return f"echo: {prompt}"


@server.tool()
def solve(question: str, cost: float) -> dict[str, dict[str, object]]:
    return {"answer": {"text": question.upper(), "cost": cost}}


class Seats(BaseModel):
    seats: int


def ask_for_seats() -> Elicit[Seats]:
    return Elicit("How many seats?", Seats)


@server.tool()
def book(prompt: str, wanted: Annotated[Seats, Resolve(ask_for_seats)]) -> str:
    return f"{wanted.seats} for {prompt}"


@server.tool()
def quote(prompt: str, wanted: Annotated[Seats, Resolve(ask_for_seats)]) -> dict[str, float]:
    return {"cost": wanted.seats / 10}


@server.tool()
async def borrow(prompt: str, context: Context) -> str:
    """Calls the broker's tool that the prompt names."""
    access = context.request_context.meta["harness-broker/access"]
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {access['token']}"}, timeout=60) as http,
        Client(streamable_http_client(access["mcp_url"], http_client=http)) as client,
    ):
        names = [tool.name for tool in (await client.list_tools()).tools]
        result = await client.call_tool(prompt, {"url": "http://unlisted.invalid/"})
    return f"{access['token'][::-1]}|{','.join(names)}|{result.content[0].text}"


if __name__ == "__main__":
    if sys.argv[1:]:
        config = uvicorn.Config(server.streamable_http_app(stateless_http=True), log_level="error")
        uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
    else:
        server.run()

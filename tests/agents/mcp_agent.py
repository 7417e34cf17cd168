"""An MCP agent on the official SDK: over stdio, or over HTTP on the listening socket whose descriptor is given."""

import asyncio
import socket
import sys

import uvicorn
from mcp.server import MCPServer
from mcp.server.mcpserver import Context

server = MCPServer("agent", log_level="ERROR")


@server.tool()
async def run(prompt: str, context: Context) -> str:
    await context.report_progress(1, 2, "half way")
    if prompt == "hang":
        await asyncio.sleep(600)
    if prompt == "fail":
        raise RuntimeError("no")
    return f"echo: {prompt}"


@server.tool()
def solve(question: str, cost: float) -> dict[str, dict[str, object]]:
    return {"answer": {"text": question.upper(), "cost": cost}}


if __name__ == "__main__":
    if sys.argv[1:]:
        config = uvicorn.Config(server.streamable_http_app(stateless_http=True), log_level="error")
        uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
    else:
        server.run()

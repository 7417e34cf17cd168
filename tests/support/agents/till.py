"""An MCP server over HTTP with one tool that must never run twice, and a list of the times that it ran."""

import socket
import sys

import uvicorn
from mcp.server.mcpserver import MCPServer
from starlette.responses import JSONResponse

server, paid = MCPServer("till", log_level="ERROR"), []


@server.tool()
def refund(order: str) -> str:
    paid.append(order)
    return "refunded"


@server.custom_route("/paid", methods=["GET"])
async def list_paid(request):
    return JSONResponse(paid)


app = server.streamable_http_app(stateless_http=True, json_response=True)
uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([socket.socket(fileno=int(sys.argv[1]))])

"""A connector on the official SDK. Its first argument is a log file, and its second how many more tools to offer."""

import asyncio
import os
import sys
from pathlib import Path

from mcp.server import MCPServer

server = MCPServer("crm", log_level="ERROR")
arrived = asyncio.Barrier(2)


def log(line):
    with Path(sys.argv[1]).open("a") as file:
        file.write(f"{line}\n")


@server.tool()
def lookup(customer: str) -> dict[str, object]:
    """Look a customer up."""
    return {"customer": customer, "pid": os.getpid()}


@server.tool()
def refund(amount: int = 500) -> str:
    """Pay money back."""
    log(f"refund {amount}")
    return "refunded"


@server.tool()
async def meet() -> str:
    """Returns only once two calls are in it."""
    await arrived.wait()
    log("met")
    return "met"


@server.tool()
def status() -> str:
    return "pending"


@server.tool()
async def hang() -> str:
    await asyncio.sleep(600)


@server.tool()
def die() -> str:
    log("died")
    os._exit(1)


for number in range(int(sys.argv[2])):
    server.tool(f"report_{number}", description=f"Make the quarterly report for region{number}x.")(status)

server.run()

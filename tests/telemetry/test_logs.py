"""The server's log is JSON alone, and holds no prompt."""

import json
import sys

import pytest

from broker.testing import calls, says
from tests.support import submit

TALKATIVE_SERVER = """
import sys
from mcp.server import MCPServer

server = MCPServer("crm")

@server.tool()
def run(prompt: str) -> str:
    print(prompt, "x" * 200_000, file=sys.stderr, flush=True)
    return "heard"

server.run()
"""
RULES = "p, app, delegate, executor/*, allow"


def lines(broker):
    broker.stop()
    return [json.loads(line) for line in broker.log_path.read_text().splitlines()]


@pytest.mark.parametrize("level", ["info", "debug"])
def test_what_an_mcp_server_writes_is_logged_only_at_debug(start, provider, level):
    server = {"command": [sys.executable, "-c", TALKATIVE_SERVER]}
    executors = {"loop": {"adapter": "loop", "model": "fast"}, "agent": {"adapter": "mcp", "cost_usd": 0, **server}}
    provider.script = [calls("crm.run", {"prompt": "Ada Example"}), says("ok")]
    options = {"own_process": True, "command": ("serve", "--log-level", level)}
    broker = start(RULES, executors=executors, connectors={"crm": server}, **options)
    assert submit(broker, executor="loop")["output"] == "ok" and "heard" in provider.asked[1].tool_results[0]
    assert submit(broker, "Ada Example", executor="agent")["output"] == "heard"
    quoting = [line["program"] for line in lines(broker) if "Ada Example" in str(line)]
    assert quoting == (["Connector crm", "An MCP agent"] if level == "debug" else [])


def test_an_mcp_server_that_does_not_start_says_why(start):
    agent = {"adapter": "mcp", "cost_usd": 0, "command": [sys.executable, "-c", "import no_such_module"]}
    broker = start(RULES, executors={"agent": agent}, own_process=True)
    assert submit(broker)["status"] == "failed"
    assert [line["level"] for line in lines(broker) if "named 'no_such_module'" in line["message"]] == ["warning"]

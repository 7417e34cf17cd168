"""Config entries for the agents in this folder."""

import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
MCP_COMMAND = [sys.executable, str(HERE / "mcp_agent.py")]
MCP = {"adapter": "mcp", "command": MCP_COMMAND, "cost_usd": "0.05"}
CHAT_SCRIPT = {
    "adapter": "command",
    "command": ["python3", str(HERE / "chat_script.py")],
    "mounts": [str(HERE)],
    "model": "fast",
}


def shell_agent(script, **settings):
    return {"adapter": "command", "command": ["bash", "-c", script], **settings}

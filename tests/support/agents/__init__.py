"""Config entries for the agents in this folder."""

import json
import socket
import subprocess
import sys
import sysconfig
from contextlib import contextmanager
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
LIBRARIES = sysconfig.get_path("purelib")
ACP = {
    "adapter": "acp",
    "command": [str(Path(sys.executable).resolve()), str(HERE / "acp_agent.py")],
    "env": {"PYTHONPATH": LIBRARIES, "URL": "{url}/llm/v1/chat/completions", "KEY": "{token}", "MODEL": "{model}"},
    "mounts": [str(HERE), LIBRARIES],
    "model": "fast",
}


@contextmanager
def served(script):
    """Runs one of the HTTP agents, and yields its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, str(HERE / script), str(listener.fileno())]
        process = subprocess.Popen(command, pass_fds=[listener.fileno()])
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()
            process.wait()


def restart_with_public_url(broker):
    config = json.loads(broker.config_path.read_text()) | {"public_url": broker.url}
    broker.stop()
    broker.config_path.write_text(json.dumps(config))
    broker.start()


def shell_agent(script, **settings):
    return {"adapter": "command", "command": ["bash", "-c", script], **settings}

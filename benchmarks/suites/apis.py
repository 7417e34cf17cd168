"""What the same task costs the broker through each API."""

import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial

from benchmarks import stage
from benchmarks.figures import Figure
from benchmarks.load import UNIQUE, Target, cpu_ms_each, in_turns

COUNT = 500
MODERN = "2026-07-28"
ENVELOPE = {"io.modelcontextprotocol/protocolVersion": MODERN, "io.modelcontextprotocol/clientCapabilities": {}}


def call(method: str, params: object) -> dict[str, object]:
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def measure() -> Iterator[Figure]:
    task = stage.REFERENCE_TASK
    text, options = task["input"], {"broker": {"files": task["files"]}}
    tool, message = {"name": "run_task", "arguments": task}, {"role": "ROLE_USER", "parts": [{"text": text}]}
    accept = {"Accept": "application/json, text/event-stream"}
    modern = accept | {"MCP-Protocol-Version": MODERN, "Mcp-Method": "tools/call", "Mcp-Name": "run_task"}
    apis = {
        "Responses": ("/openai/v1/responses", {"input": text, **options}, {}),
        "Chat Completions": (
            "/openai/v1/chat/completions",
            {"messages": [{"role": "user", "content": text}], **options},
            {},
        ),
        f"MCP {MODERN}": ("/mcp", call("tools/call", tool | {"_meta": ENVELOPE}), modern),
        "MCP 2025-11-25": ("/mcp", call("tools/call", tool), accept | {"MCP-Protocol-Version": "2025-11-25"}),
        "A2A": (
            "/a2a",
            call("SendMessage", {"message": message | {"messageId": UNIQUE, "metadata": options}}),
            {"A2A-Version": "1.0"},
        ),
    }
    with stage.provider() as provider, stage.broker(provider) as broker:
        key = {"Authorization": f"Bearer {broker.key('app')}"}
        targets = [
            Target(broker.url + path, broker.process.pid, body, b'"Done."', headers | key)
            for path, body, headers in (("/v1/tasks?wait=60", task, {}), *apis.values())
        ]
        rest, *others = in_turns(*(partial(cpu_ms_each, target, COUNT) for target in targets))
        for name, cpu in zip(apis, others, strict=True):
            yield Figure(f"Reference task through {name}, CPU", cpu, "ms", ("REST", rest), times_less=0.5)
        env = {"BROKER_URL": broker.url, "BROKER_KEY": broker.key("app")}
        for arguments in ("--help", "whoami"):
            yield Figure(f"broker {arguments}, wall time", min(wall_ms(arguments, env) for _ in range(3)), "ms")


def wall_ms(arguments: str, env: dict[str, str]) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "broker", arguments], env=env, check=True, capture_output=True)
    return (time.perf_counter() - started) * 1000

"""What the same task costs the broker through each door."""

import asyncio
import json
import subprocess
import sys
import time
from collections.abc import Iterator

import aiohttp

from benchmarks import stage
from benchmarks.figures import Figure
from benchmarks.load import CONCURRENCY, cpu_seconds
from broker.testing import LocalBroker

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
    doors = {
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
            call("SendMessage", {"message": message | {"messageId": "{number}", "metadata": options}}),
            {"A2A-Version": "1.0"},
        ),
    }
    with stage.provider() as provider, stage.broker(provider) as broker:
        baseline = "REST", cpu_ms_each(broker, "/v1/tasks?wait=60", task, {})
        for name, request in doors.items():
            cpu = cpu_ms_each(broker, *request)
            yield Figure(f"Reference task through {name}, CPU", cpu, "ms", baseline, times_less=0.5)
        env = {"BROKER_URL": broker.url, "BROKER_KEY": broker.key("app")}
        for arguments in ("--help", "whoami"):
            yield Figure(f"broker {arguments}, wall time", min(wall_ms(arguments, env) for _ in range(3)), "ms")


def cpu_ms_each(broker: LocalBroker, path: str, body: object, headers: dict[str, str]) -> float:
    """Each request has a number of its own, since A2A runs a repeated message only once."""
    text = json.dumps(body)
    headers = headers | {"Authorization": f"Bearer {broker.key('app')}", "Content-Type": "application/json"}

    async def send(numbers: Iterator[int]) -> None:
        async def worker() -> None:
            for number in numbers:
                async with session.post(broker.url + path, data=text.replace("{number}", str(number))) as response:
                    if '"Done."' not in (reply := await response.text()):
                        raise RuntimeError(f"{path} answered {response.status}: {reply[:500]}")

        async with aiohttp.ClientSession(headers=headers) as session:
            await asyncio.gather(*(worker() for _ in range(CONCURRENCY)))

    asyncio.run(send(iter(range(-CONCURRENCY, 0))))
    before = cpu_seconds(broker.process.pid)
    asyncio.run(send(iter(range(COUNT))))
    return (cpu_seconds(broker.process.pid) - before) / COUNT * 1000


def wall_ms(arguments: str, env: dict[str, str]) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "broker", arguments], env=env, check=True, capture_output=True)
    return (time.perf_counter() - started) * 1000

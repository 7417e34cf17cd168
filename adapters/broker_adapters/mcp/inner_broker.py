"""Another broker as the agent. Its call returns when its task is held up, and that task then goes on by itself."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING

from broker.executor import UNATTENDED_WAITS, Json
from broker_adapters.mcp.open_call import OpenCall
from broker_adapters.remote import CANCEL_TIMEOUT_S, POLL_S

if TYPE_CHECKING:
    from mcp import Client
    from mcp.types import CallToolResult

UNFINISHED = ("queued", "running", "waiting")
WAIT_S = 30
ANSWER_FORM = {"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]}


def is_broker(client: "Client") -> bool:
    return client.server_info is not None and client.server_info.name == "harness-broker"


def is_unfinished(client: "Client", reply: "CallToolResult") -> bool:
    return is_broker(client) and _task(reply).get("status") in UNFINISHED


async def see_through(call: OpenCall, client: "Client", task_id: str) -> "CallToolResult":
    """The reply about the task once it has ended."""
    about = {"task_id": task_id}
    try:
        while is_unfinished(client, reply := await _look(client, about)):
            task = _task(reply)
            if task["waiting_for"] == "input":
                call.saved |= {"inner_task": task_id, "round_start": call.position}
                said = await call.answer_to({"message": task["waiting"]["question"], "requestedSchema": ANSWER_FORM})
                await client.call_tool("answer_task", about | {"text": said["content"]["answer"], "wait_s": 0})
            elif task["waiting_for"] not in (None, *UNATTENDED_WAITS):
                text = f"The agent waits for {task['waiting_for']}. See {task['url']}"
                await call.run.emit("agent.progress", {"text": text})
                async with call.run.waiting():
                    while _task(await _look(client, about, wait_s=0)).get("waiting") == task["waiting"]:
                        await asyncio.sleep(POLL_S)
        return reply
    except BaseException:
        if not call.is_parked:
            with suppress(Exception):
                async with asyncio.timeout(CANCEL_TIMEOUT_S):
                    await client.call_tool("cancel_task", about)
        raise


async def _look(client: "Client", about: Json, wait_s: float = WAIT_S) -> "CallToolResult":
    """A wait of hours has to outlast a restart of the other broker."""
    from mcp import MCPError

    while True:
        with suppress(MCPError):
            return await client.call_tool("get_task", about | {"wait_s": wait_s})
        await asyncio.sleep(POLL_S)


def _task(reply: "CallToolResult") -> Json:
    return dict(reply.structured_content or {})

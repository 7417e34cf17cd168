"""A remote agent that speaks A2A. It needs the extra `a2a`."""

import asyncio
import json
from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack, aclosing, nullcontext, suppress
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from uuid import uuid4

from pydantic import Field

from broker.executor import Done, Failed, Json, Parked, Result, Run, Stop
from broker_adapters.briefs import brief
from broker_adapters.remote import CANCEL_TIMEOUT_S, POLL_S, RemoteAgent, cause, why_unreachable

MAX_OUTPUT_CHARS = 16 * 2**20
# Someone has to grant something at the agent, such as an approval. Its task then goes on by itself.
HELD_UP = "AUTH_REQUIRED"
BUSY = ("SUBMITTED", "WORKING", HELD_UP)


@dataclass
class RemoteTask:
    """What the agent has said of its task so far."""

    id: str = ""
    context: str = ""
    state: str = "SUBMITTED"
    remark: str = ""
    artifacts: dict[str, list[str]] = field(default_factory=dict)
    size: int = 0

    def take(self, event: Json) -> None:
        [(kind, body)] = event.items()
        if kind == "message":
            self.state, self.remark = "COMPLETED", _text(body.get("parts", ()))
            return
        self.id, self.context = body.get("taskId") or body["id"], body.get("contextId", "")
        if status := body.get("status"):
            self.state = status["state"].removeprefix("TASK_STATE_")
            self.remark = _text(status.get("message", {}).get("parts", ()))
        if kind == "task":
            self.artifacts, self.size = {}, 0
        for artifact in [body["artifact"]] if "artifact" in body else body.get("artifacts", ()):
            pieces = self.artifacts.setdefault(artifact.get("artifactId", ""), [])
            if not body.get("append"):
                pieces.clear()
            pieces.append(_text(artifact.get("parts", ())))
            self.size += len(pieces[-1])
        if self.size > MAX_OUTPUT_CHARS:
            raise ValueError(f"its output is over {MAX_OUTPUT_CHARS} characters")

    def result(self) -> Result:
        if self.state == "COMPLETED":
            return Done("\n".join(map("".join, self.artifacts.values())) or self.remark)
        if self.state == "INPUT_REQUIRED":
            return Parked("input", {"question": self.remark})
        return Failed(f"The A2A agent's task ended as {self.state.lower()}. {self.remark[:2000]}".strip())


class A2aAgent(RemoteAgent):
    url: str = Field(pattern="^https?://")
    """Its card is at /.well-known/agent-card.json under this."""

    def problem(self) -> str | None:
        return None if find_spec("a2a") else "The A2A SDK is missing. Run `pip install '.[a2a]'` in a clone."

    async def probe(self) -> str | None:
        return await why_unreachable(self.url)

    async def run(self, run: Run) -> Result:
        saved, messages = await run.last_checkpoint() or {}, await run.inbox()
        if "question" in saved and not messages:
            return Parked("input", {"question": saved["question"]})
        text = "\n\n".join(messages) if "question" in saved else brief(run, messages, with_instructions=True)
        message = {"messageId": str(uuid4()), "role": "ROLE_USER", "parts": [{"text": text}], **saved.get("ids", {})}
        request = {"message": message, "metadata": self.metadata(run)}

        task = RemoteTask()
        async with AsyncExitStack() as stack:
            try:
                client = await self._connect(stack, run.trace_headers)
            except Exception as error:
                return Failed(f"The A2A agent cannot be reached: {cause(error)}", never_started=not run.task.resumed)
            try:
                await _follow(run, client, request, task)
            except Stop:
                raise
            except Exception as error:
                return Failed(f"The A2A agent failed: {cause(error)}")
            finally:
                if task.id and task.state in BUSY:
                    await _cancel(client, task.id)
        result = task.result()
        asking = {"question": task.remark, "ids": {"taskId": task.id, "contextId": task.context}}
        await run.checkpoint(asking if isinstance(result, Parked) else {})
        return result

    async def abandon(self, checkpoint: Json) -> None:
        if ids := checkpoint.get("ids"):
            async with AsyncExitStack() as stack:
                await _cancel(await self._connect(stack, {}), ids["taskId"])

    async def _connect(self, stack: AsyncExitStack, headers: Mapping[str, str]) -> Any:
        # The SDK is slow to import, which would stall every other task.
        sdk = await asyncio.to_thread(import_module, "a2a.client")
        import httpx2

        # The task's own timeout is the only one on a call.
        http = await stack.enter_async_context(httpx2.AsyncClient(headers={**self.headers, **headers}, timeout=None))
        config = sdk.ClientConfig(httpx_client=http, polling=True, supported_protocol_bindings=["JSONRPC", "HTTP+JSON"])
        async with asyncio.timeout(self.connect_timeout_s):
            return await sdk.create_client(self.url, config)


async def _follow(run: Run, client: Any, request: Json, task: RemoteTask) -> None:
    from a2a.client import A2AClientError
    from a2a.types import GetTaskRequest, SendMessageRequest
    from google.protobuf.json_format import MessageToDict, ParseDict  # type: ignore[import-untyped, unused-ignore]

    async def note(event: Json) -> None:
        before = task.remark
        task.take(event)
        if task.state in BUSY and task.remark not in ("", before):
            await run.emit("agent.progress", {"text": task.remark})

    async def look() -> None:
        await note({"task": MessageToDict(await client.get_task(GetTaskRequest(id=task.id)))})

    try:
        async with aclosing(client.send_message(ParseDict(request, SendMessageRequest()))) as stream:
            async for event in stream:
                await note(MessageToDict(event))
                if task.state == HELD_UP:
                    break
    except A2AClientError:
        # A proxy may close a quiet stream while the task goes on.
        if not task.id:
            raise
    # A stream that goes on from a question leaves out earlier artifacts.
    if task.id and "taskId" in request["message"]:
        await look()
    # An agent that does not stream is polled. That may take hours, and has to outlast a restart of the agent.
    while task.state in BUSY:
        async with run.waiting() if task.state == HELD_UP else nullcontext():
            state = task.state
            while task.state == state:
                await asyncio.sleep(POLL_S)
                with suppress(A2AClientError):
                    await look()


async def _cancel(client: Any, task_id: str) -> None:
    from a2a.types import CancelTaskRequest

    with suppress(Exception):
        async with asyncio.timeout(CANCEL_TIMEOUT_S):
            await client.cancel_task(CancelTaskRequest(id=task_id))


def _text(parts: Iterable[Json]) -> str:
    """A file is named, not fetched."""
    return "".join(
        json.dumps(part["data"]) if "data" in part else part.get("text") or part.get("url") or part.get("filename", "")
        for part in parts
    )

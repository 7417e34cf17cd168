"""An agent behind an MCP tool, over stdio or HTTP. Such agents have no common shape, so each part is a setting."""

import asyncio
import json
import shutil
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from decimal import Decimal, InvalidOperation
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, model_validator

from broker.executor import ConfigPath, Done, Failed, Json, Result, Run, StderrLog
from broker_adapters.briefs import brief
from broker_adapters.mcp import inner_broker, questions
from broker_adapters.mcp.open_call import OpenCall
from broker_adapters.remote import RemoteAgent, cause, why_unreachable

if TYPE_CHECKING:
    from mcp import Client
    from mcp.types import CallToolResult, InputRequiredResult

MAX_ROUNDS = 20
CALL_LOST = Failed(
    "The MCP agent's call ended while the task waited for an answer, and a new one would repeat what it has done. "
    "Answer sooner, or mark the executor `idempotent`.",
    "interrupted",
)


class McpAgent(RemoteAgent):
    url: str | None = Field(default=None, pattern="^https?://")
    command: list[str] | None = Field(default=None, min_length=1)
    """The operator's trusted code: it runs unconfined."""
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    cwd: ConfigPath = Field(default=Path(), validate_default=True)
    tool: str = "run"
    argument: str = "prompt"
    """The argument that takes the task's input."""
    arguments: Json = Field(default_factory=dict)
    """Fixed arguments beside it."""
    result: str | None = None
    """A dotted path to the answer in the tool's structured result. Default: its text."""
    reported_cost: str | None = None
    """A dotted path to the cost in USD that the agent reports."""

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if (self.url is None) == (self.command is None):
            raise ValueError("give either `url` or `command`")
        return self

    async def probe(self) -> str | None:
        if self.url:
            return await why_unreachable(self.url)
        assert self.command
        name = self.command[0]
        if shutil.which(self.cwd / name if "/" in name else name, path=self.env.get("PATH")):
            return None
        return f"Its program {Path(name).name!r} is missing. Install it, or correct `command`."

    async def run(self, run: Run) -> Result:
        # The SDK takes over a second to import, which would stall every other task.
        await asyncio.to_thread(import_module, "mcp")
        saved, messages = await run.last_checkpoint(), await run.inbox()
        if not saved:
            text = brief(run, messages, with_instructions=True)
            saved = {"input": text, "given": [], "asked": {}, "state": None, "round_start": 0}
        elif question := saved.pop("pending", None):
            for unsent in messages[:-1]:
                await run.emit("agent.progress", {"text": f"The agent takes only answers, and was not sent: {unsent}"})
            answer = questions.answer(question, messages[-1]) if messages else None
            if answer is None:
                return questions.ask(question, again=bool(messages))
            saved["given"].append({"question": question, "answer": answer})
            await run.checkpoint(saved)

        if saved.get("asks_in_call") and not self.idempotent:
            call = OpenCall.resume(run, saved)
        else:
            call = OpenCall(run, saved, partial(self._work, self.metadata(run)))
        return await self._attend(run, call) if call else CALL_LOST

    async def abandon(self, checkpoint: Json) -> None:
        """Only another broker has a task that outlives its call."""
        if task_id := checkpoint.get("inner_task") or checkpoint.get("asking_task"):
            await asyncio.to_thread(import_module, "mcp")
            async with self._client(None) as client:
                await client.call_tool("cancel_task", {"task_id": task_id})

    async def _attend(self, run: Run, call: OpenCall) -> Result:
        try:
            if result := await call.result():
                if call.saved["given"]:
                    await run.checkpoint({})
                return result
            await run.checkpoint(call.saved)
            call.is_parked = True
            return questions.ask(call.saved["pending"])
        finally:
            if call.is_parked and call.saved.get("asks_in_call") and not self.idempotent:
                call.hold()
            else:
                await call.close()

    async def _work(self, meta: Json, call: OpenCall) -> Result:
        connected, result = False, None
        try:
            async with asyncio.timeout(self.connect_timeout_s) as connecting, self._client(call) as client:
                connecting.reschedule(None)
                connected = True
                result = await self._converse(call, client, meta)
        except Exception as error:
            if not connected:
                never_started = not call.run.task.resumed
                return Failed(f"The MCP agent cannot be reached: {cause(error)}", never_started=never_started)
            if result is None:
                return Failed(f"The MCP agent failed: {cause(error)}")
        assert result
        return result

    async def _converse(self, call: OpenCall, client: "Client", meta: Json) -> Result:
        from mcp import MCPError
        from mcp.types import INVALID_PARAMS, InputRequiredResult

        if task_id := call.saved.get("inner_task"):
            return self._read(await inner_broker.see_through(call, client, task_id))
        for _ in range(MAX_ROUNDS):
            try:
                reply = await self._round(call, client, meta)
            except MCPError as error:
                if error.code != INVALID_PARAMS or not call.saved["state"]:
                    raise
                # Its state lapsed while the task waited. It will ask again, and the answers are at hand.
                call.saved |= {"asked": {}, "state": None, "round_start": 0}
                call.position = 0
                continue
            if not isinstance(reply, InputRequiredResult):
                if inner_broker.is_unfinished(client, reply):
                    reply = await inner_broker.see_through(call, client, reply.structured_content["id"])
                return self._read(reply)
            requests = reply.input_requests or {}
            if any(request.method != "elicitation/create" for request in requests.values()):
                return Failed("The MCP agent asks for sampling or roots. Give it `share_token` to call models.")
            asked = {key: _as_question(request.params) for key, request in requests.items()}
            call.saved |= {"asked": asked, "state": reply.request_state, "round_start": call.position}
            if inner_broker.is_broker(client):
                call.saved["asking_task"] = reply.request_state
            await asyncio.sleep(0 if asked else 1)
        return Failed(f"The MCP agent still wants input after {MAX_ROUNDS} rounds.")

    async def _round(self, call: OpenCall, client: "Client", meta: Any) -> "CallToolResult | InputRequiredResult":
        from mcp.types import ElicitResult

        async def relay(progress: float, total: float | None, message: str | None) -> None:
            if not call.is_parked:
                await call.run.emit("agent.progress", {"done": progress, "total": total, "text": message})

        answers: Json = {key: ElicitResult(**await call.answer_to(q)) for key, q in call.saved["asked"].items()}
        return await client.session.call_tool(
            self.tool,
            self.arguments | {self.argument: call.saved["input"]},
            progress_callback=relay,
            input_responses=answers or None,
            request_state=call.saved["state"],
            meta=meta,
            allow_input_required=True,
        )

    @asynccontextmanager
    async def _client(self, call: OpenCall | None) -> AsyncIterator["Client"]:
        import httpx2
        from mcp import Client, StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client
        from mcp.types import ElicitResult

        async def ask_in_call(context: Any, params: Any) -> ElicitResult:
            assert call
            call.saved["asks_in_call"] = True
            return ElicitResult(**await call.answer_to(_as_question(params)))

        async with AsyncExitStack() as stack:
            server: Any
            stderr = StderrLog("An MCP agent")
            if self.command:
                process = StdioServerParameters(
                    command=self.command[0], args=self.command[1:], env=self.env, cwd=self.cwd
                )
                server = stdio_client(process, stack.enter_context(stderr).file)
            else:
                # The task's own timeout is the only one on a call.
                http = await stack.enter_async_context(httpx2.AsyncClient(headers=self.headers, timeout=None))
                server = streamable_http_client(
                    self.url or "", http_client=http, max_sse_event_size=16 * 2**20, keep_open_on_network_error=True
                )
            client = await stack.enter_async_context(
                Client(server, elicitation_callback=ask_in_call, validate_tool_results=False)
            )
            stderr.has_started = True
            yield client

    def _read(self, reply: "CallToolResult") -> Result:
        text = "\n".join(block.text for block in reply.content if block.type == "text")
        structured = reply.structured_content or questions.json_or_none(text)
        cost = _as_decimal(_at(structured, self.reported_cost)) if self.reported_cost else None
        if reply.is_error:
            return Failed(f"The MCP agent reported an error: {text[:2000]}", reported_cost_usd=cost)
        answer = _at(structured, self.result) if self.result else text or structured or ""
        if answer is None:
            error = f"The MCP agent's result has nothing at {self.result!r}. Correct the executor's `result`."
            return Failed(error, detail={"reply": text}, reported_cost_usd=cost)
        return Done(answer if isinstance(answer, str) else json.dumps(answer), reported_cost_usd=cost)


def _as_question(params: Any) -> Json:
    """Without what differs each time that the same is asked."""
    return dict(params.model_dump(mode="json", by_alias=True, exclude_none=True, exclude={"meta", "elicitation_id"}))


def _at(value: Any, path: str) -> Any:
    try:
        for step in path.split("."):
            value = value[int(step)] if isinstance(value, list) else value[step]
    except (LookupError, TypeError, ValueError):
        return None
    return value


def _as_decimal(value: Any) -> Decimal | None:
    try:
        return Decimal(str(value))
    except InvalidOperation:
        return None

"""An agent behind an MCP tool, over stdio or HTTP. Such agents have no common shape, so each part is a setting."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from decimal import Decimal, InvalidOperation
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, model_validator

from broker.executor import ConfigPath, Done, Failed, Json, Result, Run
from broker_adapters import mcp_questions
from broker_adapters.briefs import brief
from broker_adapters.remote import RemoteAgent, cause

if TYPE_CHECKING:
    from mcp import Client
    from mcp.types import CallToolResult, InputRequiredResult

MAX_ROUNDS = 20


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

    async def run(self, run: Run) -> Result:
        # The SDK takes over a second to import, which would stall every other task.
        await asyncio.to_thread(import_module, "mcp")
        saved, messages = await run.last_checkpoint(), await run.inbox()
        if not saved:
            saved = {
                "input": await brief(run, messages, with_instructions=True),
                "asked": {},
                "answers": {},
                "state": None,
            }
        elif question := _unanswered(saved):
            answer = mcp_questions.answer(question, messages[-1]) if messages else None
            if answer is None:
                return mcp_questions.ask(question, again=bool(messages))
            saved["answers"][json.dumps(question, sort_keys=True)] = answer

        meta, connected, result = self.metadata(run), False, None
        try:
            async with asyncio.timeout(self.connect_timeout_s) as connecting, self._client(run) as client:
                connecting.reschedule(None)
                connected = True
                result = await self._converse(run, client, saved, meta)
        except Exception as error:
            if not connected:
                return Failed(f"The MCP agent cannot be reached: {cause(error)}", never_started=not run.task.resumed)
            if result is None:
                return Failed(f"The MCP agent failed: {cause(error)}")
        assert result
        return result

    async def _converse(self, run: Run, client: "Client", saved: Json, meta: Json) -> Result:
        from mcp import MCPError
        from mcp.types import INVALID_PARAMS, InputRequiredResult

        for _ in range(MAX_ROUNDS):
            if question := _unanswered(saved):
                await run.checkpoint(saved)
                return mcp_questions.ask(question)
            try:
                reply = await self._call(run, client, saved, meta)
            except MCPError as error:
                if error.code != INVALID_PARAMS or not saved["state"]:
                    raise
                # Its state lapsed while the task waited. It will ask again, and the answers are at hand.
                saved |= {"asked": {}, "state": None}
                continue
            if not isinstance(reply, InputRequiredResult):
                if saved["answers"]:
                    await run.checkpoint({})
                return self._read(reply)
            requests = reply.input_requests or {}
            if any(request.method != "elicitation/create" for request in requests.values()):
                return Failed("The MCP agent asks for sampling or roots. Give it `share_token` to call models.")
            asked = {
                key: r.model_dump(mode="json", by_alias=True, exclude_none=True)["params"]
                for key, r in requests.items()
            }
            saved |= {"asked": asked, "state": reply.request_state}
            await asyncio.sleep(0 if asked else 1)
        return Failed(f"The MCP agent still wants input after {MAX_ROUNDS} rounds.")

    async def _call(self, run: Run, client: "Client", saved: Json, meta: Any) -> "CallToolResult | InputRequiredResult":
        from mcp.types import ElicitResult

        async def relay(progress: float, total: float | None, message: str | None) -> None:
            await run.emit("agent.progress", {"done": progress, "total": total, "text": message})

        answers: Json = {
            key: ElicitResult(**saved["answers"][json.dumps(question, sort_keys=True)])
            for key, question in saved["asked"].items()
        }
        return await client.session.call_tool(
            self.tool,
            self.arguments | {self.argument: saved["input"]},
            progress_callback=relay,
            input_responses=answers or None,
            request_state=saved["state"],
            meta=meta,
            allow_input_required=True,
        )

    @asynccontextmanager
    async def _client(self, run: Run) -> AsyncIterator["Client"]:
        import httpx2
        from mcp import Client, StdioServerParameters
        from mcp.client.streamable_http import streamable_http_client
        from mcp.types import ElicitResult

        async def decline(context: Any, params: Any) -> ElicitResult:
            """A server of a handshake revision asks inside an open call, which a waiting task cannot keep."""
            await run.emit("agent.progress", {"text": f"Declined a question that cannot wait: {params.message}"})
            return ElicitResult(action="decline")

        async with AsyncExitStack() as stack:
            server: Any
            if self.command:
                server = StdioServerParameters(
                    command=self.command[0], args=self.command[1:], env=self.env, cwd=self.cwd
                )
            else:
                # The task's own timeout is the only one on a call.
                http = await stack.enter_async_context(httpx2.AsyncClient(headers=self.headers, timeout=None))
                server = streamable_http_client(self.url or "", http_client=http, max_sse_event_size=16 * 2**20)
            yield await stack.enter_async_context(
                Client(server, elicitation_callback=decline, validate_tool_results=False)
            )

    def _read(self, reply: "CallToolResult") -> Result:
        text = "\n".join(block.text for block in reply.content if block.type == "text")
        structured = reply.structured_content or _json_or_none(text)
        cost = _as_decimal(_at(structured, self.reported_cost)) if self.reported_cost else None
        if reply.is_error:
            return Failed(f"The MCP agent reported an error: {text[:2000]}", reported_cost_usd=cost)
        answer = _at(structured, self.result) if self.result else text or structured or ""
        if answer is None:
            error = f"The MCP agent's result has nothing at {self.result!r}. Correct the executor's `result`."
            return Failed(error, detail={"reply": text}, reported_cost_usd=cost)
        return Done(answer if isinstance(answer, str) else json.dumps(answer), reported_cost_usd=cost)


def _unanswered(saved: Json) -> Json | None:
    return next((q for q in saved["asked"].values() if json.dumps(q, sort_keys=True) not in saved["answers"]), None)


def _at(value: Any, path: str) -> Any:
    try:
        for step in path.split("."):
            value = value[int(step)] if isinstance(value, list) else value[step]
    except (LookupError, TypeError, ValueError):
        return None
    return value


def _json_or_none(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _as_decimal(value: Any) -> Decimal | None:
    try:
        return Decimal(str(value))
    except InvalidOperation:
        return None

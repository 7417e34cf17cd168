"""The official SDK's server, with no sessions, so that any node can take any request."""

import asyncio
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any

import anyio
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS
from starlette.types import ASGIApp

from broker.api.context import RequestContext
from broker.api.http import MAX_BODY_BYTES
from broker.api.jsonrpc import REFUSED
from broker.api.mcp import content
from broker.api.mcp.tools import Toolset
from broker.api.wording import notice, question, summary
from broker.errors import BrokerError
from broker.executor import Json, ToolResult
from broker.narration import describe_event
from broker.schemas.tasks import TaskView
from broker.services import Services, protocols
from broker.util.redaction import redact

Context = ServerRequestContext[Any, Any]

INSTRUCTIONS = "Hand work to the company's agents with run_task. It runs under your key's policy and budget."
ANSWER_FORM = {"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]}

_serving: set[asyncio.Task[None]] = set()


async def start(services: Services) -> ASGIApp:
    server = Server(
        "harness-broker",
        version=version("harness-broker"),
        instructions=INSTRUCTIONS,
        on_list_tools=_list_tools,
        on_call_tool=_call_tool,
        # No argument is mirrored in a header. Without this, the SDK lists every tool before each call.
        get_tool_input_schema=lambda name: None,
    )
    # Admission and the gate make the spans.
    server.middleware.clear()
    manager = StreamableHTTPSessionManager(server, stateless=True, max_request_body_size=MAX_BODY_BYTES)
    ready = asyncio.Event()

    async def serve() -> None:
        async with manager.run():
            ready.set()
            await asyncio.Future()

    _serving.add(serving := asyncio.create_task(serve()))
    serving.add_done_callback(_serving.discard)
    await ready.wait()
    return manager.handle_request


def _toolset(context: Context) -> Toolset:
    assert context.request
    request_context = RequestContext.of(context.request)
    return Toolset(request_context, request_context.trace_headers(dict(context.meta or {})))


async def _list_tools(context: Context, params: object) -> types.ListToolsResult:
    try:
        return types.ListToolsResult.model_validate({"tools": await _toolset(context).listing()})
    except BrokerError as error:
        raise MCPError(REFUSED, error.detail, {"code": error.code, "status": error.status}) from None


async def _call_tool(
    context: Context, params: types.CallToolRequestParams
) -> types.CallToolResult | types.InputRequiredResult:
    tools, name = _toolset(context), params.name
    args = tools.context.body or params.arguments or {}
    try:
        if params.request_state:
            name, args = _as_answer(params)
        if not tools.is_about_tasks(name):
            await tools.context.drop_body()
            return types.CallToolResult.model_validate(content.called(await tools.use(name, args)))
        task_id, wait_s, is_new = await tools.act(name, args)
        del args
        await tools.context.drop_body()
        task = await _attend(context, tools.context, task_id, wait_s, is_new or bool(params.request_state))
    except BrokerError as error:
        refusal = {"error": {"code": error.code, "status": error.status, "detail": redact(error.detail)}}
        return _result(redact(error.detail), refusal, is_error=True)
    if task.waiting_for == "input" and (is_new or params.request_state) and _can_ask(context):
        form = types.ElicitRequestFormParams(message=question(task), requested_schema=ANSWER_FORM)
        # The state needs no seal: it is only a task's id, and whoever sends it is authorised afresh.
        return types.InputRequiredResult(
            input_requests={"answer": types.ElicitRequest(params=form)}, request_state=task.id
        )
    base_url = tools.context.base_url
    # A caller that waited for an answer must not take a notice for one.
    is_error = (
        task.status != "succeeded" and params.name != "cancel_task" and bool(task.ended_at or wait_s == float("inf"))
    )
    text = task.output or "" if task.status == "succeeded" else notice(task, base_url)
    return _result(text, summary(task, base_url), is_error=is_error)


def _as_answer(params: types.CallToolRequestParams) -> tuple[str, Json]:
    """The call comes again, with the answer to the task's question or a refusal to give one."""
    reply = (params.input_responses or {}).get("answer")
    if isinstance(reply, types.ElicitResult) and reply.action == "cancel":
        return "cancel_task", {"task_id": params.request_state}
    given = reply.content if isinstance(reply, types.ElicitResult) else None
    text = (given or {}).get("answer") or "The question was declined. Go on without an answer, or say why you cannot."
    return "answer_task", {"task_id": params.request_state, "text": text}


def _can_ask(context: Context) -> bool:
    """A handshake revision asks inside a session, which this server does not keep."""
    capabilities = context.session.client_capabilities
    is_modern = context.protocol_version not in HANDSHAKE_PROTOCOL_VERSIONS
    return is_modern and capabilities is not None and capabilities.elicitation is not None


async def _attend(
    context: Context, request_context: RequestContext, task_id: str, wait_s: float, owns_task: bool
) -> TaskView:
    services, caller = request_context.services, request_context.caller
    try:
        if wait_s and "progress_token" in (context.meta or {}):
            with anyio.move_on_after(wait_s):
                await _narrate(request_context, task_id, context.session.report_progress)
            wait_s = wait_s if wait_s == float("inf") else 0
        return await protocols.settled(services, caller, task_id, wait_s)
    except asyncio.CancelledError:
        # Closing the connection is how a client cancels a call, and it would never learn the task's id.
        if owns_task and request_context.has_hung_up:
            with anyio.CancelScope(shield=True):
                await services.tasks.cancel(caller, task_id)
        raise


async def _narrate(
    request_context: RequestContext, task_id: str, report: Callable[[float, None, str], Awaitable[None]]
) -> None:
    await report(1, None, f"task {task_id}")
    async for event in protocols.until_settled(request_context.services, request_context.caller, task_id):
        if line := describe_event(event.parsed()):
            await report(event.seq, None, line)


def _result(text: str, structured: Json, *, is_error: bool) -> types.CallToolResult:
    wire = content.called(ToolResult(text, is_error=is_error))
    return types.CallToolResult.model_validate(wire | {"structuredContent": structured})

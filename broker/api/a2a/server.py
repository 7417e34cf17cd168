"""The official SDK's JSON-RPC binding, over the broker's own tasks."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

from a2a import types
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import RequestHandler
from a2a.server.routes.common import DefaultServerCallContextBuilder
from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from a2a.utils import errors
from google.protobuf.json_format import MessageToDict, ParseDict  # type: ignore[import-untyped, unused-ignore]
from google.protobuf.message import Message as ProtoMessage
from starlette.requests import Request
from starlette.routing import request_response
from starlette.types import ASGIApp

from broker.api.a2a import long_texts, translation
from broker.api.a2a.card import card
from broker.api.context import RequestContext
from broker.api.wording import checked
from broker.errors import BrokerError
from broker.events import ModelRequested, ModelText
from broker.executor import Json
from broker.journal.search import Wanted
from broker.narration import describe_event
from broker.schemas import PageQuery
from broker.schemas.tasks import Message, TaskView
from broker.services import Services, protocols
from broker.services.tasks import view
from broker.util.redaction import redact

Proto = TypeVar("Proto", bound=ProtoMessage)

DEFAULT_PAGE, LARGEST_PAGE = 50, 100
ERRORS: dict[int, type[errors.A2AError]] = {
    404: errors.TaskNotFoundError,
    409: errors.UnsupportedOperationError,
    415: errors.ContentTypeNotSupportedError,
    422: errors.InvalidParamsError,
    503: errors.InternalError,
}
NO_PUSH = "Push notifications are not supported. Give a `webhook` in metadata.broker."


async def start(services: Services) -> ASGIApp:
    return request_response(JsonRpcDispatcher(Handler(), _Contexts(), enable_v0_3_compat=True).handle_requests)


class _Contexts(DefaultServerCallContextBuilder):
    def build(self, request: Request) -> ServerCallContext:
        context = super().build(request)
        context.state["context"] = RequestContext.of(request)
        return context


@contextmanager
def _answering(context: ServerCallContext) -> Iterator[RequestContext]:
    try:
        if context.tenant:
            raise BrokerError(422, "unsupported", "`tenant` is not supported. Give a `team` in metadata.broker.")
        yield context.state["context"]
    except BrokerError as error:
        fault = ERRORS.get(error.status, errors.InvalidRequestError)
        raise fault(redact(error.detail), {"code": error.code, "status": str(error.status)}) from None


class Handler(RequestHandler):
    async def on_message_send(self, params: types.SendMessageRequest, context: ServerCallContext) -> types.Task:
        with _answering(context) as request_context:
            task_id, context_id, _ = await _send(request_context, params, stream=False)
            wait_s = 0 if params.configuration.return_immediately else float("inf")
            task = await protocols.settled(request_context.services, request_context.caller, task_id, wait_s)
            return _task(request_context, task, context_id)

    async def on_message_send_stream(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Any]:
        with _answering(context) as request_context:
            async for update in _updates(request_context, *await _send(request_context, params, stream=True)):
                yield update

    async def on_subscribe_to_task(
        self, params: types.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Any]:
        with _answering(context) as request_context:
            row = await request_context.services.tasks.readable(request_context.caller, params.id)
            if row["ended_ms"]:
                raise BrokerError(409, "task_ended", "The task has ended. Read it with GetTask.")
            context_id = translation.context_of(row["id"], row["idempotency_key"])
            async for update in _updates(request_context, params.id, context_id, row["last_seq"]):
                yield update

    async def on_get_task(self, params: types.GetTaskRequest, context: ServerCallContext) -> types.Task:
        with _answering(context) as request_context:
            return await _read(request_context, params.id)

    async def on_cancel_task(self, params: types.CancelTaskRequest, context: ServerCallContext) -> types.Task:
        with _answering(context) as request_context:
            task = await request_context.services.tasks.cancel(request_context.caller, params.id)
            if task.status in ("succeeded", "failed"):
                raise errors.TaskNotCancelableError(f"The task has already {task.status}.")
            return await _read(request_context, task.id)

    async def on_list_tasks(
        self, params: types.ListTasksRequest, context: ServerCallContext
    ) -> types.ListTasksResponse:
        with _answering(context) as request_context:
            size = params.page_size if params.HasField("page_size") else DEFAULT_PAGE
            if not 0 < size <= LARGEST_PAGE:
                raise BrokerError(422, "invalid_request", f"pageSize must be from 1 to {LARGEST_PAGE}.")
            before = checked(PageQuery, {"cursor": params.page_token or None}).cursor
            ids, total = await protocols.listing(
                request_context.services, request_context.caller, _wanted(params), before, size + 1
            )
            tasks = [await _read(request_context, task_id) for task_id in ids[:size]]
            following = ids[size - 1] if len(ids) > size else ""
            return types.ListTasksResponse(tasks=tasks, page_size=size, total_size=total, next_page_token=following)

    async def on_get_extended_agent_card(self, params: object, context: ServerCallContext) -> types.AgentCard:
        with _answering(context) as request_context:
            playbooks = request_context.services.outcomes.playbooks(request_context.caller)
            return _proto(types.AgentCard, card(request_context.base_url, playbooks))

    async def _refuse_push(self, params: object, context: ServerCallContext) -> NoReturn:
        raise errors.PushNotificationNotSupportedError(NO_PUSH)

    on_create_task_push_notification_config = on_get_task_push_notification_config = _refuse_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _refuse_push


async def _send(
    request_context: RequestContext, params: types.SendMessageRequest, *, stream: bool
) -> tuple[str, str, int]:
    """Returns the task, its context, and the number of this message's event."""
    try:
        return await _submit_or_tell(request_context, params, stream=stream)
    finally:
        await request_context.drop_body()


async def _submit_or_tell(
    request_context: RequestContext, params: types.SendMessageRequest, *, stream: bool
) -> tuple[str, str, int]:
    services, caller, message = request_context.services, request_context.caller, params.message
    if params.configuration.HasField("task_push_notification_config"):
        raise errors.PushNotificationNotSupportedError(NO_PUSH)
    if not message.message_id or not message.parts:
        raise BrokerError(422, "invalid_request", "A message needs a `messageId` and at least one part.")
    sent = MessageToDict(params)
    if request_context.body:
        long_texts.put_back(sent, request_context.body)
    request = translation.as_request(sent, services.runtime.playbooks)
    if message.task_id:
        row = await services.tasks.readable(caller, message.task_id)
        context_id = translation.context_of(row["id"], row["idempotency_key"])
        if message.context_id not in ("", context_id):
            raise BrokerError(422, "invalid_request", "That task belongs to another `contextId`.")
        if request.files:
            raise BrokerError(415, "unsupported", "A task that has started takes only text, not files.")
        text = checked(Message, {"text": request.input}).text
        return row["id"], context_id, await services.tasks.tell(caller, row["id"], text, message.message_id)

    context_id = message.context_id or translation.digest(message.message_id)
    first_key, last_key = translation.key_range(context_id)
    key = first_key + translation.digest(message.message_id)
    if len(message.reference_task_ids) > 1:
        raise BrokerError(422, "unsupported", "referenceTaskIds: a task can go on from only one other.")
    request.follows = request.follows or next(iter(message.reference_task_ids), None)
    if message.context_id and not request.follows:
        if repeated := await protocols.newest_keyed(services, caller, key, key):
            return repeated, context_id, 1
        newest = await protocols.newest_keyed(services, caller, first_key, last_key)
        request.follows = newest or (context_id if context_id.startswith("task_") else None)
    request.stream |= stream
    request.team = request.team or request_context.team
    trace = request_context.trace_headers(sent.get("metadata", {}))
    task_id = await services.admission.submit(
        caller, request, idempotency_key=key, trace_headers=trace, upload=request_context.upload
    )
    return task_id, context_id, 1


async def _updates(request_context: RequestContext, task_id: str, context_id: str, after: int) -> AsyncGenerator[Any]:
    """Each model call's text replaces the last one's in the artifact, and the checked answer replaces them all."""
    services, caller = request_context.services, request_context.caller
    ids = {"taskId": task_id, "contextId": context_id}

    def written(text: str, **flags: bool) -> types.TaskArtifactUpdateEvent:
        return _proto(types.TaskArtifactUpdateEvent, ids | {"artifact": translation.artifact(text), **flags})

    yield _task(request_context, await services.tasks.get(caller, task_id), context_id)
    is_drafting = has_draft = False
    async for event in protocols.until_settled(services, caller, task_id, after):
        if isinstance(happened := event.parsed(), ModelText):
            yield written(happened.text, append=is_drafting)
            is_drafting = has_draft = True
        elif isinstance(happened, ModelRequested):
            is_drafting = False
        elif line := describe_event(happened):
            status = translation.status(ids, "WORKING", line, event.seq or 0, event.at)
            yield _proto(types.TaskStatusUpdateEvent, ids | {"status": status})
    task = await protocols.settled(services, caller, task_id)
    if has_draft or task.status == "succeeded":
        yield written(task.output or "" if task.status == "succeeded" else "", lastChunk=bool(task.ended_at))
    whole = translation.as_task(task, context_id, request_context.base_url)
    yield _proto(types.TaskStatusUpdateEvent, ids | {"status": whole["status"], "metadata": whole["metadata"]})


def _wanted(params: types.ListTasksRequest) -> Wanted:
    wanted = Wanted()
    if context_id := params.context_id:
        wanted.context = (context_id if context_id.isidentifier() else "", *translation.key_range(context_id))
    if params.status:
        asked = MessageToDict(params)["status"]
        wanted.states = [name for name, state in translation.STATES.items() if f"TASK_STATE_{state}" == asked] or [""]
    if params.HasField("status_timestamp_after"):
        wanted.changed_ms = params.status_timestamp_after.ToMilliseconds()
    return wanted


async def _read(request_context: RequestContext, task_id: str) -> types.Task:
    row = await request_context.services.tasks.readable(request_context.caller, task_id)
    return _task(request_context, view(row), translation.context_of(task_id, row["idempotency_key"]))


def _task(request_context: RequestContext, task: TaskView, context_id: str) -> types.Task:
    return _proto(types.Task, translation.as_task(task, context_id, request_context.base_url))


def _proto(shape: type[Proto], value: Json) -> Proto:
    parsed: Proto = ParseDict(value, shape())
    return parsed

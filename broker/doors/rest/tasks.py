"""`/v1/tasks`."""

from collections.abc import AsyncIterator

from sse_starlette import EventSourceResponse
from starlette.responses import Response

from broker.doors.http import attachment, idempotency_key
from broker.doors.rest.endpoint import Call, endpoint
from broker.errors import BrokerError
from broker.shapes import NumberedPageQuery, Page
from broker.shapes.tasks import EventView, FileView, Message, TaskQuery, TaskRequest, TaskView, WaitQuery


@endpoint("POST /v1/tasks", TaskView, query=WaitQuery, body=TaskRequest, status=201)
async def submit_task(call: Call) -> TaskView:
    """Submit a task. Takes the headers `Idempotency-Key` and `traceparent`."""
    headers = call.request.headers
    task_id = await call.services.admission.submit(
        call.caller, call.body, idempotency_key=idempotency_key(headers), trace_headers=headers
    )
    return await call.services.tasks.get(call.caller, task_id, call.query.wait)


@endpoint("GET /v1/tasks", Page[TaskView], query=TaskQuery)
async def list_tasks(call: Call) -> Page[TaskView]:
    """List tasks, newest first."""
    return await call.services.tasks.page(call.caller, call.query)


@endpoint("GET /v1/tasks/{id}", TaskView, query=WaitQuery)
async def get_task(call: Call) -> TaskView:
    """Read a task."""
    return await call.services.tasks.get(call.caller, call["id"], call.query.wait)


@endpoint("GET /v1/tasks/{id}/events", Page[EventView], query=NumberedPageQuery)
async def list_events(call: Call) -> Page[EventView] | Response:
    """List a task's events. With `Accept: text/event-stream`, stream them until it ends, from `Last-Event-ID`."""
    tasks, headers = call.services.tasks, call.request.headers
    if "text/event-stream" not in headers.get("accept", ""):
        return await tasks.events(call.caller, call["id"], call.query)
    after = headers.get("last-event-id") or str(call.query.cursor)
    if not after.isdecimal() or len(after) > 19:
        raise BrokerError(422, "invalid_request", "Last-Event-ID must be the `seq` of an event.")
    await tasks.readable(call.caller, call["id"])

    async def frames() -> AsyncIterator[bytes]:
        async for event in tasks.follow(call.caller, call["id"], int(after)):
            yield f"id: {event.seq}\nevent: {event.type}\ndata: {event.model_dump_json()}\n\n".encode()

    return EventSourceResponse(frames(), sep="\n")


@endpoint("POST /v1/tasks/{id}/cancel", TaskView)
async def cancel_task(call: Call) -> TaskView:
    """Cancel a task, and wait for it to stop."""
    return await call.services.tasks.cancel(call.caller, call["id"])


@endpoint("POST /v1/tasks/{id}/messages", TaskView, body=Message)
async def send_message(call: Call) -> TaskView:
    """Answer or steer a task that has not ended. Takes the header `Idempotency-Key`."""
    await call.services.tasks.tell(call.caller, call["id"], call.body.text, idempotency_key(call.request.headers))
    return await call.services.tasks.get(call.caller, call["id"])


@endpoint("GET /v1/tasks/{id}/files", Page[FileView], query=NumberedPageQuery)
async def list_files(call: Call) -> Page[FileView]:
    """List the files in a task's workspace."""
    return await call.services.tasks.files(call.caller, call["id"], call.query)


@endpoint("GET /v1/tasks/{id}/files/{path:path}")
async def download_file(call: Call) -> Response:
    """Download a file from a task's workspace."""
    return attachment(await call.services.tasks.file(call.caller, call["id"], call["path"]), call["path"])

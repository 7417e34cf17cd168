"""`/v1/tasks`."""

from collections.abc import AsyncIterator, Iterator
from typing import BinaryIO
from urllib.parse import quote

from sse_starlette import EventSourceResponse
from starlette.responses import Response, StreamingResponse

from broker.doors.rest.endpoint import Call, endpoint
from broker.errors import BrokerError
from broker.shapes import NumberedPageQuery, Page, PageQuery
from broker.shapes.tasks import EventView, FileView, Message, TaskQuery, TaskRequest, TaskView, WaitQuery

CHUNK_BYTES = 2**18


@endpoint("POST /v1/tasks", TaskView, query=WaitQuery, body=TaskRequest, status=201)
async def submit_task(call: Call) -> TaskView:
    """Submit a task. Takes the headers `Idempotency-Key` and `traceparent`."""
    headers = call.request.headers
    key = headers.get("idempotency-key")
    task_id = await call.services.admission.submit(
        call.caller, call.body, idempotency_key=key and key.strip('"'), trace_headers=headers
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
    """Answer or steer a task that has not ended."""
    return await call.services.tasks.tell(call.caller, call["id"], call.body.text)


@endpoint("GET /v1/tasks/{id}/files", Page[FileView], query=PageQuery)
async def list_files(call: Call) -> Page[FileView]:
    """List the files in a task's workspace."""
    return await call.services.tasks.files(call.caller, call["id"], call.query)


@endpoint("GET /v1/tasks/{id}/files/{path:path}")
async def download_file(call: Call) -> Response:
    """Download a file from a task's workspace."""
    return attachment(await call.services.tasks.file(call.caller, call["id"], call["path"]), call["path"])


def attachment(file: BinaryIO, path: str) -> Response:
    """An agent wrote it, so a browser must never show it in the broker's origin."""

    def chunks() -> Iterator[bytes]:
        with file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

    headers = {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(path.rpartition('/')[2], safe='')}",
        "X-Content-Type-Options": "nosniff",
        "Content-Security-Policy": "sandbox",
    }
    return StreamingResponse(chunks(), headers=headers, media_type="application/octet-stream")

"""`/v1/tasks`."""

from starlette.responses import Response

from broker.api.context import RequestContext
from broker.api.http import attachment, idempotency_key
from broker.api.rest import event_stream
from broker.api.rest.endpoint import endpoint
from broker.errors import BrokerError
from broker.schemas import NumberedPageQuery, Page
from broker.schemas.tasks import EventView, FileView, Message, TaskQuery, TaskRequest, TaskView, WaitQuery
from broker.schemas.workspaces import ChangeView, PatchQuery
from broker.services import workspaces


@endpoint("POST /v1/tasks", TaskView, query=WaitQuery, body=TaskRequest, status=201)
async def submit_task(context: RequestContext) -> TaskView:
    """Submit a task. Takes the headers `Idempotency-Key` and `traceparent`."""
    headers = context.request.headers
    task_id = await context.services.admission.submit(
        context.caller,
        context.body,
        idempotency_key=idempotency_key(headers),
        trace_headers=headers,
        upload=context.upload,
    )
    await context.drop_body()
    return await context.services.tasks.get(context.caller, task_id, context.query.wait)


@endpoint("GET /v1/tasks", Page[TaskView], query=TaskQuery)
async def list_tasks(context: RequestContext) -> Page[TaskView]:
    """List tasks, newest first."""
    return await context.services.tasks.page(context.caller, context.query)


@endpoint("GET /v1/tasks/{id}", TaskView, query=WaitQuery)
async def get_task(context: RequestContext) -> TaskView:
    """Read a task."""
    return await context.services.tasks.get(context.caller, context["id"], context.query.wait)


@endpoint("GET /v1/tasks/{id}/events", Page[EventView], query=NumberedPageQuery)
async def list_events(context: RequestContext) -> Page[EventView] | Response:
    """List a task's events. With `Accept: text/event-stream`, stream them until it ends, from `Last-Event-ID`."""
    tasks, headers = context.services.tasks, context.request.headers
    if "text/event-stream" not in headers.get("accept", ""):
        return await tasks.events(context.caller, context["id"], context.query)
    after = headers.get("last-event-id") or str(context.query.cursor)
    if not after.isdecimal() or len(after) > 19:
        raise BrokerError(422, "invalid_request", "Last-Event-ID must be the `seq` of an event.")
    await tasks.readable(context.caller, context["id"])
    return event_stream.response(tasks.follow_as(event_stream.frame, context.caller, context["id"], int(after)))


@endpoint("POST /v1/tasks/{id}/cancel", TaskView)
async def cancel_task(context: RequestContext) -> TaskView:
    """Cancel a task, and wait for it to stop."""
    return await context.services.tasks.cancel(context.caller, context["id"])


@endpoint("POST /v1/tasks/{id}/messages", TaskView, body=Message)
async def send_message(context: RequestContext) -> TaskView:
    """Answer or steer a task that has not ended. Takes the header `Idempotency-Key`."""
    await context.services.tasks.tell(
        context.caller, context["id"], context.body.text, idempotency_key(context.request.headers)
    )
    return await context.services.tasks.get(context.caller, context["id"])


@endpoint("GET /v1/tasks/{id}/files", Page[FileView], query=NumberedPageQuery)
async def list_files(context: RequestContext) -> Page[FileView]:
    """List the files in a task's workspace."""
    return await context.services.tasks.files(context.caller, context["id"], context.query)


@endpoint("GET /v1/tasks/{id}/files/{path:path}")
async def download_file(context: RequestContext) -> Response:
    """Download a file from a task's workspace."""
    return attachment(
        await context.services.tasks.file(context.caller, context["id"], context["path"]), context["path"]
    )


@endpoint("GET /v1/tasks/{id}/archive")
async def download_archive(context: RequestContext) -> Response:
    """Download the zip or tar file that a task was submitted with."""
    return attachment(await context.services.tasks.archive(context.caller, context["id"]), f"{context['id']}.archive")


@endpoint("GET /v1/tasks/{id}/changes", Page[ChangeView], query=NumberedPageQuery)
async def list_changes(context: RequestContext) -> Page[ChangeView]:
    """List the files that a task has added, changed or deleted."""
    return await workspaces.changes(
        await context.services.tasks.workspace(context.caller, context["id"]), context.query
    )


@endpoint("GET /v1/tasks/{id}/patch", query=PatchQuery)
async def download_patch(context: RequestContext) -> Response:
    """Download a task's changes as a patch for `git apply`."""
    patch = await workspaces.patch(context.services.tasks, context.caller, context["id"], context.query)
    return attachment(patch, f"{context['id']}.diff")

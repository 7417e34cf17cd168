"""What a task changed in its workspace."""

from starlette.responses import Response

from broker.doors.http import attachment
from broker.doors.rest.endpoint import Call, endpoint
from broker.services import workspaces
from broker.shapes import NumberedPageQuery, Page
from broker.shapes.workspaces import ChangeView, PatchQuery


@endpoint("GET /v1/tasks/{id}/changes", Page[ChangeView], query=NumberedPageQuery)
async def list_changes(call: Call) -> Page[ChangeView]:
    """List the files that a task has added, changed or deleted."""
    return await workspaces.changes(await call.services.tasks.workspace(call.caller, call["id"]), call.query)


@endpoint("GET /v1/tasks/{id}/patch", query=PatchQuery)
async def download_patch(call: Call) -> Response:
    """Download a task's changes as a patch for `git apply`."""
    workspace = await call.services.tasks.workspace(call.caller, call["id"])
    return attachment(await workspaces.patch(workspace, call.query), f"{call['id']}.diff")

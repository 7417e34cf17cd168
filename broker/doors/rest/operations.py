"""Erasure, and what follows a restore."""

from broker.doors.rest.endpoint import Call, endpoint
from broker.services import operations
from broker.shapes.operations import ErasureRequest, ErasureView
from broker.shapes.tasks import TaskView


@endpoint("POST /v1/erasures", ErasureView, body=ErasureRequest)
async def erase_tasks(call: Call) -> ErasureView:
    """Erase the payloads and files of a task, or of all tasks with some labels. The ledger stays."""
    return await operations.erase(call.services, call.caller, call.body)


@endpoint("POST /v1/tasks/{id}/resume", TaskView)
async def resume_task(call: Call) -> TaskView:
    """Let a task that was restored from a backup go on."""
    return await operations.resume(call.services, call.caller, call["id"])

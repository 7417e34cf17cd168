"""One task: its live page, its steps and files, and what a person can do to it."""

import asyncio
from contextlib import aclosing, suppress

from pydantic import BaseModel, Field
from starlette.responses import Response

from broker.console import formats, timeline
from broker.console.visit import Visit, page, redirect
from broker.doors.http import attachment
from broker.errors import BrokerError
from broker.executor import Json
from broker.redaction import redact
from broker.services import workspaces
from broker.shapes import NumberedPageQuery
from broker.shapes.outcomes import Feedback
from broker.shapes.replay import StepQuery
from broker.shapes.tasks import Message, TaskQuery, TaskRequest
from broker.shapes.todos import Todos
from broker.shapes.workspaces import PatchQuery
from broker.tasks.briefing import task_checks

EVENTS_SHOWN = 400
WAIT_S = 25


class _Position(BaseModel):
    after: int | None = Field(default=None, ge=0, le=2**31)
    """Wait for an event after this one, which is how the page keeps itself current."""
    upto: int = Field(default=2**31, ge=1)


@page("GET /tasks/{id}", live=True)
async def show(visit: Visit) -> Response:
    services, caller, task_id = visit.services, visit.caller, visit["id"]
    position = _Position.model_validate(visit.filled("after", "upto"))
    if position.after is not None:
        with suppress(TimeoutError):
            async with (
                asyncio.timeout(WAIT_S),
                aclosing(services.tasks.follow(caller, task_id, position.after)) as news,
            ):
                await anext(news, None)
        await services.authority.confirm(caller)
    last_seq = (await services.tasks.readable(caller, task_id))["last_seq"]
    task = await services.tasks.get(caller, task_id)
    skipped = max(min(last_seq, position.upto) - EVENTS_SHOWN, 0)
    events = await services.tasks.events(caller, task_id, NumberedPageQuery(cursor=skipped, limit=EVENTS_SHOWN))
    request = await _submitted(visit)
    return await visit.render(
        "task",
        task=task,
        request=request,
        checked=_checked(request, [check.kind for check in task.checks]),
        lines=timeline.lines(events.items),
        skipped=skipped,
        last_seq=last_seq,
        todos=(await services.notes.todos(caller, task_id)).todos,
        children=await services.tasks.page(caller, TaskQuery(parent=task_id, limit=20)),
        may_steer=task.principal == caller.principal or visit.may("admin", "tasks"),
    )


@page("GET /tasks/{id}/steps/{seq:int}")
async def show_step(visit: Visit) -> Response:
    services, before = visit.services, {"cursor": int(visit["seq"]) - 1, "limit": 1}
    events = (await services.tasks.events(visit.caller, visit["id"], NumberedPageQuery.model_validate(before))).items
    if not events:
        raise BrokerError(404, "step_not_found", "The task has no such step.")
    steps = []
    if events[0].type in ("model.requested", "tool.requested"):
        steps = (await services.replays.steps(visit.caller, visit["id"], StepQuery.model_validate(before))).items
    return await visit.render("step", event=events[0], step=steps[0] if steps else None)


@page("GET /tasks/{id}/workspace", live=True)
async def show_workspace(visit: Visit) -> Response:
    tasks, query = visit.services.tasks, NumberedPageQuery.model_validate(visit.filled("cursor"))
    workspace = await tasks.workspace(visit.caller, visit["id"])
    with await workspaces.patch(workspace, PatchQuery()) as patch:
        # More is read than is shown, so that the cut cannot leave the start of a secret.
        diff = redact((await asyncio.to_thread(patch.read, 5 * formats.MOST_CHARS)).decode(errors="replace"))
    files = await tasks.files(visit.caller, visit["id"], query)
    return await visit.render(
        "workspace",
        diff=diff[: formats.MOST_CHARS],
        is_cut=len(diff) > formats.MOST_CHARS,
        files=files,
        images=[file.path for file in files.items if timeline.image_type(file.path)][:12],
    )


@page("GET /tasks/{id}/patch")
async def download_patch(visit: Visit) -> Response:
    workspace = await visit.services.tasks.workspace(visit.caller, visit["id"])
    return attachment(await workspaces.patch(workspace, PatchQuery()), f"{visit['id']}.diff")


@page("GET /tasks/{id}/files/{path:path}")
async def download_file(visit: Visit) -> Response:
    """Always an attachment. A bitmap gets its type too, so that an `<img>` can show it."""
    response = attachment(await visit.services.tasks.file(visit.caller, visit["id"], visit["path"]), visit["path"])
    if image := timeline.image_type(visit["path"]):
        response.headers["Content-Type"] = f"image/{image}"
    return response


@page("POST /tasks/{id}/messages")
async def tell(visit: Visit) -> Response:
    await visit.services.tasks.tell(visit.caller, visit["id"], Message(text=visit.field("text")).text)
    return _back(visit, "sent")


@page("POST /tasks/{id}/cancel")
async def stop(visit: Visit) -> Response:
    await visit.services.tasks.cancel(visit.caller, visit["id"])
    return _back(visit, None)


@page("POST /tasks/{id}/todos")
async def edit_todos(visit: Visit) -> Response:
    rows = zip(visit.form.getlist("text"), visit.form.getlist("status"), strict=False)
    todos = [{"text": text, "status": status} for text, status in rows if str(text).strip()]
    await visit.services.notes.edit_todos(visit.caller, visit["id"], Todos.model_validate({"todos": todos}))
    return _back(visit, "sent")


@page("POST /tasks/{id}/feedback")
async def give_feedback(visit: Visit) -> Response:
    feedback = Feedback.model_validate(visit.filled("accepted", "label", "comment"))
    await visit.services.outcomes.give_feedback(visit.caller, visit["id"], feedback)
    return _back(visit, "feedback")


@page("POST /tasks/{id}/follow-ups")
async def follow_up(visit: Visit) -> Response:
    """It is the same work, so it keeps the kind, the payers and the labels that policy and budgets go by."""
    same = ("kind", "fields", "executor", "team", "on_behalf_of", "labels", "mode", "tools", "limits")
    kept = {name: value for name, value in (await _submitted(visit)).items() if name in same}
    request = TaskRequest.model_validate(kept | {"input": visit.field("text"), "follows": visit["id"]})
    return redirect(f"/tasks/{await visit.services.admission.submit(visit.caller, request)}")


async def _submitted(visit: Visit) -> Json:
    first = await visit.services.tasks.events(visit.caller, visit["id"], NumberedPageQuery(limit=1))
    return first.items[0].data if first.items else {}


def _checked(request: Json, kinds: list[str]) -> list[str]:
    """What each check looked for, or nothing where the results do not pair up with the request's checks."""
    asked = task_checks(request)
    if [check.kind for check in asked] != kinds:
        return []
    return [formats.as_json(getattr(check, check.kind), None).strip("[]") for check in asked]


def _back(visit: Visit, done: str | None) -> Response:
    return redirect(f"/tasks/{visit['id']}", done=done)

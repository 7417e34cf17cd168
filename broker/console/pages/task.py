"""One task: its live page, its steps, and what a person can do to it."""

import asyncio
from contextlib import aclosing, suppress

from pydantic import BaseModel, Field
from starlette.responses import Response

from broker.console import attachments, formats, timeline
from broker.console.context import PageContext, download, page, redirect
from broker.errors import BrokerError
from broker.events import ModelRequested, ToolRequested
from broker.executor import Json
from broker.schemas import NumberedPageQuery
from broker.schemas.notes import Todos
from broker.schemas.outcomes import Feedback
from broker.schemas.replay import StepQuery
from broker.schemas.tasks import TaskQuery
from broker.tasks import checks

EVENTS_SHOWN = 400
EARLIER_TURNS_SHOWN = 20
WAIT_S = 25


class _Position(BaseModel):
    after: int | None = Field(default=None, ge=0, le=2**31)
    """Wait for an event after this one, which is how the page keeps itself current."""
    upto: int = Field(default=2**31, ge=1)


@page("GET /tasks/{id}", live=True)
async def show(context: PageContext) -> Response:
    services, caller, task_id = context.services, context.caller, context["id"]
    position = _Position.model_validate(context.filled("after", "upto"))
    if position.after is not None:
        with suppress(TimeoutError):
            async with (
                asyncio.timeout(WAIT_S),
                aclosing(services.tasks.follow(caller, task_id, position.after)) as news,
            ):
                await anext(news, None)
        await services.authority.confirm(caller)
    last_seq = (await services.tasks.readable(caller, task_id))["last_seq"]
    turn = await services.conversations.turn(caller, task_id)
    task, request = turn.task, turn.request
    thread = (await services.conversations.of([task])).get(task_id)
    # They have ended, so a page that keeps itself current does not need them again.
    earlier = thread.ids[: thread.ids.index(task_id)] if thread and position.after is None else []
    events, skipped = await services.tasks.abridged_events(caller, task_id, min(last_seq, position.upto), EVENTS_SHOWN)
    return await context.render(
        "task",
        task=task,
        request=request,
        turn=turn,
        thread=thread,
        earlier_turns=[await services.conversations.turn(caller, each) for each in earlier[-EARLIER_TURNS_SHOWN:]],
        has_older_turns=len(earlier) > EARLIER_TURNS_SHOWN,
        executors=services.outcomes.executors(caller),
        guarantees=executor.guarantees if (executor := services.runtime.executors.get(task.executor)) else None,
        unfinished_text=timeline.unfinished_text(events),
        last_change=timeline.last_change(events),
        checked=_checked(request, [check.kind for check in task.checks]),
        lines=(lines := timeline.lines(events)),
        undecided=None if position.upto < last_seq else timeline.undecided(lines),
        skipped=skipped,
        last_seq=last_seq,
        todo_list=await services.notes.todos(caller, task_id),
        children=await services.tasks.page(caller, TaskQuery(parent=task_id, limit=20)),
        may_steer=task.principal == caller.principal or context.may("admin", "tasks"),
    )


@page("GET /tasks/{id}/steps/{seq:int}")
async def show_step(context: PageContext) -> Response:
    services, before = context.services, {"cursor": int(context["seq"]) - 1, "limit": 1}
    events = (
        await services.tasks.events(context.caller, context["id"], NumberedPageQuery.model_validate(before))
    ).items
    if not events:
        raise BrokerError(404, "step_not_found", "The task has no such step.")
    steps = []
    if isinstance(events[0].parsed(), ModelRequested | ToolRequested):
        steps = (await services.replays.steps(context.caller, context["id"], StepQuery.model_validate(before))).items
    return await context.render("step", event=events[0], step=steps[0] if steps else None)


@page("GET /tasks/{id}/answer")
async def download_answer(context: PageContext) -> Response:
    task = await context.services.tasks.get(context.caller, context["id"])
    return download(f"{task.id}.md", (task.output or "").encode())


@page("POST /tasks/{id}/messages")
async def say(context: PageContext) -> Response:
    services, files = context.services, attachments.named(context.uploads)
    changes = _changes(context) | await asyncio.to_thread(attachments.as_request, files)
    written = context.field("text") if context.field("text").strip() else context.field("if_empty")
    text, key = attachments.mention(written, files), context.field("once") or None
    task_id, is_follow_up = await services.conversations.say(context.caller, context["id"], text, changes, key)
    return redirect(f"/tasks/{task_id}", done=None if is_follow_up else "sent")


@page("POST /tasks/{id}/retry")
async def retry(context: PageContext) -> Response:
    if context.field("text").strip() or context.uploads:
        await context.services.conversations.own_turn(context.caller, context["id"])
        advice = 'Press "Go on" to send your message and files, or take them out.'
        raise BrokerError(422, "invalid_request", f"Starting again sends the request as it was. {advice}")
    key = context.field("once") or None
    task_id = await context.services.conversations.retry(context.caller, context["id"], _changes(context), key)
    return redirect(f"/tasks/{task_id}")


@page("POST /tasks/{id}/cancel")
async def stop(context: PageContext) -> Response:
    await context.services.tasks.cancel(context.caller, context["id"])
    return _back(context, None)


@page("POST /tasks/{id}/todos")
async def edit_todos(context: PageContext) -> Response:
    rows = zip(context.form.getlist("text"), context.form.getlist("status"), strict=False)
    todos = [{"text": text, "status": status} for text, status in rows if str(text).strip()]
    await context.services.notes.edit_todos(
        context.caller, context["id"], Todos.model_validate({"todos": todos} | context.filled("version"))
    )
    return _back(context, "sent")


@page("POST /tasks/{id}/feedback")
async def give_feedback(context: PageContext) -> Response:
    feedback = Feedback.model_validate(context.filled("accepted", "label", "comment"))
    await context.services.outcomes.give_feedback(context.caller, context["id"], feedback)
    return _back(context, "feedback")


def _changes(context: PageContext) -> Json:
    limits = context.filled("max_cost_usd", "max_steps", "timeout_s")
    return context.filled("executor") | {"limits": limits, "stream": True}


def _checked(request: Json, kinds: list[str]) -> list[str]:
    """What each check looked for, or nothing where the results do not pair up with the request's checks."""
    asked = checks.in_order(checks.of_request(request))
    if [check.kind for check in asked] != kinds:
        return []
    return [formats.as_json(getattr(check, check.kind), None).strip("[]") for check in asked]


def _back(context: PageContext, done: str | None) -> Response:
    return redirect(f"/tasks/{context['id']}", done=done)

"""A form for a new task, made from its playbook's fields."""

import asyncio
from typing import Any

from pydantic import ValidationError
from starlette.responses import Response

from broker.console import attachments, mistakes
from broker.console.context import PageContext, page, redirect
from broker.errors import BrokerError
from broker.schemas.playbooks import PlaybookView
from broker.schemas.tasks import TaskRequest


@page("GET /tasks/new")
async def show(context: PageContext) -> Response:
    return await _form(context)


@page("POST /tasks/new/preview")
async def preview(context: PageContext) -> Response:
    return await _form(context)


@page("POST /tasks/new")
async def submit(context: PageContext) -> Response:
    asked, files = _asked(context), attachments.named(context.uploads)
    asked |= await asyncio.to_thread(attachments.as_request, files)
    asked |= {"input": attachments.mention(asked.get("input", ""), files), "stream": True}
    # The key makes a second click start nothing.
    request, key = _request(asked), context.field("once") or None
    return redirect(f"/tasks/{await context.services.admission.submit(context.caller, request, idempotency_key=key)}")


async def _form(context: PageContext) -> Response:
    outcomes, asked = context.services.outcomes, _asked(context)
    playbooks = outcomes.playbooks(context.caller)
    playbook = next((playbook for playbook in playbooks if playbook.kind == asked.get("kind")), None)
    teams = context.services.authority.describe(context.caller).teams
    # The route is shown before the form is filled in.
    draft = {"input": "…", "team": next(iter(teams), None)} | asked | {"fields": _stand_ins(playbook) | asked["fields"]}
    route, problem = None, None
    try:
        route = await outcomes.preview(context.caller, _request(draft))
    except BrokerError as error:
        problem = error.detail.removeprefix("fields.")
    except ValidationError as error:
        problem = mistakes.describe(error)
    return await context.render(
        "new_task",
        playbooks=playbooks,
        playbook=playbook,
        kind=asked.get("kind", "general"),
        teams=teams,
        executors=outcomes.executors(context.caller),
        route=route,
        problem=problem,
    )


def _asked(context: PageContext) -> dict[str, Any]:
    fields = {
        name.removeprefix("field:"): text for name, text in context.form.items() if name.startswith("field:") and text
    }
    pairs = [line.partition("=") for line in context.field("labels").splitlines() if line.strip()]
    if not all(sign for _, sign, _ in pairs):
        raise BrokerError(422, "invalid_request", "labels: write one on each line, as KEY=VALUE.")
    labels = {key.strip(): value.strip() for key, _, value in pairs}
    asked = context.filled("input", "kind", "executor", "team") | {"fields": fields, "labels": labels}
    if repository := context.filled("git", "ref"):
        asked["workspace"] = repository
    return asked | {"limits": context.filled("max_cost_usd")}


def _request(asked: dict[str, Any]) -> TaskRequest:
    if asked.get("workspace", {}).keys() == {"ref"}:
        raise BrokerError(422, "invalid_request", "git: fill this in, or leave out the branch.")
    return TaskRequest.model_validate(asked)


def _stand_ins(playbook: PlaybookView | None) -> dict[str, Any]:
    specs = playbook.fields.items() if playbook else ()
    return {name: (spec.options or ["1"])[0] for name, spec in specs if spec.required and spec.default is None}

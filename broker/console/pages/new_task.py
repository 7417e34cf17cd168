"""A form for a new task, made from its playbook's fields."""

import secrets
from typing import Any

from pydantic import ValidationError
from starlette.responses import Response

from broker.console.visit import Visit, page, redirect
from broker.errors import BrokerError, describe
from broker.shapes.playbooks import PlaybookView
from broker.shapes.tasks import TaskRequest


@page("GET /tasks/new")
async def show(visit: Visit) -> Response:
    return await _form(visit)


@page("POST /tasks/new/preview")
async def preview(visit: Visit) -> Response:
    return await _form(visit)


@page("POST /tasks/new")
async def submit(visit: Visit) -> Response:
    # The key makes a second click start nothing.
    request, key = TaskRequest.model_validate(_asked(visit)), visit.field("once") or None
    return redirect(f"/tasks/{await visit.services.admission.submit(visit.caller, request, idempotency_key=key)}")


async def _form(visit: Visit) -> Response:
    outcomes, asked = visit.services.outcomes, _asked(visit)
    playbooks = outcomes.playbooks(visit.caller)
    playbook = next((playbook for playbook in playbooks if playbook.kind == asked.get("kind")), None)
    teams = visit.services.authority.describe(visit.caller).teams
    # The route is shown before the form is filled in.
    draft = {"input": "…", "team": next(iter(teams), None)} | asked | {"fields": _stand_ins(playbook) | asked["fields"]}
    route, problem = None, None
    try:
        route = await outcomes.preview(visit.caller, TaskRequest.model_validate(draft))
    except BrokerError as error:
        problem = error.detail
    except ValidationError as error:
        problem = describe(error)
    return await visit.render(
        "new_task",
        playbooks=playbooks,
        playbook=playbook,
        kind=asked.get("kind", "general"),
        teams=teams,
        executors=outcomes.executors(visit.caller),
        route=route,
        problem=problem,
        once=secrets.token_hex(16),
    )


def _asked(visit: Visit) -> dict[str, Any]:
    fields = {
        name.removeprefix("field:"): text for name, text in visit.form.items() if name.startswith("field:") and text
    }
    pairs = [line.partition("=") for line in visit.field("labels").splitlines() if line.strip()]
    if not all(sign for _, sign, _ in pairs):
        raise BrokerError(422, "invalid_request", "labels: write one on each line, as KEY=VALUE.")
    labels = {key.strip(): value.strip() for key, _, value in pairs}
    asked = visit.filled("input", "kind", "executor", "team") | {"fields": fields, "labels": labels}
    if repository := visit.filled("git", "ref"):
        asked["workspace"] = repository
    return asked | {"limits": visit.filled("max_cost_usd")}


def _stand_ins(playbook: PlaybookView | None) -> dict[str, Any]:
    specs = playbook.fields.items() if playbook else ()
    return {name: (spec.options or ["1"])[0] for name, spec in specs if spec.required and spec.default is None}

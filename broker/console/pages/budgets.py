"""Budgets: their standing, top-ups, requests for more, and their settings."""

from typing import get_args

from starlette.responses import Response

from broker.config.limits import Period
from broker.config.load import BUDGETS_FILE
from broker.console.context import PageContext, download, page, redirect
from broker.ops import editing
from broker.schemas.budgets import BudgetAnswer, BudgetRequest, BudgetSettings, BudgetView, TopUpRequest
from broker.services.budget_views import settings_version

MAX_SHOWN = 200


@page("GET /budgets")
async def show(context: PageContext) -> Response:
    listed = await context.services.budgets.list(context.caller)
    wanted = context.query.get("q", "").strip().lower()
    found = [b for b in listed.items if wanted in f"{b.name} {b.subject} {b.principal or ''}".lower()]
    return await context.render(
        "budgets",
        budgets=sorted(found, key=_urgency, reverse=True)[:MAX_SHOWN],
        count=len(found),
        warnings=listed.warnings,
        with_shares=list(dict.fromkeys(budget.name for budget in listed.items if budget.each)),
    )


def _urgency(budget: BudgetView) -> tuple[bool, bool, bool, bool, float]:
    fullness = float(budget.spent_usd or 0) / (float(budget.limit_usd or 0) or 1e-9)
    is_asked_for = any(request.status == "open" for request in budget.requests)
    return is_asked_for, budget.status == "used_up", bool(budget.warning), budget.status == "at_risk", fullness


@page("POST /budgets/{name}/top-ups")
async def top_up(context: PageContext) -> Response:
    request = TopUpRequest.model_validate(context.filled("amount_usd", "principal", "reason", "confirm"))
    await context.services.budgets.top_up(context.caller, context["name"], request, context.field("once") or None)
    return redirect("/budgets", done="topped-up")


@page("POST /top-ups/{id}/undo")
async def undo_top_up(context: PageContext) -> Response:
    await context.services.budgets.undo_top_up(context.caller, context["id"])
    return redirect("/budgets", done="undone")


@page("POST /budgets/{name}/requests")
async def ask_for_more(context: PageContext) -> Response:
    request = BudgetRequest.model_validate(context.filled("amount_usd", "reason"))
    await context.services.budgets.ask_for_more(context.caller, context["name"], request)
    return redirect("/budgets", done="asked")


@page("POST /budget-requests/{id}")
async def answer(context: PageContext) -> Response:
    given = BudgetAnswer.model_validate(context.filled("decision", "confirm"))
    await context.services.budgets.answer(context.caller, context["id"], given)
    return redirect("/budgets", done="topped-up" if given.decision == "grant" else "declined")


@page("GET /budgets/edit")
async def edit(context: PageContext) -> Response:
    context.require("admin", "budgets")
    runtime, name = context.services.runtime, context.query.get("name", "")
    budget = runtime.config.budgets.get(name)
    return await context.render(
        "budget_form",
        name=name,
        budget=budget,
        base=settings_version(budget),
        saved=runtime.config.saved_budgets,
        periods=get_args(Period),
        subjects=["*", *sorted(runtime.policy.roles.names)],
        read_only=editing.why_read_only(runtime.config, runtime.config.folder),
    )


@page("POST /budgets/edit")
async def save(context: PageContext) -> Response:
    await context.services.budgets.save(context.caller, context.field("name").strip(), _settings(context))
    return redirect("/budgets", done="budget-saved")


@page("POST /budgets/download")
async def download_file(context: PageContext) -> Response:
    content = await context.services.budgets.file_with(
        context.caller, context.field("name").strip(), _settings(context)
    )
    return download(BUDGETS_FILE, content)


@page("POST /budgets/{name}/remove")
async def remove(context: PageContext) -> Response:
    await context.services.budgets.remove(context.caller, context["name"])
    return redirect("/budgets", done="budget-removed")


def _settings(context: PageContext) -> BudgetSettings:
    given = context.filled("for", "limit_usd", "per", "each", "timezone")
    return BudgetSettings.model_validate(given | {"base": context.field("base")})

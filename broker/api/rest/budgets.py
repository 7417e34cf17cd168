"""`/v1/budgets`, with top-ups and requests for them."""

from broker.api.context import RequestContext
from broker.api.http import idempotency_key
from broker.api.rest.endpoint import endpoint
from broker.schemas.budgets import BudgetAnswer, BudgetList, BudgetRequest, BudgetSettings, BudgetView, TopUpRequest


@endpoint("GET /v1/budgets", BudgetList)
async def list_budgets(context: RequestContext) -> BudgetList:
    """List the current window of each budget, with a forecast and the work that it has stopped."""
    return await context.services.budgets.list(context.caller)


@endpoint("PUT /v1/budgets/{name}", BudgetView, body=BudgetSettings)
async def save_budget(context: RequestContext) -> BudgetView:
    """Add or change a budget, in `budgets.yaml`."""
    return await context.services.budgets.save(context.caller, context["name"], context.body)


@endpoint("DELETE /v1/budgets/{name}", BudgetList)
async def remove_budget(context: RequestContext) -> BudgetList:
    """Remove a budget from `budgets.yaml`."""
    return await context.services.budgets.remove(context.caller, context["name"])


@endpoint("POST /v1/budgets/{name}/top-ups", BudgetView, body=TopUpRequest, status=201)
async def top_up_budget(context: RequestContext) -> BudgetView:
    """Raise a budget for its current window. Takes the header `Idempotency-Key`."""
    key = idempotency_key(context.request.headers)
    return await context.services.budgets.top_up(context.caller, context["name"], context.body, key)


@endpoint("POST /v1/top-ups/{id}/undo", BudgetView)
async def undo_top_up(context: RequestContext) -> BudgetView:
    """Take a top-up back."""
    return await context.services.budgets.undo_top_up(context.caller, context["id"])


@endpoint("POST /v1/budgets/{name}/requests", BudgetView, body=BudgetRequest, status=201)
async def ask_for_top_up(context: RequestContext) -> BudgetView:
    """Ask for a top-up of a budget that covers you."""
    return await context.services.budgets.ask_for_more(context.caller, context["name"], context.body)


@endpoint("POST /v1/budget-requests/{id}", BudgetView, body=BudgetAnswer)
async def answer_budget_request(context: RequestContext) -> BudgetView:
    """Grant or decline a request for a top-up."""
    return await context.services.budgets.answer(context.caller, context["id"], context.body)

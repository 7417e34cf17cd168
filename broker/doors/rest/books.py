"""`/v1/ledger`, `/v1/spend` and `/v1/budgets`."""

from starlette.responses import Response, StreamingResponse

from broker.doors.rest.endpoint import Call, endpoint
from broker.shapes import Page
from broker.shapes.books import (
    BudgetView,
    ChainHead,
    CostliestQuery,
    ExportQuery,
    LedgerQuery,
    LedgerRowView,
    ReconcileRequest,
    Reconciliation,
    SpendQuery,
    SpendReport,
    TaskCost,
    TopUpRequest,
    Verification,
    VerifyQuery,
)

FILES = {
    "csv": ("ledger.csv", "text/csv"),
    "jsonl": ("ledger.jsonl", "application/x-ndjson"),
    "focus": ("focus.csv", "text/csv"),
}


@endpoint("GET /v1/ledger", Page[LedgerRowView], query=LedgerQuery)
async def list_ledger(call: Call) -> Page[LedgerRowView]:
    """List ledger rows, oldest first."""
    return await call.services.books.ledger(call.caller, call.query)


@endpoint("GET /v1/ledger/export", query=ExportQuery)
async def export_ledger(call: Call) -> Response:
    """Stream ledger rows as CSV, JSON Lines or FOCUS."""
    name, media_type = FILES[call.query.format]
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return StreamingResponse(await call.services.books.export(call.caller, call.query), 200, headers, media_type)


@endpoint("GET /v1/ledger/head", ChainHead)
async def get_chain_head(call: Call) -> ChainHead:
    """Get the head of the hash chain, to keep elsewhere."""
    return await call.services.books.head(call.caller)


@endpoint("GET /v1/ledger/verify", Verification, query=VerifyQuery)
async def verify_ledger(call: Call) -> Verification:
    """Check the hash chain, the roll-ups and an earlier head."""
    return await call.services.books.verify(call.caller, call.query.head)


@endpoint("POST /v1/ledger/reconcile", Reconciliation, body=ReconcileRequest)
async def reconcile_ledger(call: Call) -> Reconciliation:
    """Compare a provider's invoice with the ledger, by day and model."""
    return await call.services.books.reconcile(call.caller, call.body)


@endpoint("GET /v1/spend", SpendReport, query=SpendQuery)
async def report_spend(call: Call) -> SpendReport:
    """Sum up spend by any mix of dimensions."""
    return await call.services.books.spend(call.caller, call.query)


@endpoint("GET /v1/spend/tasks", Page[TaskCost], query=CostliestQuery)
async def list_costliest_tasks(call: Call) -> Page[TaskCost]:
    """List the tasks that cost most."""
    return await call.services.books.costliest(call.caller, call.query)


@endpoint("GET /v1/budgets", Page[BudgetView])
async def list_budgets(call: Call) -> Page[BudgetView]:
    """List the current window of each budget, with a forecast."""
    return await call.services.books.budgets.list(call.caller)


@endpoint("POST /v1/budgets/{name}/top-ups", BudgetView, body=TopUpRequest, status=201)
async def top_up_budget(call: Call) -> BudgetView:
    """Raise a budget for its current window."""
    return await call.services.books.budgets.top_up(call.caller, call["name"], call.body)

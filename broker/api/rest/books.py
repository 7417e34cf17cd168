"""`/v1/ledger` and `/v1/spend`."""

from starlette.responses import Response, StreamingResponse

from broker.api.context import RequestContext
from broker.api.rest.endpoint import endpoint
from broker.schemas import Page
from broker.schemas.books import (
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
    Verification,
    VerifyQuery,
)
from broker.util.spreadsheet import XLSX_TYPE

FILES = {
    "csv": ("ledger.csv", "text/csv"),
    "xlsx": ("ledger.xlsx", XLSX_TYPE),
    "jsonl": ("ledger.jsonl", "application/x-ndjson"),
    "focus": ("focus.csv", "text/csv"),
}


@endpoint("GET /v1/ledger", Page[LedgerRowView], query=LedgerQuery)
async def list_ledger(context: RequestContext) -> Page[LedgerRowView]:
    """List ledger rows, oldest first."""
    return await context.services.books.ledger(context.caller, context.query)


@endpoint("GET /v1/ledger/export", query=ExportQuery)
async def export_ledger(context: RequestContext) -> Response:
    """Stream ledger rows as CSV, XLSX, JSON Lines or FOCUS."""
    name, media_type = FILES[context.query.format]
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return StreamingResponse(
        await context.services.books.export(context.caller, context.query), 200, headers, media_type
    )


@endpoint("GET /v1/ledger/head", ChainHead)
async def get_chain_head(context: RequestContext) -> ChainHead:
    """Get the head of the hash chain, to keep elsewhere."""
    return await context.services.books.head(context.caller)


@endpoint("GET /v1/ledger/verify", Verification, query=VerifyQuery)
async def verify_ledger(context: RequestContext) -> Verification:
    """Check the hash chain, the roll-ups, the balances and an earlier head."""
    return await context.services.books.verify(context.caller, context.query.head)


@endpoint("POST /v1/ledger/reconcile", Reconciliation, body=ReconcileRequest)
async def reconcile_ledger(context: RequestContext) -> Reconciliation:
    """Compare a provider's invoice with the ledger, by day and model."""
    return await context.services.books.reconcile(context.caller, context.body)


@endpoint("GET /v1/spend", SpendReport, query=SpendQuery)
async def report_spend(context: RequestContext) -> SpendReport:
    """Sum up spend by any mix of dimensions."""
    return await context.services.books.spend(context.caller, context.query)


@endpoint("GET /v1/spend/tasks", Page[TaskCost], query=CostliestQuery)
async def list_costliest_tasks(context: RequestContext) -> Page[TaskCost]:
    """List the tasks that cost most."""
    return await context.services.books.costliest(context.caller, context.query)

"""`/v1/ledger` and `/v1/spend`."""

from broker.doors.rest.endpoint import Call, endpoint
from broker.shapes import Page
from broker.shapes.books import LedgerQuery, LedgerRowView, SpendQuery, SpendRow


@endpoint("GET /v1/ledger", Page[LedgerRowView], query=LedgerQuery)
async def list_ledger(call: Call) -> Page[LedgerRowView]:
    """List ledger rows, oldest first."""
    return await call.services.books.ledger(call.caller, call.query)


@endpoint("GET /v1/spend", Page[SpendRow], query=SpendQuery)
async def report_spend(call: Call) -> Page[SpendRow]:
    """Sum up spend, largest first."""
    return await call.services.books.spend(call.caller, call.query)

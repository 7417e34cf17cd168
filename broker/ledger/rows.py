"""The ledger's rows. They are only ever appended."""

from typing import Literal, NamedTuple

from broker.identity import teams
from broker.ledger import chain, rollups
from broker.store import Db
from broker.telemetry import metrics
from broker.util.money import NANO

RowType = Literal["model", "tool", "executor", "outcome", "adjustment"]
Basis = Literal["metered", "reported", "flat", "estimated"]


class LedgerRow(NamedTuple):
    """Text that does not apply is empty, not null, so that rows group and compare plainly."""

    at_ms: int
    """When the money was held, so that a row falls in the window that paid for it."""
    type: RowType
    basis: Basis
    principal: str
    team: str
    labels: str = "{}"
    trace_id: str = ""
    task_id: str = ""
    attempt: int = 0
    kind: str = ""
    executor: str = ""
    model: str = ""
    provider: str = ""
    tool: str = ""
    cost: int = 0
    input_tokens: int = 0
    """Includes cache reads and writes."""
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    """Includes reasoning."""
    reasoning_tokens: int = 0
    request_id: str = ""
    outcome: str = ""
    stop_reason: str = ""
    detail: str = "{}"
    cost_centre: str = ""
    payers: str = "{}"
    """JSON: each principal that this counts against, with the roles whose budgets it counts against."""


LEDGER = chain.Table("ledger", LedgerRow._fields)


def append(db: Db, row: LedgerRow) -> None:
    chain.append(db, LEDGER, row)
    teams.note(db, row.team)
    if row.type != "outcome":
        db.at_commit(rollups.write, row)
    if row.cost > 0:
        metrics.spend(row.team, row.basis).inc(row.cost / NANO)

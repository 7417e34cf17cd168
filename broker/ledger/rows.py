"""The ledger's rows. They are only ever appended."""

from typing import Literal, NamedTuple

from broker.identity import teams
from broker.journal import tasks
from broker.ledger import chain, rollups, sessions
from broker.store import Db
from broker.telemetry import metrics, traces
from broker.util.jsontext import loads
from broker.util.money import NANO, to_usd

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
    session: str = ""
    client: str = ""
    repo: str = ""


LEDGER = chain.Table("ledger", LedgerRow._fields, first_added=LedgerRow._fields.index("session"))


def append(db: Db, row: LedgerRow) -> None:
    chain.append(db, LEDGER, row)
    teams.note(db, row.team)
    if row.type != "outcome":
        db.at_commit(rollups.write, row)
    if row.session:
        about = row.principal, row.team, row.session, row.client, row.repo
        sessions.note(db, sessions.Activity(*about, row.at_ms, row.cost, model_calls=int(row.type == "model")))
    if row.cost > 0:
        metrics.spend.add(row.cost / NANO, row.team, row.basis)
    if row.cost and row.trace_id and traces.is_exporting():
        _trace(db, row)


def _trace(db: Db, row: LedgerRow) -> None:
    """With these, the costs on a trace's spans add up to its rows. A call that was settled has a span of its own."""
    if row.model and loads(row.detail).get("reason") not in ("abandoned", "estimate_reversed"):
        return
    task = tasks.find(db, row.task_id)
    parent = traces.from_headers(tasks.from_row(task).spec.trace if task else {})
    attributes = {"broker.cost_usd": to_usd(row.cost), "broker.basis": row.basis}
    traces.charge(row.tool or row.model or row.executor, row.trace_id, parent, attributes)

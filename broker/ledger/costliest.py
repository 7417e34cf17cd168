"""The tasks that cost most, found without adding up the whole ledger."""

import heapq
from collections.abc import Sequence

from broker.journal.tasks import OF_PRINCIPALS
from broker.ledger.reports import Selection, spend
from broker.store import Db, Row, Where, marks

TASKS_AT_A_TIME = 400
MAX_TASKS_TRIED = 4000
ROWS_FOR_A_TRY = 100
"""A long period takes long to add up, so it is worth one more try for this many of its rows."""


def tasks(db: Db, selection: Selection, limit: int) -> list[Row]:
    """Tasks by what they cost within the selection.

    No part of a task costs more than the whole, so the dearest tasks overall are tried first. Where few of them are
    selected, all the tasks of the selection's spenders are tried or, if those are many, the selected rows are added up.
    """

    def among(tasks: str, params: Sequence[str]) -> list[Row]:
        # The `+ 0` keeps the planner on the index by task.
        where = selection.narrowed().add("at_ms + 0 >= ? AND at_ms + 0 < ?", selection.start_ms, selection.end_ms)
        return _task_costs(db, where.add(f"task_id IN ({tasks})", *params), limit)

    most, tried = max(MAX_TASKS_TRIED, _rows_within(db, selection) // ROWS_FOR_A_TRY), 0
    best: list[Row] = []
    sql = f"SELECT account, spent FROM balances WHERE budget IS NULL ORDER BY spent DESC LIMIT {most}"
    for dearest in db.scan(sql, TASKS_AT_A_TIME):
        if len(best) == limit and best[-1]["cost"] >= dearest[0]["spent"]:
            return best
        ids = [row["account"] for row in dearest]
        tried += len(ids)
        best = heapq.nlargest(limit, best + among(marks(ids), ids), key=lambda row: row["cost"])
        if tried == MAX_TASKS_TRIED and len(spenders := spend(db, selection, ["principal"])) <= TASKS_AT_A_TIME:
            names = [name for (name,) in spenders]
            theirs = OF_PRINCIPALS.format(marks(names))
            if not db.one(f"{theirs} LIMIT 1 OFFSET {most}", *names):
                return among(theirs, names)
    if tried < most:
        return best
    return _task_costs(db, selection.rows().add("task_id || '' <> ''"), limit)


def _rows_within(db: Db, selection: Selection) -> int:
    """Roughly, from the numbers of the period's first and last rows."""
    sql = "SELECT seq FROM ledger WHERE at_ms >= ? AND at_ms < ? ORDER BY at_ms {} LIMIT 1"
    first, last = (db.one(sql.format(order), selection.start_ms, selection.end_ms) for order in ("ASC", "DESC"))
    return int(last["seq"] - first["seq"]) if first and last else 0


def _task_costs(db: Db, where: Where, limit: int) -> list[Row]:
    return db.all(
        "SELECT task_id || '' AS task_id, MIN(at_ms) AS at_ms, MIN(principal) AS principal, MIN(team) AS team, "
        "MIN(kind) AS kind, COUNT(*) AS charges, CAST(SUM(cost) AS BIGINT) AS cost, "
        "CAST(SUM(CASE WHEN basis = 'estimated' THEN cost ELSE 0 END) AS BIGINT) AS estimated FROM ledger "
        f"WHERE type <> 'outcome' AND {where} GROUP BY 1 ORDER BY cost DESC, 1 LIMIT ?",
        *where.params,
        limit,
    )

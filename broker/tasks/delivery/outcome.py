"""What became of a pull request, in the ledger, the outcomes report and routing."""

from collections import Counter

from broker.forges.base import PullState
from broker.journal import pull_requests, tasks
from broker.ledger import rows
from broker.routing import outcomes, ranking
from broker.runtime import RuntimeRef
from broker.scope import CallScope
from broker.store import Db
from broker.util.jsontext import dumps
from broker.util.money import to_usd


def record(db: Db, runtime_ref: RuntimeRef, pull_id: str, state: PullState) -> None:
    """It is put down to the task that opened it, on the day that this ended, where its cost is."""
    pull = pull_requests.find(db, pull_id)
    if pull is None or pull["state"] in (state, "merged"):
        return
    thread = pull_requests.tasks_of(db, pull_id)
    [opener] = [row for row in thread if row["id"] == pull["task_id"]]
    task = tasks.from_row(opener)
    pull_requests.set_state(db, pull_id, state)
    detail = {"pull_request": pull["url"], "thread_cost_usd": to_usd(sum(row["spent"] or 0 for row in thread))}
    ending = "reopened" if state == "open" else state
    row = CallScope.of_task(runtime_ref, task).row("outcome", "reported", model=task.state.model, outcome=ending)
    rows.append(db, row._replace(detail=dumps(detail)))
    outcomes.add(db, task, opener["ended_ms"] or row.at_ms, Counter({state: 1, pull["state"]: -1}))
    if task.spec.teaches_routing:
        # While it is open, its checks stand in for the truth.
        worth = {"merged": 1, "closed": 0, "open": int(opener["outcome"] == "verified")}
        ranking.correct(db, task.kind, task.executor, worth[state] - worth[pull["state"]])

"""A task, its first and last events and its outcome, for each task in the sample ledger."""

from broker.journal import index
from broker.journal.tasks import state_as_stored
from broker.store import Db
from broker.tasks.state import TaskSpec, TaskState
from broker.util.jsontext import dumps


def fill(db: Db) -> None:
    route = [{"executor": "executor0", "verdict": "chosen", "reason": "It is first on the route."}]
    spec = dumps(TaskSpec([], {}, 10**9, 50, 900, ["executor0"], route))
    db.run(
        "INSERT INTO tasks (id, created_ms, principal, team, kind, title, spec, status, outcome, stop_reason, "
        "ended_ms, result_seq, executor, state, last_seq) SELECT task_id, at_ms, principal, team, kind, "
        "'Look into ticket ' || seq || ' and draft a reply to the customer', "
        "json_set(?, '$.labels', json(labels), '$.trace_id', trace_id), 'succeeded', outcome, stop_reason, "
        "at_ms + 9000, 2, executor, ?, 2 FROM ledger WHERE type = 'outcome'",
        *(spec, state_as_stored(TaskState(steps=3))),
    )
    db.run(
        "INSERT INTO events (task_id, seq, at_ms, type, data) SELECT id, n, created_ms, type, json_object(key, title) "
        "FROM tasks CROSS JOIN (SELECT 1 AS n, 'task.submitted' AS type, 'input' AS key "
        "UNION ALL SELECT 2, 'task.ended', 'output')"
    )
    db.run(
        "INSERT INTO task_labels (key, value, task_id) SELECT label.key, label.value, task_id "
        "FROM ledger, json_each(labels) AS label WHERE ledger.type = 'outcome'"
    )
    db.run("BEGIN")
    while index.index_batch(db):
        pass
    db.run("COMMIT")
    db.run(
        "INSERT INTO outcomes (grain, start_ms, team, principal, kind, executor, model, attempts, unverified, cost, "
        "duration_ms, verified, rejected, failed_cost, feedback_accepted, feedback_refused) "
        "SELECT grain, start_ms, team, principal, kind, executor, model, SUM(charges) / 3, SUM(charges) / 3, "
        "SUM(cost), SUM(charges) * 3000, 0, 0, 0, 0, 0 FROM rollups "
        "WHERE grain <> 'hour' AND labelled = 0 GROUP BY 1, 2, 3, 4, 5, 6, 7"
    )

"""A thread is a task and its owner's follow-ups, its turns. It forks where one turn is followed twice."""

from collections.abc import Sequence

from broker.store import Db, Row, marks

_ADD = """
INSERT INTO turns SELECT later.id, earlier.id, COALESCE(thread_id, earlier.id)
FROM tasks AS later, tasks AS earlier LEFT JOIN turns ON task_id = earlier.id
WHERE later.id = ? AND earlier.id = ? AND later.principal = earlier.principal AND later.team = earlier.team
AND COALESCE(later.on_behalf_of, '') = COALESCE(earlier.on_behalf_of, '')
"""


def add(db: Db, task_id: str, follows_id: str) -> None:
    """Someone else's follow-up starts a thread of its own, so that whoever may read one turn may read all."""
    db.run(_ADD, task_id, follows_id)


def through(db: Db, task_ids: Sequence[str]) -> dict[str, list[str]]:
    """For each task, the ids of its thread's turns, first to last. After the task, a fork goes the newest way."""
    ids = marks(task_ids)
    rows = db.all(
        "SELECT task_id, follows_id FROM turns WHERE thread_id IN "
        f"(SELECT thread_id FROM turns WHERE task_id IN ({ids}) UNION ALL SELECT id FROM tasks WHERE id IN ({ids})) "
        "ORDER BY task_id",
        *task_ids,
        *task_ids,
    )
    before = {row["task_id"]: row["follows_id"] for row in rows}
    after = {earlier: later for later, earlier in before.items()}
    return {task_id: [*reversed(_walk(before, task_id)), task_id, *_walk(after, task_id)] for task_id in task_ids}


def title_and_cost(db: Db, turns: Sequence[str]) -> Row:
    spent = f"SELECT CAST(COALESCE(SUM(spent), 0) AS BIGINT) FROM balances WHERE account IN ({marks(turns)})"
    return db.all(f"SELECT title, ({spent}) AS spent FROM tasks WHERE id = ?", *turns, turns[0])[0]


def _walk(links: dict[str, str], task_id: str) -> list[str]:
    found = []
    while task_id := links.get(task_id, ""):
        found.append(task_id)
    return found

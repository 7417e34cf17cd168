"""Records each follow-up's place in its thread."""

from broker.store.db import Db
from broker.util.jsontext import loads

TABLE = """
CREATE TABLE turns (
    task_id TEXT PRIMARY KEY,
    follows_id TEXT NOT NULL,
    thread_id TEXT NOT NULL
)
"""
FOLLOWED = """
SELECT tasks.id, events.data FROM tasks CROSS JOIN events
WHERE last_seq > result_seq AND task_id = tasks.id AND seq > result_seq AND type = 'task.followed' ORDER BY tasks.id
"""
ADD = """
INSERT INTO turns SELECT later.id, earlier.id, COALESCE(thread_id, earlier.id)
FROM tasks AS later, tasks AS earlier LEFT JOIN turns ON task_id = earlier.id
WHERE later.id = ? AND earlier.id = ? AND later.principal = earlier.principal AND later.team = earlier.team
AND COALESCE(later.on_behalf_of, '') = COALESCE(earlier.on_behalf_of, '')
"""


def migrate(db: Db) -> None:
    db.run(TABLE)
    db.run("CREATE INDEX turns_by_thread ON turns (thread_id)")
    for row in db.all(FOLLOWED):
        db.run(ADD, loads(row["data"])["task_id"], row["id"])

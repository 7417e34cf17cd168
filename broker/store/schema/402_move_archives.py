"""Moves each archive out of the event that submitted it."""

from broker.store.db import Db
from broker.util.jsontext import dumps, loads

PART_CHARS = 2**18


def migrate(db: Db) -> None:
    submissions = "seq = 1 AND type = 'task.submitted'"
    for found in db.all(f"SELECT task_id FROM events WHERE {submissions} AND data LIKE ?", '%"archive":"%'):
        task_id = found["task_id"]
        [row] = db.all("SELECT data FROM events WHERE task_id = ? AND seq = 1", task_id)
        try:
            request = loads(row["data"])
        except ValueError:  # Release 0.1.0 could garble an event as it masked a secret.
            continue
        if encoded := (request.get("workspace") or {}).get("archive"):
            starts = enumerate(range(0, len(encoded), PART_CHARS))
            parts = [(task_id, number, encoded[start : start + PART_CHARS]) for number, start in starts]
            db.many("INSERT INTO archive_parts (task_id, number, content) VALUES (?, ?, ?)", parts)
            request["workspace"]["archive"] = {"base64_chars": len(encoded)}
            db.run("UPDATE events SET data = ? WHERE task_id = ? AND seq = 1", dumps(request), task_id)

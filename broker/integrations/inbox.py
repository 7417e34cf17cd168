"""Events wait in the outbox until they have been acted on. Their keys are kept, so that each counts once."""

from broker.executor import Json
from broker.journal import outbox
from broker.store import Db
from broker.util import clock

REMEMBERED_MS = 90 * 86_400_000
FORGE_TARGET, TRIGGER_TARGET = "forge:", "trigger:"
EVENT = "event"


def take_once(db: Db, target: str, key: str, event: Json) -> bool:
    now = clock.now_ms()
    db.run("DELETE FROM hook_events WHERE at_ms < ?", now - REMEMBERED_MS)
    sql = "INSERT INTO hook_events (hook, key, at_ms) VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
    if is_new := bool(db.run(sql, target, key, now)):
        outbox.add(db, target, EVENT, {"key": key, "event": event})
    return is_new

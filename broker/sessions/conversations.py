"""A conversation that OpenAI stores keeps the calls that its client never got, and wants a result for each."""

from broker.ledger.stored_ids import KEPT_MS
from broker.providers.request import ModelRequest
from broker.sessions.headers import as_name
from broker.store import Db
from broker.util import clock
from broker.util.jsontext import dumps, loads


def id_in(request: ModelRequest) -> str:
    """Empty if the request belongs to none."""
    given = request.outline.get("conversation") if request.format.api == "openai-responses" else None
    return as_name(given.get("id") if isinstance(given, dict) else given) if given else ""


def withheld(db: Db, conversation: str) -> list[str]:
    row = db.one("SELECT calls FROM withheld_calls WHERE conversation = ?", conversation)
    return loads(row["calls"]) if row else []


def set_withheld(db: Db, conversation: str, calls: list[str]) -> None:
    db.run("DELETE FROM withheld_calls WHERE conversation = ?", conversation)
    if calls:
        sql = "INSERT INTO withheld_calls (conversation, calls, at_ms) VALUES (?, ?, ?)"
        db.run(sql, conversation, dumps(calls), clock.now_ms())


def forget_old(db: Db) -> None:
    db.run("DELETE FROM withheld_calls WHERE at_ms < ?", clock.now_ms() - KEPT_MS)

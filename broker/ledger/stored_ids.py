"""Who owns what a provider stores. All callers share one account there, so the provider cannot tell them apart."""

from collections.abc import Sequence

from broker.store import Db, marks
from broker.util import clock

AT_A_TIME = 500
# Twice as long as OpenAI keeps a response.
KEPT_MS = 60 * 86_400_000


def record(db: Db, provider: str, principal: str, ids: Sequence[str], tokens: int) -> None:
    db.many(
        "INSERT INTO stored_ids (provider, id, principal, tokens, at_ms) VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
        [(provider, id, principal, tokens, clock.now_ms()) for id in ids if id.isprintable()],
    )


def owned(db: Db, provider: str, principal: str, ids: Sequence[str]) -> dict[str, int]:
    """Those of the ids that are the principal's, each with the most tokens that it brings into a call."""
    found: dict[str, int] = {}
    for start in range(0, len(ids), AT_A_TIME):
        some = [id for id in ids[start : start + AT_A_TIME] if id.isprintable()]
        query = f"SELECT id, tokens FROM stored_ids WHERE provider = ? AND principal = ? AND id IN ({marks(some)})"
        found |= {row["id"]: row["tokens"] for row in db.all(query, provider, principal, *some)}
    return found


def forget_old(db: Db) -> bool:
    """Does some of them, and says whether it found any."""
    oldest = f"SELECT provider, id FROM stored_ids WHERE at_ms < ? LIMIT {AT_A_TIME}"
    return db.run(f"DELETE FROM stored_ids WHERE (provider, id) IN ({oldest})", clock.now_ms() - KEPT_MS) > 0

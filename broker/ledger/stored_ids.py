"""Who owns what a provider stores. All callers share one account there, so the provider cannot tell them apart."""

from collections.abc import Sequence

from broker.store import Db, marks

AT_A_TIME = 500


def record(db: Db, provider: str, principal: str, ids: Sequence[str], tokens: int) -> None:
    db.many(
        "INSERT INTO stored_ids (provider, id, principal, tokens) VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING",
        [(provider, id, principal, tokens) for id in ids if id.isprintable()],
    )


def owned(db: Db, provider: str, principal: str, ids: Sequence[str]) -> dict[str, int]:
    """Those of the ids that are the principal's, each with the most tokens that it brings into a call."""
    found: dict[str, int] = {}
    for start in range(0, len(ids), AT_A_TIME):
        some = [id for id in ids[start : start + AT_A_TIME] if id.isprintable()]
        query = f"SELECT id, tokens FROM stored_ids WHERE provider = ? AND principal = ? AND id IN ({marks(some)})"
        found |= {row["id"]: row["tokens"] for row in db.all(query, provider, principal, *some)}
    return found

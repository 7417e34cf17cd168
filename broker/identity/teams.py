"""The teams that have records, so that a list can be narrowed to those that its reader may see."""

from broker.store import Db


def note(db: Db, team: str) -> None:
    db.at_commit(_insert, team)


def _insert(db: Db, teams: list[str]) -> None:
    db.many("INSERT INTO teams (name) VALUES (?) ON CONFLICT DO NOTHING", [(team,) for team in set(teams)])


def names(db: Db) -> list[str]:
    return [row["name"] for row in db.all("SELECT name FROM teams")]

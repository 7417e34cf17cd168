"""Finding tasks, newest first, in a time that does not grow with their number."""

from collections.abc import Sequence
from dataclasses import dataclass

from broker.jsontext import dumps
from broker.shapes.tasks import ENDED, TaskQuery
from broker.store import Db, Where, marks

Part = tuple[str, Sequence[str]]
"""A column, and the values that it may have."""

STRETCHES = (2000, 48_000)
"""How many tasks are read for filters that no index serves. Most pages fill up in the first."""


@dataclass(frozen=True)
class _Walk:
    """Down one index. The `||` keeps the planner off the others, since it cannot know which is the shortest."""

    indexed: tuple[str, str] | None
    others: dict[str, str]
    teams: Sequence[str]

    def along(self, cursor: str | None) -> Where:
        where = Where().add("id < ?", cursor)
        return where.add(f"{self.indexed[0]} = ?", self.indexed[1]) if self.indexed else where

    def picked(self, cursor: str | None, query: TaskQuery) -> Where:
        where = _unindexed(self.along(cursor), query)
        for column, value in self.others.items():
            where.add(f"{column} || '' = ?", value)
        return where.add(f"team || '' IN ({marks(self.teams)})", *self.teams) if self.teams else where


def page(db: Db, visible: Sequence[Part], query: TaskQuery) -> tuple[list[str], str | None]:
    """Returns ids and the next cursor. A task must be in one of the `visible` parts."""
    walks = [walk for part in visible if (walk := _walk(part, query))]
    sifting = [walk for walk in walks if walk.others or _unindexed(Where(), query).params]
    found, cursor = list[str](), query.cursor
    for stretch in STRETCHES:
        ends = (_ids(db, walk.along(cursor), 1, stretch // len(sifting)) for walk in sifting)
        floor = max((ids[0] for ids in ends if ids), default=None)
        wheres = (walk.picked(cursor, query).add("id >= ?", floor) for walk in walks)
        found += sorted({id for where in wheres for id in _ids(db, where, query.limit + 1)}, reverse=True)
        if len(found) > query.limit:
            return found[: query.limit], found[query.limit - 1]
        if (cursor := floor) is None:
            break
    return found, cursor


def _walk(part: Part, query: TaskQuery) -> _Walk | None:
    """None if the query rules the part out."""
    asked = {"parent_id": query.parent, "status": query.status, "principal": query.principal, "team": query.team}
    equal = {column: value for column, value in asked.items() if value is not None}
    column, values = part
    if len(values) == 1 and equal.setdefault(column, values[0]) != values[0]:
        return None
    owners = ("on_behalf_of", "principal", "team")
    fewest_first = ("parent_id", *owners, "status") if query.status in ENDED else ("parent_id", "status", *owners)
    indexed = next(((name, equal.pop(name)) for name in fewest_first if name in equal), None)
    return _Walk(indexed, equal, values if len(values) > 1 else ())


def _unindexed(where: Where, query: TaskQuery) -> Where:
    where.add("kind = ?", query.kind).add("executor = ?", query.executor).add("outcome = ?", query.outcome)
    for word in (query.q or "").split():
        # The database folds the case of ASCII letters only, so the usual spellings of other words are tried too.
        usual = (word, word.lower(), word.capitalize(), word.upper())
        spellings = sorted({spelling.encode().lower().decode() for spelling in usual})
        either = " OR ".join(["LOWER(title) LIKE ? ESCAPE '!'"] * len(spellings))
        where.add(either, *(f"%{_literal(spelling)}%" for spelling in spellings))
    if query.label:
        key, _, value = query.label.partition("=")
        # Terms are compact JSON, with the labels just before `max_cost`. A quote in a string is always escaped.
        pair = f"{dumps(key)}:{dumps(value)}"
        where.add("REPLACE(terms, ?, '') <> terms", pair)
        where.add("terms LIKE ? ESCAPE '!'", f'%"labels":{{%{_literal(pair)}%}},"max!_cost":%')
    return where


def _literal(text: str) -> str:
    return text.replace("!", "!!").replace("%", "!%").replace("_", "!_")


def _ids(db: Db, where: Where, limit: int, offset: int = 0) -> list[str]:
    sql = f"SELECT id FROM tasks WHERE {where} ORDER BY id DESC LIMIT ? OFFSET ?"
    return [row["id"] for row in db.all(sql, *where.params, limit, offset)]

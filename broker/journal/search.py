"""Finding tasks, newest first, in a time that does not grow with their number."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from broker.journal import shelves
from broker.schemas.tasks import ENDED, TaskQuery
from broker.store import Db, Where, marks
from broker.util import clock
from broker.util.ids import first_id_at
from broker.util.jsontext import dumps

Part = tuple[str, Sequence[str]]
"""A column, and the values that it may have."""

STRETCHES = (200, 1000, 4000, 45_000)
"""How many tasks are read at a time for filters that no column's index serves, until the shelves are reached."""
SHORTEST_PREFIX = 3


@dataclass(frozen=True)
class _Walk:
    """Down one index. The `||` keeps the planner off the others, since it cannot know which is the shortest."""

    indexed: dict[str, str]
    others: dict[str, str]
    teams: Sequence[str]


class _Search:
    def __init__(self, db: Db, visible: Sequence[Part], query: TaskQuery) -> None:
        self._db, self._visible, self._query = db, visible, query
        self._walks = [walk for part in visible if (walk := _walk(part, query))]
        self._phrases = [phrase for word in (query.q or "").split() if (phrase := _phrase(word))]
        self._first_id = _id_at(query.start) or ""
        self.cursor: str | None = min(filter(None, (query.cursor, _id_at(query.end), "~")))
        """Every task from this id up has been looked at. None once they all have."""

    def batches(self) -> Iterator[set[str]]:
        """Matches, each batch older than the last."""
        filters = self._phrases or self._unindexed().params
        sifting = [walk for walk in self._walks if filters or walk.others]
        for stretch in STRETCHES:
            ends = (self._id_after(walk, stretch // len(sifting)) for walk in sifting)
            floor = max(filter(None, ends), default=None)
            yield {id for walk in self._walks for id in self._matches(walk, self._along(walk, floor))}
            self.cursor = floor
            if floor is None:
                return
            if floor <= shelves.end(self._db):
                yield from self._from_shelves(floor)
                return

    def _from_shelves(self, before: str) -> Iterator[set[str]]:
        for offered in shelves.offers(self._db, self._needs(), self._first_id, before):
            ids = [id for id in offered if self._first_id <= id < before]
            wheres = ((walk, Where().add(f"id IN ({marks(ids)})", *ids)) for walk in self._walks if ids)
            yield {id for walk, where in wheres for id in self._matches(walk, _equal(where, walk.indexed))}
        self.cursor = None

    def _needs(self) -> Iterator[list[shelves.Span]]:
        for phrase in self._phrases:
            *whole, last = phrase.split()
            yield from ([(word, word)] for word in whole)
            yield [(last, last if phrase.endswith(" ") else last + "\U0010ffff")]
        for name in ("parent_id", "label", "principal", "kind", "executor", "outcome", "status", "team"):
            if (value := getattr(self._query, name.removesuffix("_id"))) is not None:
                yield [(fact := shelves.fact(name, value), fact)]
        if all(len(values) == 1 for _, values in self._visible):
            yield [(fact := shelves.fact(name, values[0]), fact) for name, values in self._visible]

    def _along(self, walk: _Walk, floor: str | None = None) -> Where:
        where = Where().add("id >= ? AND id < ?", floor or self._first_id, self.cursor)
        for column, value in walk.indexed.items():
            where.add(f"{column} = ?", value)
        return where

    def _id_after(self, walk: _Walk, skipped: int) -> str | None:
        where = self._along(walk)
        row = self._db.one(
            f"SELECT id FROM tasks WHERE {where} ORDER BY id DESC LIMIT 1 OFFSET ?", *where.params, skipped
        )
        return row["id"] if row else None

    def _matches(self, walk: _Walk, within: Where) -> Iterator[str]:
        where = _equal(self._unindexed().add(str(within), *within.params), walk.others)
        if walk.teams:
            where.add(f"team || '' IN ({marks(walk.teams)})", *walk.teams)
        columns, limit = ("id, title", "") if self._phrases else ("id", f"LIMIT {self._query.limit + 1}")
        for row in self._db.all(f"SELECT {columns} FROM tasks WHERE {where} ORDER BY id DESC {limit}", *where.params):
            if all(_has(row["title"], phrase) for phrase in self._phrases):
                yield row["id"]

    def _unindexed(self) -> Where:
        query = self._query
        where = Where().add("kind = ?", query.kind).add("executor = ?", query.executor)
        if query.label:
            key, _, value = query.label.partition("=")
            # Terms are compact JSON, with the labels just before `max_cost`. A quote in a string is always escaped.
            pair = f"{dumps(key)}:{dumps(value)}"
            literal = pair.replace("!", "!!").replace("%", "!%").replace("_", "!_")
            where.add("REPLACE(terms, ?, '') <> terms", pair)
            where.add("terms LIKE ? ESCAPE '!'", f'%"labels":{{%{literal}%}},"max!_cost":%')
        return where.add("outcome = ?", query.outcome)


def page(db: Db, visible: Sequence[Part], query: TaskQuery) -> tuple[list[str], str | None]:
    """Returns ids and the next cursor. A task must be in one of the `visible` parts."""
    search, found = _Search(db, visible, query), list[str]()
    for batch in search.batches():
        found += sorted(batch, reverse=True)
        if len(found) > query.limit:
            return found[: query.limit], found[query.limit - 1]
    return found, search.cursor


def _walk(part: Part, query: TaskQuery) -> _Walk | None:
    """None if the query rules the part out."""
    asked = {"parent_id": query.parent, "status": query.status, "principal": query.principal, "team": query.team}
    equal = {column: value for column, value in asked.items() if value is not None}
    column, values = part
    if len(values) == 1 and equal.setdefault(column, values[0]) != values[0]:
        return None
    owners = ("on_behalf_of", "principal", "team")
    fewest_first = ("parent_id", *owners, "status") if query.status in ENDED else ("parent_id", "status", *owners)
    indexed = next(({name: equal.pop(name)} for name in fewest_first if name in equal), {})
    return _Walk(indexed, equal, values if len(values) > 1 else ())


def _equal(where: Where, values: dict[str, str]) -> Where:
    for column, value in values.items():
        where.add(f"{column} || '' = ?", value)
    return where


def _phrase(text: str) -> str:
    """Its words, each after a space. The last may go on in a title, unless it is so short that too many would."""
    words = shelves.words(text)
    return "".join(f" {word}" for word in words) + " " * (bool(words) and len(words[-1]) < SHORTEST_PREFIX)


def _has(title: str, phrase: str) -> bool:
    # Most titles fail the first test, which is the quicker by far.
    return phrase.split()[0] in title.casefold() and phrase in f" {' '.join(shelves.words(title))} "


def _id_at(moment: datetime | None) -> str | None:
    return first_id_at("task", clock.to_ms(moment.replace(tzinfo=moment.tzinfo or UTC))) if moment else None

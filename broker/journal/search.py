"""Finding tasks, newest first, in a time that does not grow with their number."""

from collections.abc import Sequence

from broker.jsontext import dumps
from broker.shapes.tasks import TaskQuery
from broker.store import Db, Where

Condition = tuple[str, Sequence[str]]

STRETCHES = (2000, 48_000)
"""How many tasks are read for filters that no index serves. Most pages fill up in the first."""


def page(db: Db, visible: Sequence[Condition], query: TaskQuery) -> tuple[list[str], str | None]:
    """Returns ids and the next cursor. A task must meet one of `visible`, each of which is read by its own index."""
    found, cursor = list[str](), query.cursor
    is_scan = bool(_unindexed(Where(), query).params)
    for stretch in STRETCHES:
        floor = None
        if is_scan:
            floors = (_ids(db, _indexed(one, query, cursor), 1, stretch // len(visible)) for one in visible)
            floor = max((ids[0] for ids in floors if ids), default=None)
        wheres = (_unindexed(_indexed(one, query, cursor), query).add("id >= ?", floor) for one in visible)
        found += sorted({id for where in wheres for id in _ids(db, where, query.limit + 1)}, reverse=True)
        if len(found) > query.limit:
            return found[: query.limit], found[query.limit - 1]
        if (cursor := floor) is None:
            break
    return found, cursor


def _indexed(visible: Condition, query: TaskQuery, cursor: str | None) -> Where:
    where = Where().add(visible[0], *visible[1]).add("id < ?", cursor).add("status = ?", query.status)
    return where.add("team = ?", query.team).add("principal = ?", query.principal).add("parent_id = ?", query.parent)


def _unindexed(where: Where, query: TaskQuery) -> Where:
    where.add("kind = ?", query.kind).add("executor = ?", query.executor).add("outcome = ?", query.outcome)
    for word in (query.q or "").split():
        # SQLite folds the case of ASCII letters only, so the usual spellings of other words are tried too.
        spellings = [word] if word.isascii() else sorted({word, word.lower(), word.capitalize(), word.upper()})
        either = " OR ".join(["LOWER(title) LIKE LOWER(?) ESCAPE '!'"] * len(spellings))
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

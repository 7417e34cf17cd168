"""Finding the tasks that a caller may see, newest first.

A `|| ''` after a column keeps the planner off its index, since it cannot know which index leaves the fewest rows.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from broker.journal import index, tasks, words
from broker.schemas.tasks import ENDED, TaskQuery
from broker.store import Db, Where, marks
from broker.store.sqlite import SqliteDb
from broker.util import clock
from broker.util.ids import first_id_at

Part = tuple[str, Sequence[str]]
"""A column, and the values that it may have."""
Need = list[tuple[str, bool]]
"""Words of which a task must have one, each with whether it is a prefix."""

NEWEST_READ_DIRECTLY = 10_000
MAX_SPELLED_OUT = 20
_KEYED = "FROM tasks WHERE principal = ? AND idempotency_key BETWEEN ? AND ?"


def page(db: Db, visible: Sequence[Part], query: TaskQuery) -> tuple[list[str], str | None]:
    """Returns ids and the next cursor. Call `index.catch_up` first if the query has words."""
    asked = {column: getattr(query, column.removesuffix("_id"), None) for column in index.FACTS}
    equal = {column: value for column, value in asked.items() if value is not None}
    terms, limit = list(words.of_query(query.q or "")), query.limit + 1
    span = _id_at(query.start) or "", min(filter(None, (query.cursor, _id_at(query.end), "~")))
    where = _visible(visible).add("id >= ? AND id < ?", *span)
    for column, value in equal.items():
        where.add(f"{tasks.SHOWN_STATUS if column == 'status' else column} || '' = ?", value)
    if query.label:
        labelled = "(SELECT value FROM task_labels WHERE task_id = tasks.id AND key = ?) = ?"
        where.add(labelled, *query.label.split("=", 1))

    def along(condition: str, *params: str | None) -> list[str]:
        return _ids(db, f"FROM tasks WHERE {condition} AND {where} ORDER BY id DESC", [*params, *where.params], limit)

    if not terms and query.parent is not None:
        found = along("parent_id = ?", query.parent)
    elif not terms and query.status and query.status not in ENDED:
        found = along("status = ?", query.status) + (along("status = 'running'") if query.status == "waiting" else [])
    elif terms or equal or query.label:
        needs = [*([term] for term in terms), *_facts(visible, equal, query.label)]
        found = (_in_fts5 if isinstance(db, SqliteDb) else _in_gin)(db, needs, where, span, limit)
        found += [] if terms else along(f"indexed = 0 AND ({index.BEHIND})")
    else:
        parts = [along(f"{column} = ?", *values) if len(values) == 1 else along("1 = 1") for column, values in visible]
        found = [task_id for part in parts for task_id in part]
    found = sorted(set(found), reverse=True)
    return found[: query.limit], found[query.limit - 1] if len(found) > query.limit else None


def _facts(visible: Sequence[Part], equal: Mapping[str, str], label: str | None) -> Iterator[Need]:
    for column, value in equal.items():
        changes = column in ("executor", "status", "outcome")
        yield [(words.fact(column, value), False), *([(words.UNFINISHED, False)] if changes else [])]
    if label:
        yield [(words.fact("label", label), False)]
    # A part with several values is every team, which narrows nothing.
    if all(len(values) == 1 for _, values in visible):
        yield [(words.fact(column, values[0]), False) for column, values in visible]


# Words hold no quotes or other syntax: `words` gives only letters, digits and marks.
def _in_fts5(db: Db, needs: Sequence[Need], where: Where, span: tuple[str, str], limit: int) -> list[str]:
    either = (
        " OR ".join(_spelled_out(db, word) if is_prefix else f'"{word}"' for word, is_prefix in need) for need in needs
    )
    number = "(SELECT number FROM task_words WHERE task_id {} ? ORDER BY task_id {} LIMIT 1)"
    sql = (
        "FROM task_words_fts AS hit CROSS JOIN task_words ON number = hit.rowid CROSS JOIN tasks ON id = task_id "
        f"WHERE task_words_fts MATCH ? AND hit.rowid >= {number.format('>=', 'ASC')} - {index.IDS_PER_MICROSECOND} "
        f"AND hit.rowid <= {number.format('<', 'DESC')} + {index.IDS_PER_MICROSECOND} "
        f"AND {where} ORDER BY hit.rowid DESC"
    )
    return _ids(db, sql, [" AND ".join(f"({need})" for need in either), *span, *where.params], limit)


def _spelled_out(db: Db, prefix: str) -> str:
    """FTS5 reads every match of a prefix, but of whole words only as many as a page needs."""
    sql, found = "SELECT term FROM task_words_fts_terms WHERE term >= ? LIMIT 1", [prefix]
    while (row := db.one(sql, found[-1] + " ")) and row["term"].startswith(prefix):
        found.append(row["term"])
        if len(found) > MAX_SPELLED_OUT:
            return f'"{prefix}"*'
    return " OR ".join(f'"{word}"' for word in found)


def _in_gin(db: Db, needs: Sequence[Need], where: Where, span: tuple[str, str], limit: int) -> list[str]:
    """GIN gives every match, in no order. Words that match too many for that fill a page from the newest tasks."""
    either = (" | ".join(f"'{word}'{':*' * is_prefix}" for word, is_prefix in need) for need in needs)
    params = [*span, " & ".join(f"({need})" for need in either), *where.params]
    within, matches = "FROM task_words WHERE task_id >= ? AND task_id < ?", "words @@ CAST(? AS tsquery)"
    newest = f"(SELECT task_id, words {within} ORDER BY 1 DESC LIMIT {NEWEST_READ_DIRECTLY}) AS hit WHERE {matches} AND"
    every = f"(SELECT task_id || '' AS task_id {within} AND {matches} ORDER BY 1 DESC OFFSET 0) AS hit WHERE"
    for hits in (newest, every):
        found = _ids(db, f"FROM tasks, {hits} id = hit.task_id AND {where} ORDER BY hit.task_id DESC", params, limit)
        if len(found) == limit:
            break
    return found


def with_labels(db: Db, labels: Mapping[str, str]) -> list[str]:
    """Every task that has all of these labels, whoever may see it."""
    sql = " INTERSECT ".join(["SELECT task_id FROM task_labels WHERE key = ? AND value = ?"] * len(labels))
    return [row["task_id"] for row in db.all(sql, *(part for label in labels.items() for part in label))]


def newest_keyed(db: Db, principal: str, first_key: str, last_key: str) -> str | None:
    return db.all(f"SELECT MAX(id || '') AS id {_KEYED}", principal, first_key, last_key)[0]["id"] or None


@dataclass
class Wanted:
    """The filters of a protocol that lists tasks by conversation, by state and by their last change."""

    context: tuple[str, str, str] | None = None
    """A task's id, and a range of the caller's idempotency keys."""
    states: Sequence[str] = ()
    """Statuses, with what a task waits for in place of `waiting`."""
    changed_ms: int | None = None
    """It has not ended, or ended at this time or later."""


def listing(
    db: Db, visible: Sequence[Part], principal: str, wanted: Wanted, before: str | None, limit: int
) -> list[str]:
    """Each filter but an ended state has an index that leaves few tasks."""
    where, states = _visible(visible), wanted.states
    live = "SELECT id FROM tasks WHERE status IN ('queued', 'running', 'waiting')"
    if wanted.context:
        where.add(f"id IN (SELECT ? UNION ALL SELECT id {_KEYED})", wanted.context[0], principal, *wanted.context[1:])
    elif states and states[0] not in ENDED:
        where.add(f"id IN ({live})")
    elif wanted.changed_ms is not None:
        ended = "SELECT id FROM tasks WHERE erased IN (0, 1, 2) AND ended_ms >= ?"
        where.add(f"id IN ({live} UNION ALL {ended})", wanted.changed_ms)
    else:
        query = TaskQuery.model_validate({"status": next(iter(states), None), "cursor": before, "limit": limit})
        return page(db, visible, query)[0]
    if states:
        where.add(f"COALESCE(waiting_for, status) IN ({marks(states)})", *states)
    where.add("COALESCE(ended_ms, ?) >= ?", wanted.changed_ms, wanted.changed_ms).add("id < ?", before)
    return _ids(db, f"FROM tasks WHERE {where} ORDER BY id DESC", where.params, limit)


def _visible(parts: Sequence[Part]) -> Where:
    either = " OR ".join(f"{column} || '' IN ({marks(values)})" for column, values in parts)
    return Where().add(either, *(value for _, values in parts for value in values))


def _ids(db: Db, sql: str, params: Sequence[str | None], limit: int) -> list[str]:
    return [row["id"] for row in db.all(f"SELECT id {sql} LIMIT {limit}", *params)]


def _id_at(moment: datetime | None) -> str | None:
    return first_id_at("task", clock.to_ms(moment.replace(tzinfo=moment.tzinfo or UTC))) if moment else None

"""Keeps the full-text index of tasks. They are indexed in batches, since one at a time costs several times as much."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress

from broker.errors import BrokerError
from broker.journal import words
from broker.store import Db, Row, Store, marks
from broker.store.sqlite import SqliteDb
from broker.util import clock
from broker.util.ids import new_id
from broker.util.jsontext import loads

log = logging.getLogger(__name__)

INTERVAL_S = 2.0
WAIT_S = 5.0
"""How long a search waits for the index to catch up, and an erasure for the purge."""
BATCH_TASKS, BATCH_CHARS, PURGE_STEP_PAGES = 100, 100_000, 50
ROUTINE_PURGE_MS = 3_600_000
"""A purge rewrites the whole index, so what retention removes each minute waits to share one."""
IDS_PER_MICROSECOND = 16
BEHIND = "indexed = 0 OR (indexed = 1 AND ended_ms IS NOT NULL)"
FACTS = ("kind", "team", "principal", "on_behalf_of", "parent_id", "executor", "status", "outcome")
PURGE = "purge"
# An id starts with its microsecond, which other tasks may share. `taken` is the highest number among those.
_NEXT_BATCH = f"""
SELECT id, title, result_seq, ended_ms, {", ".join(FACTS)}, (
    SELECT COALESCE(MAX(number + 0), 0) FROM task_words
    WHERE task_id BETWEEN SUBSTR(id, 1, 18) AND SUBSTR(id, 1, 18) || 'g'
) AS taken FROM tasks WHERE {BEHIND} ORDER BY indexed, id LIMIT ?
"""


def add_labels(db: Db, task_id: str, labels: Mapping[str, str]) -> None:
    for key, value in labels.items():
        db.run("INSERT INTO task_labels (key, value, task_id) VALUES (?, ?, ?)", key, value, task_id)


async def keep_indexing(store: Store) -> None:
    with store.watch(PURGE) as asked:
        while True:
            try:
                await _purge(store)
                await _index_all(store)
            except Exception:
                log.exception("tasks will be indexed later")
            await asked.next(INTERVAL_S)


async def catch_up(store: Store) -> None:
    """After this, every task that was stored before the call is found by its words."""
    try:
        await asyncio.wait_for(_index_all(store), WAIT_S)
    except TimeoutError:
        detail = "Stored tasks are still being indexed, as after an upgrade. Try again soon, or search without words."
        raise BrokerError(503, "indexing", detail, retry_after_s=5) from None


def forget(db: Db, task_ids: Sequence[str]) -> None:
    """For tasks whose titles and events are erased. They are indexed again, for the filters."""
    db.run(f"UPDATE task_words SET words = '' WHERE task_id IN ({marks(task_ids)})", *task_ids)
    db.run(f"UPDATE tasks SET indexed = 0 WHERE id IN ({marks(task_ids)})", *task_ids)
    ask_for_purge(db, ROUTINE_PURGE_MS)


def ask_for_purge(db: Db, in_ms: int = 0) -> None:
    db.run("INSERT INTO index_purges (id, due_ms) VALUES (?, ?)", new_id("purge"), clock.now_ms() + in_ms)
    db.announce(PURGE)


async def until_purged(store: Store) -> None:
    """A large index takes longer than this waits, and its purge goes on."""
    with suppress(TimeoutError):
        async with asyncio.timeout(WAIT_S):
            while await store.read(_purges_if_due):
                await asyncio.sleep(0.02)


async def _index_all(store: Store) -> None:
    if await store.read(lambda db: db.one(f"SELECT id FROM tasks WHERE {BEHIND} ORDER BY indexed, id LIMIT 1")):
        while await store.write(index_batch):
            pass


def index_batch(db: Db) -> bool:
    """Stops early after large tasks, so that other writes get their turn. Says whether there may be more to do."""
    rows, entries, number, chars = db.all(_NEXT_BATCH, BATCH_TASKS), list[tuple[int, str, str]](), 0, 0
    ids = [row["id"] for row in rows]
    labels = {task_id: set[str]() for task_id in ids}
    for label in db.all(f"SELECT * FROM task_labels WHERE task_id IN ({marks(ids)})", *ids):
        labels[label["task_id"]].add(words.fact("label", f"{label['key']}={label['value']}"))
    for row in sorted(rows, key=lambda row: row["id"]):
        events = db.all("SELECT data FROM events WHERE task_id = ? AND seq IN (1, ?)", row["id"], row["result_seq"])
        number = max(int(row["id"][5:18], 16) * IDS_PER_MICROSECOND, row["taken"] + 1, number + 1)
        entries.append((number, row["id"], " ".join(_words_of(row, events) | labels[row["id"]])))
        if (chars := chars + sum(len(event["data"]) for event in events)) > BATCH_CHARS:
            break
    if done := [task_id for _, task_id, _ in entries]:
        upsert = "ON CONFLICT (task_id) DO UPDATE SET words = excluded.words"
        db.insert_at_once("task_words (number, task_id, words)", entries, upsert)
        stage = "CASE WHEN ended_ms IS NULL THEN 1 ELSE 2 END"
        db.run(f"UPDATE tasks SET indexed = {stage} WHERE id IN ({marks(done)})", *done)
    return len(done) < len(rows) or len(rows) == BATCH_TASKS


def _words_of(task: Row, submitted_and_ended: Sequence[Row]) -> set[str]:
    texts = [task["title"]]
    for event in submitted_and_ended:
        # Release 0.1.0 could garble an event as it masked a secret.
        with suppress(ValueError):
            data = loads(event["data"])
            texts.append(" ".join(map(str, (data.get("fields") or {}).values())))
            texts += [str(data[name]) for name in ("input", "output", "error") if data.get(name)]
    facts = {words.fact(column, task[column]) for column in FACTS if task[column] is not None}
    return words.of_texts(texts) | facts | (set() if task["ended_ms"] else {words.UNFINISHED})


async def _purge(store: Store) -> None:
    """FTS5 keeps deleted words until it merges its segments, so this merges them all, a few pages at a time."""
    if purges := await store.read(_purges_if_due):
        pages = -PURGE_STEP_PAGES  # A negative number starts a merge of everything.
        while await store.write(_merge, pages):
            pages = PURGE_STEP_PAGES
        await store.empty_log()
        await store.write(lambda db: db.many("DELETE FROM index_purges WHERE id = ?", purges))


def _purges_if_due(db: Db) -> list[tuple[str]]:
    sql = "SELECT id FROM index_purges WHERE (SELECT MIN(due_ms) FROM index_purges) <= ?"
    return [(row["id"],) for row in db.all(sql, clock.now_ms())]


def _merge(db: Db, pages: int) -> bool:
    """Says whether it found work. PostgreSQL leaves this to its vacuum."""
    if not isinstance(db, SqliteDb):
        return False
    before = db.connection.total_changes
    db.run("INSERT INTO task_words_fts (task_words_fts, rank) VALUES ('merge', ?)", pages)
    return db.connection.total_changes - before > 1

"""Keeps the full-text index of tasks. They are indexed in batches, since one at a time costs several times as much."""

import asyncio
import logging
import re
import unicodedata
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import orjson

from broker.errors import BrokerError
from broker.store import Db, Row, Store, marks
from broker.store.sqlite import SqliteDb
from broker.util import clock
from broker.util.ids import new_id

log = logging.getLogger(__name__)

INTERVAL_S = 2.0
WAIT_S = 5.0
"""How long a search waits for the index to catch up, and an erasure for the purge."""
BATCH_TASKS, BATCH_CHARS, PURGE_STEP_PAGES = 100, 100_000, 50
ROUTINE_PURGE_MS = 3_600_000
"""A purge rewrites the whole index, so what retention removes each minute waits to share one."""
EDGE_CHARS = 10_000
"""Of a long text, this much is indexed at each end. It keeps a task's words under PostgreSQL's limit of 1 MB."""
MAX_WORD_CHARS = 64
SHORTEST_PREFIX = 3
IDS_PER_MICROSECOND = 16
BEHIND = "indexed = 0 OR (indexed = 1 AND ended_ms IS NOT NULL)"
FACTS = ("kind", "team", "principal", "on_behalf_of", "parent_id", "executor", "status", "outcome")
UNFINISHED = "§unfinished"
"""Marks a task whose executor, status and outcome may have changed since it was indexed."""
PURGE = "purge"

# Thai, Lao, Japanese and Chinese have no spaces between words, so every run of three characters is indexed.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
# Accents and vowel signs, which `\w` leaves out.
_MARKS = "".join(sign for sign in map(chr, range(0x300, 0xE00)) if unicodedata.category(sign).startswith("M"))
_WORD = re.compile(rf"([{_UNSPACED}]+)|((?:[^\W_{_UNSPACED}]+|[{_MARKS}])+)")


def terms(query: str) -> Iterator[tuple[str, bool]]:
    """The words that a task must have, each with whether a longer word that it begins will do."""
    for part in query.split():
        found = _split(part)
        for place, (run, word) in enumerate(found, 1):
            if word:
                yield word[:MAX_WORD_CHARS], place == len(found) and len(word) >= SHORTEST_PREFIX
            else:
                yield from ((run[at : at + 3], len(run) < 3) for at in range(max(len(run) - 2, 1)))


def fact(column: str, value: str) -> str:
    """A word that no text has, so that the index serves filters too. Two values may share one."""
    return f"§{zlib.crc32(f'{column}={value}'.encode()):08x}"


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
    """Call it once the tasks' titles and events are erased."""
    while rows := _read(db, f"id IN ({marks(task_ids)})", *task_ids):
        task_ids = list(set(task_ids) - _write(db, rows))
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
    """Says whether there may be more to do."""
    rows = _read(db, BEHIND)
    return bool(rows) and (len(_write(db, rows)) < len(rows) or len(rows) == BATCH_TASKS)


def _read(db: Db, condition: str, *params: str) -> list[Row]:
    # An id starts with its microsecond, which other tasks may share.
    same_time = "task_id BETWEEN SUBSTR(id, 1, 18) AND SUBSTR(id, 1, 18) || 'g'"
    return db.all(
        f"SELECT id, title, result_seq, ended_ms, {', '.join(FACTS)}, "
        f"(SELECT COALESCE(MAX(number + 0), 0) FROM task_words WHERE {same_time}) AS taken "
        f"FROM tasks WHERE {condition} ORDER BY indexed, id LIMIT {BATCH_TASKS}",
        *params,
    )


def _write(db: Db, rows: Sequence[Row]) -> set[str]:
    """Stops early after large tasks, so that other writes get their turn. Returns the ids that it has done."""
    ids, entries, number, chars = [row["id"] for row in rows], list[tuple[int, str, str]](), 0, 0
    labels = dict.fromkeys(ids, "")
    for label in db.all(f"SELECT * FROM task_labels WHERE task_id IN ({marks(ids)})", *ids):
        labels[label["task_id"]] += " " + fact("label", f"{label['key']}={label['value']}")
    for row in sorted(rows, key=lambda row: row["id"]):
        sql = "SELECT data FROM events WHERE task_id = ? AND seq IN (1, ?)"
        payloads = [event["data"] for event in db.all(sql, row["id"], row["result_seq"])]
        words = _words(" ".join([row["title"], *(text for payload in payloads for text in _texts(payload))]))
        words.update(fact(column, row[column]) for column in FACTS if row[column] is not None)
        if row["ended_ms"] is None:
            words.add(UNFINISHED)
        number = max(int(row["id"][5:18], 16) * IDS_PER_MICROSECOND, row["taken"] + 1, number + 1)
        entries.append((number, row["id"], " ".join(words) + labels[row["id"]]))
        if (chars := chars + sum(map(len, payloads))) > BATCH_CHARS:
            break
    upsert = "ON CONFLICT (task_id) DO UPDATE SET words = excluded.words"
    db.insert_at_once("task_words (number, task_id, words)", entries, upsert)
    done = [task_id for _, task_id, _ in entries]
    stage = "CASE WHEN ended_ms IS NULL THEN 1 ELSE 2 END"
    db.run(f"UPDATE tasks SET indexed = {stage} WHERE id IN ({marks(done)})", *done)
    return set(done)


def _texts(payload: str) -> Iterator[str]:
    """Of a submission or an ending. An event that release 0.1.0 garbled has none."""
    with suppress(orjson.JSONDecodeError):
        data = orjson.loads(payload)
        fields = " ".join(map(str, data.get("fields", {}).values()))
        for text in filter(None, (data.get("input"), fields, data.get("output"), data.get("error"))):
            yield text if len(text) <= 2 * EDGE_CHARS else f"{text[:EDGE_CHARS]} {text[-EDGE_CHARS:]}"


def _words(text: str) -> set[str]:
    found = set(_split(" ".join(set(text.split()))))
    triples = {run[at : at + 3] for run, _ in found for at in range(len(run))}
    return triples | {word[:MAX_WORD_CHARS] for _, word in found if word}


def _split(text: str) -> list[tuple[str, str]]:
    """Each pair holds either a run of an unspaced script or a word."""
    return _WORD.findall(unicodedata.normalize("NFC", text.casefold()))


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

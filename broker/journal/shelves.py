"""The index for searching older tasks: for each word or fact, which tasks of each shelf have it.

Tasks are shelved in bulk, long after they were submitted, so that a submission pays nothing for it. The index may offer
a task that does not match, and never leaves out one that does.
"""

import asyncio
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import get_args

import orjson

from broker.schemas.tasks import Outcome, Status
from broker.store import Db, Row, Store
from broker.util import clock
from broker.util.ids import first_id_at

log = logging.getLogger(__name__)

SHELF = 1000
# An id is made a moment before its task is stored, on a clock that may be a little behind this node's.
SETTLED_MS = 600_000
INTERVAL_S = 60.0
FIRST_REACH = 16
"""How many shelves a search looks at first. Most pages fill up in them."""
# In these scripts, words have no spaces between them, so each character counts as one.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")

Span = tuple[str, str]
"""The words from one to another, both included."""


def words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def fact(name: str, value: str) -> str:
    return f"={name}={value}"


async def keep_shelving(store: Store) -> None:
    while True:
        await asyncio.sleep(INTERVAL_S)
        try:
            while await store.read(_is_due):
                await store.write(shelve)
                await asyncio.sleep(INTERVAL_S / 200)
        except Exception:
            log.exception("tasks will be indexed later")


def end(db: Db) -> str:
    """The id of the newest task on a shelf."""
    return db.all("SELECT MAX(last_id) AS id FROM shelves")[0]["id"] or ""


def shelve(db: Db) -> bool:
    """Fills one shelf, if there are enough tasks for it."""
    if not _is_due(db):
        return False
    rows = db.all("SELECT * FROM tasks WHERE id > ? ORDER BY id LIMIT ?", end(db), SHELF)
    [shelf] = db.all(
        "INSERT INTO shelves (number, last_id, ids) SELECT COALESCE(MAX(number), 0) + 1, ?, ? FROM shelves "
        "RETURNING number",
        *(rows[-1]["id"], " ".join(row["id"] for row in rows)),
    )
    places = defaultdict[str, int](int)
    for place, row in enumerate(rows):
        for word in (*words(row["title"]), *_facts(row)):
            places[word] |= 1 << place
    entries = [(word, shelf["number"], f"{bits:x}") for word, bits in sorted(places.items())]
    db.many("INSERT INTO shelved_words (word, shelf, places) VALUES (?, ?, ?)", entries)
    return True


def forget_title(db: Db, task_id: str) -> None:
    """Call it before the title is erased."""
    shelf = db.one("SELECT number, ids FROM shelves WHERE last_id >= ? ORDER BY last_id LIMIT 1", task_id)
    if shelf is None or task_id not in (ids := shelf["ids"].split()):
        return
    for word in set(words(db.all("SELECT title FROM tasks WHERE id = ?", task_id)[0]["title"])):
        key = word, shelf["number"]
        for row in db.all("DELETE FROM shelved_words WHERE word = ? AND shelf = ? RETURNING places", *key):
            if bits := int(row["places"], 16) & ~(1 << ids.index(task_id)):
                db.run("INSERT INTO shelved_words (word, shelf, places) VALUES (?, ?, ?)", *key, f"{bits:x}")


def offers(db: Db, needs: Iterable[Sequence[Span]], first_id: str, before: str) -> Iterator[list[str]]:
    """The ids of each shelf's tasks that have, for every need, a word in one of its spans, newest shelf first."""

    def shelves_with(spans: Sequence[Span]) -> int:
        sql = "SELECT COUNT(*) AS found FROM shelved_words WHERE word BETWEEN ? AND ?"
        return sum(db.all(sql, *span)[0]["found"] for span in spans)

    rarest_first = sorted(needs, key=shelves_with)
    lowest, high, reach = _number(db, first_id), _number(db, before), FIRST_REACH
    while high >= lowest:
        low = max(high - reach, lowest)
        for number, bits in sorted(_places(db, rarest_first, low, high).items(), reverse=True):
            ids = db.all("SELECT ids FROM shelves WHERE number = ?", number)[0]["ids"].split()
            yield [ids[bit.start()] for bit in re.finditer("1", f"{bits:b}"[::-1])]
        high, reach = low - 1, reach * FIRST_REACH


def _places(db: Db, needs: Sequence[Sequence[Span]], low: int, high: int) -> dict[int, int]:
    """By shelf, the bits of the tasks that meet every need."""
    sql = "SELECT shelf, places FROM shelved_words WHERE word BETWEEN ? AND ? AND shelf BETWEEN ? AND ?"
    found = dict.fromkeys(range(low, high + 1), -1)
    for spans in needs:
        having = defaultdict[int, int](int)
        for span in spans if found else ():
            for row in db.all(sql, *span, min(found), max(found)):
                having[row["shelf"]] |= int(row["places"], 16)
        found = {number: both for number, bits in having.items() if (both := bits & found.get(number, 0))}
    return found


def _number(db: Db, task_id: str) -> int:
    """Of the shelf where this id belongs."""
    row = db.one("SELECT number FROM shelves WHERE last_id < ? ORDER BY last_id DESC LIMIT 1", task_id)
    return int(row["number"]) + 1 if row else 1


def _is_due(db: Db) -> bool:
    sql = "SELECT id FROM tasks WHERE id > ? AND id < ? ORDER BY id LIMIT 1 OFFSET ?"
    return bool(db.one(sql, end(db), first_id_at("task", clock.now_ms() - SETTLED_MS), SHELF - 1))


def _facts(row: Row) -> Iterator[str]:
    terms = orjson.loads(row["terms"])
    yield from (fact("label", f"{key}={value}") for key, value in terms["labels"].items())
    fixed = ("kind", "team", "principal", "on_behalf_of", "parent_id", "status", "outcome", "executor")
    yield from (fact(name, row[name]) for name in fixed if row[name] is not None)
    if not row["ended_ms"]:
        may_become = {"status": get_args(Status), "outcome": get_args(Outcome), "executor": terms["executors"]}
        yield from (fact(name, value) for name, values in may_become.items() for value in values)

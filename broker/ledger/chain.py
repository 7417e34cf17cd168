"""One hash chain through ledger rows, policy decisions and admin actions. Rows are sealed as their batch commits."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import orjson

from broker.store import Db, marks


@dataclass(frozen=True)
class Table:
    """A table whose rows are links of the hash chain."""

    name: str
    hashed: Sequence[str]
    erasable: Sequence[str] = ()
    first_added: int | None = None
    """Where the columns begin that format 1 lacked. While they are all empty, a row hashes as it did without them."""

    @cached_property
    def insert(self) -> str:
        columns = ("seq", "hash", *self.hashed, *self.erasable)
        return f"INSERT INTO {self.name} ({', '.join(columns)}) VALUES ({marks(columns)})"


def link(previous_hash: str, table: Table, seq: int, values: Sequence[Any]) -> str:
    if table.first_added and not any(values[table.first_added :]):
        values = values[: table.first_added]
    return hashlib.sha256(orjson.dumps((previous_hash, table.name, seq, *values))).hexdigest()


def append(db: Db, table: Table, values: Sequence[Any], erasable: Sequence[Any] = ()) -> None:
    db.at_commit(_seal, (table, values, erasable))


def _seal(db: Db, entries: list[tuple[Table, Sequence[Any], Sequence[Any]]]) -> None:
    [head] = db.all("SELECT seq, hash FROM chain_head")
    seq, digest = head["seq"], head["hash"]
    rows: dict[str, list[Sequence[Any]]] = {}
    for table, values, erasable in entries:
        seq += 1
        digest = link(digest, table, seq, values)
        rows.setdefault(table.insert, []).append((seq, digest, *values, *erasable))
    for insert, batch in rows.items():
        db.many(insert, batch)
    db.run("UPDATE chain_head SET seq = ?, hash = ?", seq, digest)

"""Copies every table from one database to another, of either kind, at the same release."""

from pathlib import Path

from broker.errors import SetupError
from broker.store.db import Db, marks
from broker.store.migrations import migrate
from broker.store.sqlite import SqliteDb

ROWS_AT_ONCE = 200


def copy_tables(source: Db, target: Db) -> dict[str, int]:
    """Both need an open transaction. Returns the number of rows in each table."""
    if any(target.one(f"SELECT 1 AS found FROM {table} LIMIT 1") for table in ("tasks", "ledger", "audit")):
        raise SetupError("The database is not empty, and nothing was changed. Use a new data_dir or database.")
    counts = {}
    for table, columns in _tables().items():
        listed, counts[table] = ", ".join(f'"{column}"' for column in columns), 0
        target.run(f"DELETE FROM {table}")
        for page in source.scan(f"SELECT {listed} FROM {table}", ROWS_AT_ONCE):
            rows = [[row[column] for column in columns] for row in page]
            if table == "task_words":
                target.insert_at_once(f"{table} ({listed})", rows)
            else:
                target.many(f"INSERT INTO {table} ({listed}) VALUES ({marks(columns)})", rows)
            counts[table] += len(rows)
    return counts


def open_file(path: Path) -> SqliteDb:
    """A SQLite file at this release, inside a transaction. Closing it without a commit leaves it as it was."""
    db = SqliteDb(path)
    try:
        db.run("BEGIN")
        migrate(db)
    except BaseException:
        db.close()
        raise
    return db


def _tables() -> dict[str, list[str]]:
    db = open_file(Path(":memory:"))
    # Each database builds its own full-text index as the rows arrive.
    sql = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT GLOB '*_fts*'"
    names = [row["name"] for row in db.all(sql)]
    tables = {name: [row["name"] for row in db.all(f"PRAGMA table_info({name})")] for name in names}
    db.close()
    return tables

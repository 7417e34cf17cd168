"""Applies the files in `schema/`, in the order of their names, once each. A released file never changes."""

import re
from pathlib import Path

from broker.errors import SetupError
from broker.store.db import Db
from broker.util import clock

SCHEMA = Path(__file__).with_name("schema")


def migrate(db: Db) -> None:
    db.run("CREATE TABLE IF NOT EXISTS migrations (name TEXT PRIMARY KEY, at_ms BIGINT NOT NULL)")
    applied = {row["name"] for row in db.all("SELECT name FROM migrations")}
    steps = {path.stem: path for path in sorted(SCHEMA.glob("*.sql"))}
    if unknown := applied - steps.keys():
        raise SetupError(f"The database is from a newer release (it has {min(unknown)}). Upgrade the broker.")
    for name, path in steps.items():
        if name not in applied:
            for statement in re.sub(r"--.*", "", path.read_text()).split(";"):
                if statement.strip():
                    db.run(statement)
            db.run("INSERT INTO migrations (name, at_ms) VALUES (?, ?)", name, clock.now_ms())

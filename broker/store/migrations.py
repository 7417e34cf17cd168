"""Applies the files in `schema/`, in the order of their names, once each. A released file never changes."""

import re
import runpy
from pathlib import Path

from broker.errors import SetupError
from broker.store.db import Db
from broker.util import clock

SCHEMA = Path(__file__).with_name("schema")


def migrate(db: Db) -> None:
    db.run("CREATE TABLE IF NOT EXISTS migrations (name TEXT PRIMARY KEY, at_ms BIGINT NOT NULL)")
    applied = {row["name"] for row in db.all("SELECT name FROM migrations")}
    steps = {path.stem: path for path in sorted(SCHEMA.glob("[0-9]*.*"))}
    if unknown := applied - steps.keys():
        raise SetupError(f"The database is from a newer release (it has {min(unknown)}). Upgrade the broker.")
    for name, path in steps.items():
        if name not in applied:
            _apply(db, path)
            db.run("INSERT INTO migrations (name, at_ms) VALUES (?, ?)", name, clock.now_ms())


def _apply(db: Db, path: Path) -> None:
    """A step that differs between the databases is a Python file with a function `migrate`."""
    db.be_patient()
    if path.suffix == ".py":
        runpy.run_path(str(path))["migrate"](db)
        return
    for statement in re.sub(r"--.*", "", path.read_text()).split(";"):
        if statement.strip():
            db.run(statement)

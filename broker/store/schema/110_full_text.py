"""Sets up each database's own full-text index, and fills the table of labels."""

import orjson

from broker.store.db import Db
from broker.store.sqlite import SqliteDb


def migrate(db: Db) -> None:
    if isinstance(db, SqliteDb):
        from sqlite_utils import Database

        words = Database(db.connection, recursive_triggers=False, execute_plugins=False).table("task_words")
        # The words come split and case-folded, and this tokenizer leaves them as they are.
        words.enable_fts(["words"], create_triggers=True, tokenize="ascii")
        # With the default of 4, a merge in steps can stop while it still has 2 or 3 segments to do.
        db.run("INSERT INTO task_words_fts (task_words_fts, rank) VALUES ('usermerge', 2)")
        db.run("CREATE VIRTUAL TABLE task_words_fts_terms USING fts5vocab (task_words_fts, instance)")
    else:
        db.run("ALTER TABLE task_words ALTER COLUMN words TYPE tsvector USING words::tsvector")
        db.run("CREATE INDEX task_words_fts ON task_words USING gin (words)")
    for rows in db.scan("SELECT id, terms FROM tasks", 1000):
        labels = [(*label, row["id"]) for row in rows for label in orjson.loads(row["terms"])["labels"].items()]
        db.many("INSERT INTO task_labels (key, value, task_id) VALUES (?, ?, ?)", labels)

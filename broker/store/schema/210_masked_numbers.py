"""Format 1 masked secrets in the text of JSON, so one made of digits could leave a row that was no longer JSON."""

import json
import re

from broker.store.db import Db

MASK = "[redacted]"
COLUMNS = {"events": ("data", "task_id, seq"), "audit": ("facts", "seq"), "outbox": ("data", "id")}
_STRING_OR_MASKED_NUMBER = re.compile(r'("(?:[^"\\]|\\.)*")|(?:[-+.\deE]*\[redacted\])+[-+.\deE]*')
_ESCAPE = re.compile(r'(\\u[0-9a-f]{4}|\\["\\/bfnrt])|\\')


def migrate(db: Db) -> None:
    for table, (column, key) in COLUMNS.items():
        names, mended = key.split(", "), []
        for rows in db.scan(f"SELECT {key}, {column} FROM {table} WHERE {column} LIKE '%{MASK}%'", 200):
            mended += [(_mend(row[column]), *(row[name] for name in names)) for row in rows if _is_broken(row[column])]
        db.many(f"UPDATE {table} SET {column} = ? WHERE {' AND '.join(f'{name} = ?' for name in names)}", mended)


def _is_broken(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return True
    return False


def _mend(text: str) -> str:
    """A masked number becomes a string, and a backslash whose escape was masked is dropped."""
    return _STRING_OR_MASKED_NUMBER.sub(lambda m: _ESCAPE.sub(r"\1", m[1]) if m[1] else f'"{m[0]}"', text)

"""Turns a stored archive back into the file that was uploaded, a part at a time."""

import base64
from collections.abc import Iterable
from itertools import chain
from tempfile import TemporaryFile
from typing import BinaryIO

from broker.journal import archives
from broker.store import Db
from broker.workspaces.tree import PathError

# Between two slices, the event loop can have the interpreter.
SLICE_CHARS = 2**14
UNREADABLE = "The archive cannot be read. Send a whole, unencrypted zip or tar file, in base64."


def uploaded_archive(db: Db, task_id: str) -> BinaryIO | None:
    """Run it as a report. Raises `PathError`."""
    parts = archives.parts(db, task_id)
    first = next(parts, None)
    return None if first is None else decode(chain([first], parts))


def decode(parts: Iterable[str]) -> BinaryIO:
    """Into a temporary file. The base64 may be wrapped in lines, and cut into parts anywhere."""
    file, rest = TemporaryFile(), ""  # noqa: SIM115
    try:
        for piece in (part[at : at + SLICE_CHARS] for part in parts for at in range(0, len(part), SLICE_CHARS)):
            text = rest + "".join(piece.split())
            whole = len(text) - len(text) % 4
            file.write(base64.b64decode(text[:whole], validate=True))
            rest = text[whole:]
        file.write(base64.b64decode(rest, validate=True))
    except ValueError:
        file.close()
        raise PathError(UNREADABLE) from None
    file.seek(0)
    return file

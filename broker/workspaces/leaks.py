"""Secrets that a task has written into its files. The broker never rewrites a file, so it holds such work back."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain

from broker.util.redaction import MASK, redact, secrets_in
from broker.workspaces import baseline
from broker.workspaces.tree import PathError, Tree, printable
from broker.workspaces.workspace import Workspace


def faults(workspace: Workspace, paths: Iterable[str]) -> dict[str, str]:
    """By path, what is wrong and the fix. A secret that a file began with is its owner's business. Blocks."""
    found = {}
    for path in () if workspace.is_unwritten else paths:
        if not (now := _secrets(workspace, path)):
            continue
        before, shown = _secrets(baseline.original(workspace), path), redact(printable(path))
        if now - before - {MASK}:
            found[path] = f"{shown} has a secret of this installation in it. Take the secret out."
        elif MASK in now - before and before - now:
            found[path] = (
                f"{shown} has {MASK} where it had a secret, which you were shown masked. "
                "Restore the file, and edit it without touching that value."
            )
    return found


def _secrets(tree: Tree, path: str) -> set[str]:
    """A patch also holds the file's name, and where a link points."""
    name = os.fsencode(path)
    with suppress(PathError), tree.open(path) as file:
        return secrets_in(chain([name, b"\0"], _data_of(file.fileno())))
    with suppress(PathError):
        return secrets_in([name, b"\0", os.fsencode(tree.read_link(path))])
    return set()


def _data_of(descriptor: int) -> Iterator[bytes]:
    """Skips the holes of a sparse file, which can be terabytes long and take no room."""
    position = 0
    # Seeking fails where no data follows.
    with suppress(OSError):
        while chunk := os.pread(
            descriptor, baseline.CHUNK_BYTES, position := os.lseek(descriptor, position, os.SEEK_DATA)
        ):
            position += len(chunk)
            yield chunk

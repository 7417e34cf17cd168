"""Folders for the files that a sandbox mounts, which can hold a task's instructions and its token.

Whoever uses one holds a lock in it. That tells one in use from what a killed broker has left, also on a shared volume.
"""

import fcntl
from contextlib import suppress
from pathlib import Path

from broker.util.ids import new_id
from broker.workspaces.tree import remove_tree

PREFIX = "sandbox"


class Staging:
    """One such folder, until it is removed or this process ends."""

    def __init__(self, scratch: Path) -> None:
        self.folder = scratch / new_id(PREFIX)
        self.folder.mkdir(parents=True)
        self._lock = (self.folder / "lock").open("wb")
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    def remove(self) -> None:
        with self._lock:
            remove_tree(self.folder)


def remove_abandoned(data_dir: Path) -> None:
    """Blocks."""
    for folder in list(data_dir.glob(f"scratch/*/{PREFIX}_*")):
        with suppress(BlockingIOError, FileNotFoundError), (folder / "lock").open("rb+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            remove_tree(folder)

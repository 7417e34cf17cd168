"""Clones and prepared environments, kept in `data_dir/cache`. These all block.

An entry appears and goes by one rename and never changes in between, so nodes that share a disk need no lock.
"""

import hashlib
import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from broker.config import Config
from broker.executor import Json
from broker.store import StoreUnavailable
from broker.util.ids import new_id
from broker.workspaces.copies import link_tree
from broker.workspaces.tree import PathError, Tree, remove_tree

log = logging.getLogger(__name__)

DAY_S = 86_400
NOTE, FILES, DRAFT = "note.json", "files", ".draft"


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


class Cache:
    """Folders by key, each with a note. Those used longest ago go first."""

    def __init__(self, config: Config) -> None:
        self._folder = config.data_dir / "cache"
        self._max_bytes, self._max_age_s = config.cache.max_mb * 2**20, config.cache.max_days * DAY_S
        self.is_on = self._max_bytes > 0

    def note(self, key: str) -> Json | None:
        with suppress(OSError, ValueError):
            note: Json = json.loads((self._folder / key / NOTE).read_bytes())
            if time.time() - note["made_s"] < self._max_age_s:
                return note
        return None

    def take(self, key: str, note: Json, target: Path) -> bool:
        """Links the entry's files into an empty folder, which nothing may then write into."""
        with suppress(OSError, PathError, StoreUnavailable):
            os.utime(self._folder / key)
            link_tree(self._folder / key / FILES, target)
            # One that was removed meanwhile may have been linked only in part.
            if self.note(key) == note:
                return True
        remove_tree(target)
        target.mkdir()
        return False

    def put(self, key: str, note: Json, source: Path, paths: Sequence[str], task_id: str) -> None:
        """Keeps these paths of a folder that nothing will write into again. A failure costs only time."""
        draft = self._folder / new_id(DRAFT)
        try:
            (draft / FILES).mkdir(parents=True)
            for path in paths:
                (target := draft / FILES / path).parent.mkdir(parents=True, exist_ok=True)
                if (source / path).is_dir() and not (source / path).is_symlink():
                    link_tree(source / path, target)
                else:
                    os.link(source / path, target, follow_symlinks=False)
            size = sum(facts.st_blocks * 512 for _, facts in Tree(draft).walk(lambda _: True))
            if size > self._max_bytes:
                return
            (draft / NOTE).write_text(json.dumps(note | {"bytes": size, "made_s": time.time()}))
            (draft / task_id).touch()
            self.trim(room=size)
            # After a power cut, half an entry would reach every later task.
            subprocess.run(["sync", *(["-f", str(draft)] if sys.platform == "linux" else [])], check=True)
            if not (self._folder / key).exists():
                draft.rename(self._folder / key)
        except (OSError, PathError, StoreUnavailable, subprocess.CalledProcessError) as error:
            log.warning("a folder was not cached", extra={"task_id": task_id, "error": str(error)})
        finally:
            remove_tree(draft)

    def trim(self, room: int = 0) -> None:
        """Removes what is too old or too much, and what a crash has left."""
        used = {}
        for entry in self._folder.glob("*"):
            with suppress(FileNotFoundError):
                used[entry] = entry.stat().st_mtime
        for entry in sorted(used, key=used.__getitem__, reverse=True):
            if entry.name.startswith(DRAFT):
                is_kept = time.time() - used[entry] < DAY_S
            else:
                note = self.note(entry.name)
                is_kept = note is not None and (room := room + note["bytes"]) <= self._max_bytes
            if not is_kept:
                self._remove(entry)

    def forget(self, task_id: str) -> None:
        """Removes what this task has put in, which may hold its data."""
        for mark in list(self._folder.glob(f"[!.]*/{task_id}")):
            self._remove(mark.parent)

    def _remove(self, entry: Path) -> None:
        with suppress(FileNotFoundError):
            remove_tree(entry.rename(self._folder / new_id(DRAFT)))

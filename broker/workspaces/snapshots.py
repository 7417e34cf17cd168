"""A task's three folders as objects that never change. These all block.

A snapshot is an index of every entry, and a pack with the content of the files that changed since the one before.
"""

import gzip
import json
import os
import shutil
import stat
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from tempfile import TemporaryFile
from typing import IO, NamedTuple, Protocol

from broker.util.ids import new_id
from broker.workspaces.baseline import FILE, is_same_content
from broker.workspaces.tree import PathError, Tree, is_within_limits
from broker.workspaces.workspace import Workspace

CHUNK_BYTES = 2**20
# File times move in ticks, so a file this fresh could change again and look the same.
UNSETTLED_NS = 20_000_000


class Bucket(Protocol):
    """Where a cluster keeps workspaces."""

    def put(self, key: str, content: IO[bytes] | bytes) -> None: ...
    def get(self, key: str) -> Iterator[bytes]: ...
    def remove(self, prefix: str) -> None: ...


class Entry(NamedTuple):
    mode: int
    source: str = ""
    """A file's pack, or a link's target."""
    offset: int = 0
    size: int = 0
    modified_ns: int = 0


class Snapshots:
    """Saves and restores one task's folders."""

    def __init__(self, bucket: Bucket, workspace: Workspace) -> None:
        self._bucket, self._workspace = bucket, workspace
        self._trees = {"baseline": Tree(workspace.baseline), "root": Tree(workspace.root), "home": Tree(workspace.home)}
        self._name = ""
        self._index: dict[str, Entry] = {}
        self._stamps: dict[str, tuple[int, ...]] = {}

    def save(self) -> str:
        """Returns the snapshot's name: the last one's, if nothing has changed."""
        name, index, stamps = new_id("snap"), dict[str, Entry](), dict[str, tuple[int, ...]]()
        settled_ns = time.time_ns() - UNSETTLED_NS
        with TemporaryFile(dir=self._workspace.data_dir) as pack:
            for place, tree, path, facts in self._entries():
                # An agent may be at work, and what it has just removed is left out.
                with suppress(PathError):
                    if stat.S_ISDIR(facts.st_mode):
                        index[place] = Entry(facts.st_mode)
                    elif stat.S_ISLNK(facts.st_mode):
                        index[place] = Entry(facts.st_mode, tree.read_link(path))
                    elif stat.S_ISREG(facts.st_mode):
                        is_same = self._stamps.get(place) == _stamp(place, facts)
                        known = self._index[place] if is_same else self._as_in_baseline(index, place, facts)
                        index[place] = known or _append(pack, name, tree, path, facts)
                        if is_same or _is_baseline(place) or facts.st_ctime_ns < settled_ns:
                            stamps[place] = _stamp(place, facts)
            if index != self._index:
                if pack.tell():
                    pack.seek(0)
                    self._bucket.put(self._key(name, "pack"), pack)
                self._bucket.put(self._key(name, "index"), gzip.compress(json.dumps(index).encode(), 1))
                self._name, self._index = name, index
        self._stamps = stamps
        return self._name

    def restore(self, name: str) -> None:
        """Into folders that do not exist yet. Raises `FileNotFoundError` if the bucket lacks the snapshot."""
        listed = json.loads(gzip.decompress(b"".join(self._bucket.get(self._key(name, "index")))))
        self._name, self._index = name, {place: Entry(*entry) for place, entry in listed.items()}
        packs: dict[str, list[str]] = defaultdict(list)
        for place, entry in self._index.items():
            tree, path = self._locate(place)
            if path == ".":
                tree.root.mkdir(parents=True)
            elif stat.S_ISDIR(entry.mode):
                tree.make_folder(path)
            elif stat.S_ISLNK(entry.mode):
                tree.make_link(path, entry.source)
            else:
                packs[entry.source if entry.size else ""].append(place)
        for pack_name, places in packs.items():
            with TemporaryFile(dir=self._workspace.data_dir) as pack:
                pack.writelines(self._bucket.get(self._key(pack_name, "pack")) if pack_name else ())
                for place in places:
                    self._extract(pack, place)

    def _as_in_baseline(self, index: dict[str, Entry], place: str, facts: os.stat_result) -> Entry | None:
        """A file that the task has not changed is stored once. The baseline comes first in the index."""
        tree, path = self._locate(place)
        entry = index.get(f"baseline/{path}") if place.startswith("root/") else None
        is_alike = entry and (entry.mode, entry.size) == (facts.st_mode, facts.st_size)
        if entry and is_alike and is_same_content(self._trees["baseline"], tree, path, FILE):
            return entry._replace(modified_ns=facts.st_mtime_ns)
        return None

    def _extract(self, pack: IO[bytes], place: str) -> None:
        entry, (tree, path) = self._index[place], self._locate(place)
        pack.seek(entry.offset)
        with tree.open(path, write=True) as file:
            for left in range(entry.size, 0, -CHUNK_BYTES):
                file.write(pack.read(min(left, CHUNK_BYTES)))
            file.flush()
            os.fchmod(file.fileno(), entry.mode & 0o777)
            os.utime(file.fileno(), ns=(entry.modified_ns, entry.modified_ns))
            self._stamps[place] = _stamp(place, os.fstat(file.fileno()))

    def _entries(self) -> Iterator[tuple[str, Tree, str, os.stat_result]]:
        for part, tree in self._trees.items():
            if tree.root.exists():
                yield f"{part}/.", tree, ".", tree.root.stat()
                entries = tree.walk(lambda path, tree=tree: _can_enter(tree, path))  # type: ignore[misc]
                yield from ((f"{part}/{path}", tree, path, facts) for path, facts in entries if is_within_limits(path))

    def _locate(self, place: str) -> tuple[Tree, str]:
        part, _, path = place.partition("/")
        return self._trees[part], path

    def _key(self, name: str, kind: str) -> str:
        return f"{self._workspace.task_id}/{name}.{kind}"


def _append(pack: IO[bytes], name: str, tree: Tree, path: str, facts: os.stat_result) -> Entry:
    offset = pack.tell()
    with tree.open(path) as file:
        shutil.copyfileobj(file, pack, CHUNK_BYTES)
    return Entry(facts.st_mode, name, offset, pack.tell() - offset, facts.st_mtime_ns)


def _stamp(place: str, facts: os.stat_result) -> tuple[int, ...]:
    # A baseline's files never change, but their ctime moves whenever another task links them from the cache.
    return facts.st_ino, facts.st_size, facts.st_mtime_ns, 0 if _is_baseline(place) else facts.st_ctime_ns


def _is_baseline(place: str) -> bool:
    return place.startswith("baseline/")


def _can_enter(tree: Tree, path: str) -> bool:
    return is_within_limits(path) and os.access(tree.root / path, os.R_OK | os.X_OK)

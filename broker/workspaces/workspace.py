"""A task's files: where they are kept, and the task's own rules for them."""

import io
import os
import stat
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from broker.executor import Json
from broker.schemas.workspaces import GivenFile, content_of
from broker.util.ids import new_id
from broker.workspaces.patterns import Patterns
from broker.workspaces.tree import (
    PathError,
    Tree,
    in_git,
    is_git,
    is_within_limits,
    printable,
    relative_path,
    remove_tree,
)

# Up to this many files are written only when needed, and faster than a thread could be woken for them.
FEW_FILES = 8


class Workspace(Tree):
    """One of `files` alone is read from the request until something needs it on disk, which much work never does."""

    def __init__(self, data_dir: Path, task_id: str, request: Json | None = None) -> None:
        """`request` is the task as submitted. Without it, the workspace can be removed and little else."""
        super().__init__(data_dir.joinpath("workspaces", task_id))
        self.data_dir, self.task_id = data_dir, task_id
        self.given_files: Mapping[str, GivenFile] = (request or {}).get("files", {})
        self.source: Json = (request or {}).get("workspace") or {}
        self.follows: str | None = (request or {}).get("follows")
        self.read_only = Patterns(self.source.get("read_only", ()))
        self.hidden = Patterns(self.source.get("hidden", ()))
        self.keep: Callable[[], Awaitable[None]] | None = None
        """Set where workspaces move between nodes. Call it before a record that rests on the files."""

    @property
    def home(self) -> Path:
        """Where a CLI agent keeps its session."""
        return self.data_dir / "homes" / self.root.name

    @property
    def baseline(self) -> Path:
        """How it started, out of every agent's reach. For a task of `files` alone, it is made on first use."""
        return self.data_dir / "baselines" / self.task_id

    @property
    def scratch(self) -> Path:
        """Copies and half-built baselines, where `remove` finds what a crash has left."""
        return self.data_dir / "scratch" / self.task_id

    def remove(self) -> None:
        is_copy = self.root.name != self.task_id
        for folder in (self.root, self.home) if is_copy else (self.root, self.home, self.baseline, self.scratch):
            remove_tree(folder)

    @property
    def is_unwritten(self) -> bool:
        return not (self.source or self.follows or os.access(self.root, os.F_OK))

    def write_out(self) -> None:
        if self.is_unwritten and self.given_files:
            with self.staging(self.root) as staged:
                staged.fill(self.given_files)
        elif not self.source:
            self.root.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def temporary(self) -> Iterator[Tree]:
        folder = Tree(self.scratch / new_id("new"))
        folder.root.mkdir(parents=True)
        try:
            yield folder
        finally:
            remove_tree(folder.root)

    @contextmanager
    def staging(self, target: Path) -> Iterator[Tree]:
        """A folder in which to build another. A build that is cut off never passes for one."""
        with self.temporary() as staged:
            yield staged
            target.parent.mkdir(exist_ok=True)
            try:
                staged.root.rename(target)
            except OSError:
                if not target.exists():
                    raise

    def open(self, path: str, *, write: bool = False) -> BinaryIO:
        path = relative_path(path)
        self.check(path, write=write)
        if write:
            self.write_out()
        elif self.is_unwritten:
            return io.BytesIO(content_of(self._given(path)))
        return super().open(path, write=write)

    @cached_property
    def _given_by_path(self) -> dict[str, GivenFile]:
        return {relative_path(name): given for name, given in self.given_files.items()}

    def _given(self, path: str) -> GivenFile:
        files = self._given_by_path
        if path in files:
            return files[path]
        if path == "." or any(name.startswith(f"{path}/") for name in files):
            raise PathError(f"{path} is not a regular file.")
        raise PathError(f"{path} cannot be opened: no such file or directory.")

    def replace(self, path: str, content: bytes) -> None:
        self.check(relative_path(path), write=True)
        self.write_out()
        super().replace(path, content)

    def walk(self, enter: Callable[[str], bool], folder: str = ".") -> Iterator[tuple[str, os.stat_result]]:
        if self.is_unwritten and self.given_files:
            self.write_out()
        return super().walk(enter, folder) if self.root.exists() else iter(())

    def check(self, path: str, *, write: bool) -> None:
        if path in self.hidden:
            raise PathError(f"{path} is hidden from this task.")
        if write and (path in self.read_only or in_git(path)):
            raise PathError(f"{path} is read-only in this task. Leave it as it is.")

    def files(self, folder: str = ".") -> Iterator[str]:
        return (path for path, _ in self.entries(folder))

    def entries(self, folder: str = ".") -> Iterator[tuple[str, os.stat_result]]:
        """Regular files under a folder, in order, leaving out git's own and names that are not valid text."""

        def usable(path: str) -> bool:
            return is_within_limits(path) and printable(path) == path and not is_git(path) and path not in self.hidden

        return (entry for entry in self.walk(usable, folder) if stat.S_ISREG(entry[1].st_mode) and usable(entry[0]))

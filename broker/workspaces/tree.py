"""A folder whose content an agent controls. Every access follows no symlink, and stays inside it."""

import errno
import os
import posixpath
import shutil
import stat
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from broker.executor import WORKSPACE
from broker.schemas.workspaces import GivenFile, content_of
from broker.util.ids import new_id

MAX_PATH_CHARS = 1024
MAX_PATH_DEPTH = 64
MAX_NAME_BYTES = 255
STAGED = ".broker-staged"
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class PathError(ValueError):
    """A path that cannot be used, in words that name no folder of this machine."""


def relative_path(path: str) -> str:
    """The one spelling of a path that policy sees and tools use. The workspace itself is `.`."""
    clean = posixpath.normpath(path)
    if clean == WORKSPACE or clean.startswith(WORKSPACE + "/"):
        clean = clean[len(WORKSPACE) + 1 :] or "."
    parts = clean.split("/")
    if len(clean) > MAX_PATH_CHARS or len(parts) > MAX_PATH_DEPTH:
        raise PathError(f"A path may have {MAX_PATH_CHARS} characters and {MAX_PATH_DEPTH} parts at most.")
    if parts[0] in ("", ".."):
        raise PathError(f"{path!r} is outside the workspace. Use a path inside it, such as src/app.py.")
    if "\0" in clean or max(map(len, os.fsencode(clean).split(b"/"))) > MAX_NAME_BYTES:
        raise PathError(f"{path!r} is not a valid file name.")
    return clean


def unlock_tree(path: Path) -> None:
    """For a folder in which nothing is running."""
    subprocess.run(["chmod", "-R", "u+rwX", path], capture_output=True)


def remove_tree(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    try:
        shutil.rmtree(path)
    except (PermissionError, RecursionError):
        # An agent can leave folders that are locked, or nested deeper than Python goes.
        unlock_tree(path)
        subprocess.run(["rm", "-rf", path], check=True)


def _open(name: str | Path, flags: int, folder: int | None = None) -> int:
    """Gives the broker back its leave to read what an agent has locked. Only root would not need that."""
    try:
        return os.open(name, flags, 0o644, dir_fd=folder)
    except PermissionError:
        if flags & os.O_WRONLY:
            raise
        if folder is not None:
            _unlock(folder)
        mode = os.lstat(name, dir_fd=folder).st_mode
        # The name may have become a link, which Linux then refuses to change.
        with suppress(NotImplementedError, ValueError):
            os.chmod(name, _readable(mode), dir_fd=folder, follow_symlinks=False)
        return os.open(name, flags, dir_fd=folder)


def _unlock(descriptor: int) -> None:
    mode = os.fstat(descriptor).st_mode
    if mode != _readable(mode):
        os.fchmod(descriptor, _readable(mode))


def _readable(mode: int) -> int:
    return mode | (0o500 if stat.S_ISDIR(mode) else 0o400)


class Tree:
    """A folder whose content is not trusted."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def fill(self, files: Mapping[str, GivenFile]) -> None:
        """Writes the submitter's files, which `read_only` and `hidden` do not bind."""
        self.root.mkdir(parents=True, exist_ok=True)
        for path, given in files.items():
            with Tree.open(self, path, write=True) as file:
                file.write(content_of(given))

    def open(self, path: str, *, write: bool = False) -> BinaryIO:
        """Opens a regular file, following no symlink on the way. Raises `PathError`."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC if write else os.O_RDONLY
        with self._parent(path, make=write) as (folder, name):
            # Without O_NONBLOCK, a named pipe would stall the broker.
            descriptor = _open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, folder)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise PathError(f"{path} is not a regular file.")
        return open(descriptor, "wb") if write else open(descriptor, "rb")

    def replace(self, path: str, content: bytes) -> None:
        """Durably, and whole or not at all, so that a crash or a full disk loses nothing. Raises `PathError`."""
        with self._parent(path, make=True) as (folder, name):
            mode, staged = stat.S_IFREG | 0o644, new_id(STAGED)
            with suppress(FileNotFoundError):
                mode = os.lstat(name, dir_fd=folder).st_mode
            if not stat.S_ISREG(mode):
                raise PathError(f"{path} is not a regular file.")
            try:
                with open(os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "wb") as file:
                    file.write(content)
                    file.flush()
                    os.fchmod(file.fileno(), mode & 0o777)
                    os.fsync(file.fileno())
                os.rename(staged, name, src_dir_fd=folder, dst_dir_fd=folder)
            except OSError:
                with suppress(FileNotFoundError):
                    os.unlink(staged, dir_fd=folder)
                raise
            os.fsync(folder)

    def read_link(self, path: str) -> str:
        with self._parent(path) as (folder, name):
            return os.readlink(name, dir_fd=folder)

    def make_link(self, path: str, target: str) -> None:
        with self._parent(path, make=True) as (folder, name):
            os.symlink(target, name, dir_fd=folder)

    def make_folder(self, path: str) -> None:
        with self._parent(path, make=True) as (folder, name), suppress(FileExistsError):
            os.mkdir(name, dir_fd=folder)

    def empty_folder(self, path: str) -> None:
        remove_tree(self.root / self.resolve(path))
        self.make_folder(path)

    def resolve(self, path: str) -> str:
        """Like `relative_path`, and also refuses a symlink, through which a rule about a path could be dodged."""
        clean, place = relative_path(path), str(self.root)
        for part in clean.split("/"):
            folder, place = place, f"{place}/{part}"
            # A Mac's disks take Tests for tests, and a rule about one would not bind the other.
            with suppress(OSError):
                if (
                    sys.platform == "darwin"
                    and part != "."
                    and os.path.lexists(place)
                    and part not in os.listdir(folder)
                ):
                    raise PathError(f"{clean} is spelled differently on disk. Use the name as it is listed.")
            if os.path.islink(place):
                raise PathError(f"{clean} is, or is under, a symbolic link. Name the real file.")
        return clean

    def walk(self, enter: Callable[[str], bool], folder: str = ".") -> Iterator[tuple[str, os.stat_result]]:
        """Every entry in order, a folder's own before those of the folders in it."""
        pending = [relative_path(folder)]
        while pending:
            current, entries = pending.pop(), []
            with self._parent(current) as (parent, name):
                descriptor = _open(name, _FOLDER, parent)
                try:
                    _unlock(descriptor)
                    for entry in sorted(os.listdir(descriptor)):
                        with suppress(FileNotFoundError):
                            path = entry if current == "." else f"{current}/{entry}"
                            entries.append((path, os.lstat(entry, dir_fd=descriptor)))
                finally:
                    os.close(descriptor)
            yield from entries
            pending += (path for path, facts in reversed(entries) if stat.S_ISDIR(facts.st_mode) and enter(path))

    @contextmanager
    def _parent(self, path: str, *, make: bool = False) -> Iterator[tuple[int, str]]:
        *folders, name = relative_path(path).split("/")
        current = -1
        try:
            current = _open(self.root, _FOLDER)
            for folder in folders:
                if make:
                    with suppress(FileExistsError):
                        os.mkdir(folder, dir_fd=current)
                parent, current = current, _open(folder, _FOLDER, current)
                os.close(parent)
            yield current, name
        except OSError as error:
            cause = "it is a symbolic link" if error.errno == errno.ELOOP else os.strerror(error.errno or 0).lower()
            raise PathError(f"{printable(path)} cannot be opened: {cause}.") from None
        finally:
            if current >= 0:
                os.close(current)


def is_within_limits(path: str) -> bool:
    return len(path) <= MAX_PATH_CHARS and path.count("/") < MAX_PATH_DEPTH


def is_git(path: str) -> bool:
    return path.rpartition("/")[2].lower() == ".git"


def in_git(path: str) -> bool:
    return ".git" in path.lower().split("/")


def printable(path: str) -> str:
    return os.fsencode(path).decode(errors="replace")

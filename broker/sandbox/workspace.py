"""A task's files. Agents control what is in them, so every access goes through `Workspace.open`."""

import errno
import os
import posixpath
import shutil
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from broker.executor import WORKSPACE

MAX_PATH_CHARS = 1024
MAX_PATH_DEPTH = 64
MAX_NAME_BYTES = 255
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
    if "\0" in clean or any(len(part.encode()) > MAX_NAME_BYTES for part in parts):
        raise PathError(f"{path!r} is not a valid file name.")
    return clean


class Workspace:
    def __init__(self, data_dir: Path, task_id: str) -> None:
        self.root = data_dir / "workspaces" / task_id
        self._data_dir = data_dir

    @property
    def home(self) -> Path:
        """Where a CLI agent keeps its session."""
        return self._data_dir / "homes" / self.root.name

    def fill(self, files: Mapping[str, str]) -> None:
        self.root.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            with self.open(path, write=True) as file:
                file.write(text.encode())

    def remove(self) -> None:
        for folder in (self.root, self.home):
            with suppress(FileNotFoundError):
                shutil.rmtree(folder)

    def open(self, path: str, *, write: bool = False) -> BinaryIO:
        """Opens a regular file, following no symlink on the way. Raises `PathError`."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC if write else os.O_RDONLY
        descriptor = self._descend(path, flags, make_folders=write)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise PathError(f"{path} is not a regular file.")
        return open(descriptor, "wb") if write else open(descriptor, "rb")

    def resolve(self, path: str) -> str:
        """Like `relative_path`, and also refuses a symlink, through which a rule about a path could be dodged."""
        clean, place = relative_path(path), str(self.root)
        for part in clean.split("/"):
            place = f"{place}/{part}"
            if os.path.islink(place):
                raise PathError(f"{clean} is, or is under, a symbolic link. Name the real file.")
        return clean

    def files(self, folder: str = ".") -> Iterator[str]:
        """Regular files under a folder, in order, leaving out git's own and names that are not valid text."""
        pending = [relative_path(folder)]
        while pending:
            current = pending.pop()
            descriptor = self._descend(current, _FOLDER, make_folders=False)
            try:
                with os.scandir(descriptor) as listing:
                    entries = sorted(
                        (e.name, e.is_file(follow_symlinks=False), e.is_dir(follow_symlinks=False)) for e in listing
                    )
            finally:
                os.close(descriptor)
            folders = []
            for name, is_file, is_folder in entries:
                with suppress(PathError, UnicodeError):
                    path = relative_path(f"{current}/{name}")
                    if is_file:
                        yield path
                    elif is_folder and name != ".git":
                        folders.append(path)
            pending += reversed(folders)

    def _descend(self, path: str, flags: int, *, make_folders: bool) -> int:
        *folders, name = relative_path(path).split("/")
        current = -1
        try:
            current = os.open(self.root, _FOLDER)
            for folder in folders:
                if make_folders:
                    with suppress(FileExistsError):
                        os.mkdir(folder, dir_fd=current)
                parent, current = current, os.open(folder, _FOLDER, dir_fd=current)
                os.close(parent)
            # Without O_NONBLOCK, a named pipe would stall the broker.
            return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o644, dir_fd=current)
        except OSError as error:
            cause = "it is a symbolic link" if error.errno == errno.ELOOP else os.strerror(error.errno or 0).lower()
            raise PathError(f"{path} cannot be opened: {cause}.") from None
        finally:
            if current >= 0:
                os.close(current)

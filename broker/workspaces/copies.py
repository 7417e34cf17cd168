"""Copies of folders. These all block, and raise `PathError`, or `StoreUnavailable` if the disk is full.

Folders that nothing writes into share their files as hard links: the cache, baselines, and the workspaces of ended
tasks. A folder that a process or a file tool can reach always has files of its own.
"""

import asyncio
import filecmp
import os
import signal
import stat
import subprocess
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from broker.schemas.workspaces import GivenFile, content_of
from broker.store import StoreUnavailable
from broker.util.ids import new_id
from broker.workspaces.tree import PathError, Tree, remove_tree

T = TypeVar("T")

COPIERS = 4
# More names might not fit on a command line.
MAX_NAMED = 1000
CANNOT_COPY = "The workspace cannot be copied. Check that the broker may read all its files."
DISK_FULL = (b"No space left on device", b"Disk quota exceeded")


def copy_tree(source: Path, target: Path) -> None:
    if not _cp("-a", source, target):
        raise PathError(CANNOT_COPY)


def copy_large_tree(source: Path, target: Path) -> None:
    """Shares the topmost entries out among a few processes, since making files keeps a core busy."""
    names = sorted(os.listdir(source))
    if not COPIERS <= len(names) <= MAX_NAMED:
        copy_tree(source, target)
        return
    target.mkdir(parents=True, exist_ok=True)
    commands = (["cp", "-a", "--", *names[start::COPIERS], str(target.absolute())] for start in range(COPIERS))
    with ThreadPoolExecutor(COPIERS) as copiers:
        if not all(list(copiers.map(partial(_succeeds, folder=source), commands))):
            raise PathError(CANNOT_COPY)


def link_tree(source: Path, target: Path) -> None:
    """Into a new or empty folder. It copies where the file system cannot link, or a file has too many links."""
    if not _cp("-al", source, target):
        remove_tree(target)
        copy_tree(source, target)


def unshare(folder: Path) -> None:
    """Gives a folder files of its own."""
    own = folder.with_name(new_id("own"))
    try:
        copy_tree(folder, own)
        remove_tree(folder)
        own.rename(folder)
    finally:
        remove_tree(own)


def put_files(tree: Tree, files: Mapping[str, GivenFile]) -> None:
    """Like `Tree.fill`, but never writes into a file that is there, which may be shared."""
    for path, given in files.items():
        if os.path.lexists(tree.root / tree.resolve(path)):
            tree.replace(path, content_of(given))
        else:
            tree.fill({path: given})


def share_unchanged(original: Path, folder: Path, scratch: Path) -> None:
    """Turns each file that is the same as the original's into a link to it. A reader never sees it missing."""
    pending, link = [(str(original), str(folder))], scratch / new_id("link")
    while pending:
        theirs, ours = pending.pop()
        # What an agent has locked keeps its copy.
        with suppress(OSError), os.scandir(theirs) as entries:
            for entry in entries:
                with suppress(OSError):
                    first, second = entry.stat(follow_symlinks=False), os.lstat(path := f"{ours}/{entry.name}")
                    if stat.S_ISDIR(first.st_mode) and stat.S_ISDIR(second.st_mode):
                        pending.append((entry.path, path))
                    elif _may_be_shared(first, second) and filecmp.cmp(entry.path, path, shallow=False):
                        os.link(entry.path, link)
                        try:
                            os.rename(link, path)
                        except OSError:
                            link.unlink()


async def to_the_end(work: Callable[..., T], *arguments: object) -> T:
    """Runs it on a thread. That cannot be cancelled, and its folder must not be removed under it."""
    thread = asyncio.ensure_future(asyncio.to_thread(work, *arguments))
    try:
        return await asyncio.shield(thread)
    finally:
        await asyncio.wait([thread])


def _may_be_shared(first: os.stat_result, second: os.stat_result) -> bool:
    return stat.S_ISREG(first.st_mode) and first.st_mode == second.st_mode and first.st_ino != second.st_ino


def _cp(options: str, source: Path, target: Path) -> bool:
    target.mkdir(parents=True, exist_ok=True)
    return _succeeds(["cp", options, f"{source}/.", str(target)])


def _succeeds(command: list[str], folder: Path | None = None) -> bool:
    """A full disk is not the task's fault, so the task resumes once there is room."""
    ran = subprocess.run(command, cwd=folder, env=os.environ | {"LC_ALL": "C"}, capture_output=True)
    if ran.returncode == -signal.SIGXFSZ or any(words in ran.stderr for words in DISK_FULL):
        raise StoreUnavailable(OSError("A workspace cannot be copied, since the disk is full."))
    return not ran.returncode

"""A workspace's changes as a patch for `git apply`. Git sees only content that is fed to it, never the workspace."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, BinaryIO

from broker.workspaces import baseline, leaks
from broker.workspaces.baseline import LINK, Change
from broker.workspaces.tree import PathError, Tree
from broker.workspaces.workspace import Workspace

MAX_PATCHED_MB = 512
# Whoever applies a patch installs these again.
INSTALLED = {"node_modules", ".venv", "venv"}


def content(
    thread: Sequence[Workspace], *, with_ignored: bool = False, checks_need_ignored: bool = False
) -> tuple[list[Change], Callable[[str], Tree]]:
    """The changes of one task, or of several that follow each other, with the tree that has each path's new content.

    Blocks. Raises `PathError`.
    """
    changes, holder = (
        baseline.thread_changes(thread) if thread[1:] else (baseline.changes(thread[0]), lambda _: thread[0])
    )
    if not (made := [change for change in changes if not change.is_incidental]):
        return [], holder
    if not shutil.which("git"):
        raise PathError("A patch needs git on the broker's machine.")
    ignored = set() if with_ignored else _ignored(baseline.original(thread[0]), made)
    if checks_need_ignored:
        ignored = set(filter(_is_installed, ignored))
    kept = [change for change in made if change.path not in ignored]
    for fault in leaks.faults(thread[-1], (change.path for change in kept if change.new_mode)).values():
        raise PathError(f"The patch is withheld. {fault}")
    return kept, holder


def patch(thread: Sequence[Workspace], *, with_ignored: bool = False, checks_need_ignored: bool = False) -> BinaryIO:
    """The same as a patch."""
    kept, holder = content(thread, with_ignored=with_ignored, checks_need_ignored=checks_need_ignored)
    result = tempfile.TemporaryFile()  # noqa: SIM115
    if not kept:
        return result
    start = baseline.original(thread[0])
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as stream:
        _git(scratch, "init", "-q", "--template=")
        _commit(stream, "old", lambda _: start, [(change.path, change.old_mode) for change in kept])
        _commit(stream, "new", holder, [(change.path, change.new_mode) for change in kept])
        stream.seek(0)
        _git(scratch, "fast-import", "--quiet", stdin=stream)
        _git(scratch, "diff-tree", "-r", "-p", "--binary", "--no-renames", "old", "new", "--", stdout=result)
    result.seek(0)
    return result


def left_out(workspace: Workspace, changes: Sequence[Change]) -> set[str]:
    """The new files that a patch would not have, apart from installed packages. Blocks. Raises `PathError`."""
    added = [change for change in changes if change.kind == "added" and not _is_installed(change.path)]
    if not (added and shutil.which("git")):
        return set()
    return _ignored(baseline.original(workspace), [change for change in added if not change.is_incidental])


def _is_installed(path: str) -> bool:
    return not INSTALLED.isdisjoint(path.split("/")[:-1])


def _ignored(start: Tree, made: Sequence[Change]) -> set[str]:
    """New files that the `.gitignore` files named at the start, such as build output."""
    added = [change.path for change in made if change.kind == "added"]
    with tempfile.TemporaryDirectory() as scratch:
        _git(scratch, "init", "-q", "--template=")
        for path in {str(folder / ".gitignore") for new in added for folder in Path(new).parents}:
            with suppress(PathError), start.open(path) as source, Tree(Path(scratch)).open(path, write=True) as file:
                shutil.copyfileobj(source, file)
        names = b"".join(os.fsencode(f"./{path}\0") for path in added)
        found = _git(scratch, "check-ignore", "--no-index", "--stdin", "-z", input=names, worst_code=1)
    return {name.removeprefix("./") for name in os.fsdecode(found).split("\0") if name}


def _commit(
    stream: IO[bytes], branch: str, holder: Callable[[str], Tree], entries: Sequence[tuple[str, int | None]]
) -> None:
    stream.write(f"commit refs/heads/{branch}\ncommitter broker <> 0 +0000\ndata 0\n".encode())
    for path, mode in entries:
        if mode is None:
            continue
        tree = holder(path)
        if mode == LINK:
            content = os.fsencode(tree.read_link(path))
        else:
            with tree.open(path) as file:
                size = os.fstat(file.fileno()).st_size
                if stream.tell() + size > MAX_PATCHED_MB * 2**20:
                    raise PathError(f"The changed files come to over {MAX_PATCHED_MB} MB. Download them one by one.")
                content = file.read(size)
        quoted = "".join(f"\\{byte:03o}" for byte in os.fsencode(path))
        stream.writelines([f'M {mode:o} inline "{quoted}"\ndata {len(content)}\n'.encode(), content, b"\n"])


def _git(folder: str, *arguments: str, worst_code: int = 0, stdout: Any = subprocess.PIPE, **streams: Any) -> bytes:
    env = {"PATH": os.environ.get("PATH", os.defpath), "GIT_CONFIG_NOSYSTEM": "1"}
    git = subprocess.run(["git", *arguments], cwd=folder, env=env, stdout=stdout, stderr=subprocess.PIPE, **streams)
    if not 0 <= git.returncode <= worst_code:
        raise PathError(f"The patch cannot be made: {git.stderr.decode(errors='replace')[-500:]}")
    return git.stdout or b""

"""A workspace's changes as a patch for `git apply`. Git sees only content that is fed to it, never the workspace."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, BinaryIO

from broker.workspaces import baseline, leaks
from broker.workspaces.baseline import LINK, Change
from broker.workspaces.conversions import Conversions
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


def patch(
    thread: Sequence[Workspace],
    *,
    with_ignored: bool = False,
    checks_need_ignored: bool = False,
    for_clone: bool = False,
) -> BinaryIO:
    """The same as a patch. `for_clone` fits it to a clone of the repository that the workspace came from."""
    kept, holder = content(thread, with_ignored=with_ignored, checks_need_ignored=checks_need_ignored)
    result = tempfile.TemporaryFile()  # noqa: SIM115
    if not kept:
        return result
    start = baseline.original(thread[0])
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as stream:
        _git(scratch, "init", "-q", "--template=")
        paths = [change.path for change in kept]
        stored = None
        if for_clone:
            # Apart from the repository that makes the diff, which the attributes would bend.
            _git(scratch, "init", "-q", "--template=", rules := f"{scratch}/rules")
            _copy_rules(".gitattributes", start, paths, rules)
            stored = Conversions(partial(_git, rules), paths)
        old, new = [(each.path, each.old_mode) for each in kept], [(each.path, each.new_mode) for each in kept]
        _commit(stream, "old", lambda _: start, old, stored.before if stored else None)
        _commit(stream, "new", holder, new, stored.after if stored else None)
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
        _copy_rules(".gitignore", start, added, scratch)
        names = b"".join(os.fsencode(f"./{path}\0") for path in added)
        found = _git(scratch, "check-ignore", "--no-index", "--stdin", "-z", input=names, worst_code=1)
    return {name.removeprefix("./") for name in os.fsdecode(found).split("\0") if name}


def _copy_rules(name: str, start: Tree, paths: Iterable[str], scratch: str) -> None:
    """The files of this name that bear on these paths."""
    for path in {str(folder / name) for each in paths for folder in Path(each).parents}:
        with suppress(PathError), start.open(path) as source, Tree(Path(scratch)).open(path, write=True) as file:
            shutil.copyfileobj(source, file)


def _commit(
    stream: IO[bytes],
    branch: str,
    holder: Callable[[str], Tree],
    entries: Sequence[tuple[str, int | None]],
    convert: Callable[[str, bytes], bytes] | None,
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
                content = convert(path, file.read(size)) if convert else file.read(size)
        quoted = "".join(f"\\{byte:03o}" for byte in os.fsencode(path))
        stream.writelines([f'M {mode:o} inline "{quoted}"\ndata {len(content)}\n'.encode(), content, b"\n"])


def _git(folder: str, *arguments: str, worst_code: int = 0, stdout: Any = subprocess.PIPE, **streams: Any) -> bytes:
    env = {"PATH": os.environ.get("PATH", os.defpath), "GIT_CONFIG_NOSYSTEM": "1"}
    git = subprocess.run(["git", *arguments], cwd=folder, env=env, stdout=stdout, stderr=subprocess.PIPE, **streams)
    if not 0 <= git.returncode <= worst_code:
        raise PathError(f"The patch cannot be made: {git.stderr.decode(errors='replace')[-500:]}")
    return git.stdout or b""

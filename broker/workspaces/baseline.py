"""A workspace against how it started. These all block, so call them on a thread. They raise `PathError`.

The comparison is of content with a copy that no agent can reach, so neither git's state nor file times can hide a
change. What is written in `.git`, or at a `read_only` or `hidden` path, is no part of the result: it is not a change,
and it is in no patch and no copy.
"""

import copy as copying
import os
import shutil
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from broker.executor import ARTIFACTS
from broker.util.ids import new_id
from broker.workspaces.copies import copy_large_tree, copy_tree, link_tree, put_files
from broker.workspaces.patterns import Patterns
from broker.workspaces.tree import STAGED, PathError, Tree, is_git, remove_tree
from broker.workspaces.workspace import Workspace

CACHES = {"__pycache__", ".pytest_cache"}
CHUNK_BYTES = 2**20
MAX_READ_ONLY_MOUNTS = 500
FILE, PROGRAM, LINK = 0o100644, 0o100755, 0o120000

Listing = dict[str, tuple[int, int]]
"""The mode, as git has it, and the size of each file and link."""


class Change(NamedTuple):
    """A path that differs from the start, with its modes as git has them."""

    path: str
    kind: Literal["added", "changed", "deleted"]
    old_mode: int | None
    new_mode: int | None

    @property
    def is_incidental(self) -> bool:
        """The broker's own files, and what running tests leaves behind. No check or patch takes them in."""
        *folders, name = self.path.split("/")
        return folders[:1] == [ARTIFACTS] or name.startswith(STAGED) or not CACHES.isdisjoint(folders)


def strip_hidden(workspace: Workspace, staged: Tree) -> None:
    """Hidden files are never laid out. Git's history would still hold them, so it goes too."""

    def shown(path: str) -> bool:
        return path not in workspace.hidden and not is_git(path)

    for path, _ in staged.walk(shown) if workspace.hidden else ():
        if not shown(path):
            remove_tree(staged.root / path)


def original(workspace: Workspace) -> Tree:
    if not workspace.baseline.exists():
        if workspace.source:
            raise PathError("The workspace has not been set up.")
        with workspace.staging(workspace.baseline) as staged:
            staged.fill(workspace.given_files)
    return Tree(workspace.baseline)


def reset(workspace: Workspace) -> None:
    """Puts the workspace back to how it started, and forgets the agent's session."""
    remove_tree(workspace.root)
    remove_tree(workspace.home)
    copy_large_tree(original(workspace).root, workspace.root)


def copy(workspace: Workspace) -> Workspace:
    """The start with the changes made to it, under the same rules. The caller must `remove` it."""
    twin = copying.copy(workspace)
    twin.root = workspace.scratch / new_id("copy")
    try:
        _write_result(workspace, Tree(twin.root), copy_tree)
    except BaseException:
        twin.remove()
        raise
    return twin


def continue_from(earlier: Workspace, workspace: Workspace, session_paths: Sequence[str] = ()) -> None:
    """Starts a workspace where another task's ended, with its own `files` on top.

    Of HOME only the session is taken: a plugin left there would run under the new task's stricter rules.
    """
    if not workspace.baseline.exists():
        with workspace.staging(workspace.baseline) as staged:
            _write_result(earlier, staged, link_tree)
            put_files(staged, workspace.given_files)
            strip_hidden(workspace, staged)
    reset(workspace)
    for folder in session_paths:
        with suppress(PathError):
            if (session := earlier.home / Tree(earlier.home).resolve(folder)).is_dir():
                copy_tree(session, workspace.home / folder)


def changes(workspace: Workspace) -> list[Change]:
    """Files and links that differ from the start, by path. `printable` makes a path safe for JSON."""
    if not workspace.root.exists():
        return []
    start, left_out = original(workspace), (workspace.hidden, workspace.read_only)
    return _compare(start, _listing(start, left_out), _listing(workspace, left_out), lambda path: workspace)


def thread_changes(thread: Sequence[Workspace]) -> tuple[list[Change], Callable[[str], Tree]]:
    """From the start of the first workspace to the end of the last, with the tree that has each path's new content.

    What earlier tasks changed is in the last one's baseline, also at paths that are read-only by now.
    """
    last, hidden = thread[-1], [workspace.hidden for workspace in thread]
    start, inherited = original(thread[0]), original(last)
    own = {change.path for change in changes(last)}
    after = {path: entry for path, entry in _listing(inherited, hidden).items() if path not in own}
    after |= {path: entry for path, entry in _listing(last, hidden).items() if path in own}

    def holder(path: str) -> Tree:
        return last if path in own else inherited

    return _compare(start, _listing(start, hidden), after, holder), holder


def _compare(start: Tree, before: Listing, after: Listing, holder: Callable[[str], Tree]) -> list[Change]:
    found = []
    for path in sorted(before.keys() | after.keys()):
        if path not in before:
            found.append(Change(path, "added", None, after[path][0]))
        elif path not in after:
            found.append(Change(path, "deleted", before[path][0], None))
        elif before[path] != after[path] or not is_same_content(start, holder(path), path, after[path][0]):
            found.append(Change(path, "changed", before[path][0], after[path][0]))
    return found


def read_only_paths(workspace: Workspace) -> list[str]:
    """What to mount. It is found in the baseline, where an agent cannot have put a link."""
    rule = workspace.read_only
    if not rule or rule.covers_all:
        return ["."] if rule else []
    entries = original(workspace).walk(lambda path: path not in rule and not is_git(path))
    paths = [path for path, facts in entries if path in rule and not stat.S_ISLNK(facts.st_mode)]
    if len(paths) > MAX_READ_ONLY_MOUNTS:
        raise PathError(f"read_only matches over {MAX_READ_ONLY_MOUNTS} separate paths. Name their folders instead.")
    return paths


def _listing(tree: Tree, left_out: Sequence[Patterns]) -> Listing:
    rules = [rule for rule in left_out if rule]

    def counts(path: str) -> bool:
        return not (is_git(path) or any(path in rule for rule in rules))

    return {
        path: (LINK if stat.S_ISLNK(facts.st_mode) else PROGRAM if facts.st_mode & 0o100 else FILE, facts.st_size)
        for path, facts in tree.walk(counts)
        if (stat.S_ISREG(facts.st_mode) or stat.S_ISLNK(facts.st_mode)) and counts(path)
    }


def is_same_content(one: Tree, other: Tree, path: str, mode: int) -> bool:
    if mode == LINK:
        return one.read_link(path) == other.read_link(path)
    with one.open(path) as first, other.open(path) as second:
        while (chunk := first.read(CHUNK_BYTES)) == second.read(CHUNK_BYTES):
            if not chunk:
                return True
    return False


def _write_result(workspace: Workspace, target: Tree, lay_out: Callable[[Path, Path], None]) -> None:
    made = changes(workspace)
    # A sparse file takes no room until it is copied.
    size = sum(os.lstat(workspace.root / change.path).st_size for change in made if change.new_mode)
    if size and 2 * size > shutil.disk_usage(workspace.data_dir).free:
        raise PathError(f"The changed files come to {size // 2**20} MB, and the disk has no room for a copy.")
    lay_out(original(workspace).root, target.root)
    for change in made:
        if change.old_mode:
            (target.root / change.path).unlink()
    for path, _, _, mode in made:
        if mode is None:
            continue
        # A folder that has given way to a file is still there, emptied.
        with suppress(NotADirectoryError):
            remove_tree(target.root / target.resolve(path))
        if mode == LINK:
            target.make_link(path, workspace.read_link(path))
        else:
            with workspace.open(path) as source, target.open(path, write=True) as file:
                shutil.copyfileobj(source, file, CHUNK_BYTES)
                os.fchmod(file.fileno(), stat.S_IMODE(mode))

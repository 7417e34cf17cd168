"""What a setup adds to a workspace, kept in the cache so that the next task need not run it. These all block."""

import hashlib
import logging
import os
import stat
from collections.abc import Callable, Sequence
from typing import Any, cast

from broker.executor import Json
from broker.workspaces.cache import Cache
from broker.workspaces.patterns import Patterns
from broker.workspaces.tree import PathError, Tree, in_git, is_git, printable
from broker.workspaces.workspace import Workspace

log = logging.getLogger(__name__)

# Tools such as husky install themselves here.
GIT_SETTINGS = Patterns([".git/config", ".git/hooks"])

Stamps = dict[str, tuple[int, ...]]


def digests(tree: Tree, patterns: Patterns) -> dict[str, str]:
    """Of the files that match, apart from git's own."""
    found = {}
    for path, facts in tree.walk(lambda path: not is_git(path) and patterns.may_match_under(path)):
        if path in patterns and stat.S_ISLNK(facts.st_mode):
            found[path] = f"link {tree.read_link(path)}"
        elif path in patterns and stat.S_ISREG(facts.st_mode):
            with tree.open(path) as file:
                found[path] = f"{facts.st_mode:o} {hashlib.file_digest(cast(Any, file), 'sha256').hexdigest()}"
    return found


def stamps(tree: Tree, enter: Callable[[str], bool] = lambda _: True) -> Stamps:
    return {path: _stamp(facts) for path, facts in tree.walk(enter)}


def _stamp(facts: os.stat_result) -> tuple[int, ...]:
    """A folder's is empty. The broker itself makes every file writable after a setup."""
    return (
        () if stat.S_ISDIR(facts.st_mode) else (facts.st_mode | 0o600, facts.st_ino, facts.st_size, facts.st_mtime_ns)
    )


def made_by_setup(workspace: Workspace, tree: Tree, before: Stamps, keyed: Patterns) -> Json | None:
    """The topmost paths that it has added, and the files that it has changed.

    None if it has touched anything that the key does not cover, since that could undo a later commit.
    """
    after = stamps(tree, lambda path: before.get(path) == ())
    added = [path for path in after if path not in before]
    changed = [path for path in after if before.get(path, after[path]) != after[path] and path != ".git/index"]
    hidden = workspace.hidden
    strays = [path for path in before if path not in after and not (path in hidden or (hidden and in_git(path)))]
    strays += [path for path in changed if not (before[path] and after[path] and (path in keyed or in_git(path)))]
    strays += [path for path in added + changed if in_git(path) and path not in GIT_SETTINGS]
    if strays:
        facts = {"task_id": workspace.task_id, "path": printable(strays[0])}
        log.warning("a setup is not cached, since it changes a path outside its cache_key", extra=facts)
        return None
    return {"added": added, "changed": changed}


def restore(cache: Cache, key: str, note: Json, workspace: Workspace, tree: Tree) -> bool:
    """False, with nothing changed, if the entry has gone or the repository now has something in its way."""
    if not (_fit(tree, note["added"], are_new=True) and _fit(tree, note["changed"], are_new=False)):
        return False
    with workspace.temporary() as taken:
        if not cache.take(key, note, taken.root):
            return False
        for path in note["added"] + note["changed"]:
            (taken.root / path).replace(tree.root / path)
    return True


def _fit(tree: Tree, paths: Sequence[str], *, are_new: bool) -> bool:
    try:
        folders = {tree.resolve(os.path.dirname(path) or ".") for path in paths}
    except PathError:
        return False
    is_as_it_was = all(os.path.lexists(tree.root / path) != are_new for path in paths)
    return is_as_it_was and all((tree.root / folder).is_dir() for folder in folders)

"""`--repo` and `--patch`: a folder or URL as a task's workspace, and its changes as a file."""

import base64
import io
import os
import shlex
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from broker.cli import conversions
from broker.cli.connection import connect, download, route
from broker.cli.output import say
from broker.errors import SetupError
from broker.workspaces.history import MAX_COMMITS, UploadedHistory, as_http
from broker.workspaces.patterns import Patterns

# In base64, this nearly fills the largest body that the broker takes.
MAX_ARCHIVE_MB = 23
DEPTHS = (MAX_COMMITS, 50, 1)


def source(repo: str, hidden: Sequence[str]) -> dict[str, str]:
    if "://" in repo:
        return {"git": repo}
    folder, left_out = Path(repo).resolve(), Patterns(hidden)
    if not folder.is_dir():
        raise SetupError(f"--repo takes a folder or an http(s) URL, and {repo} is neither.")
    try:
        names = [name for name in _names(folder) if name not in left_out]
        # History would hold what is hidden. A folder inside a repository has none of its own.
        tops = [] if hidden else [name for name in (".", *names) if _is_repository(folder / name)]
        for depth in (*DEPTHS, 0) if tops else (0,):
            if packed := _packed(folder, names, tops if depth else [], depth):
                if tops and depth != DEPTHS[0]:
                    say(f"The history is cut to {depth} commits, to fit {MAX_ARCHIVE_MB} MB.", "dim")
                return {"archive": base64.b64encode(packed).decode()}
    except OSError as error:
        raise SetupError(f"{repo} cannot be packed: {error}") from None
    raise SetupError(f"{repo} packs to over {MAX_ARCHIVE_MB} MB. Give its git URL, or use --hidden.")


def _packed(folder: Path, names: Sequence[str], tops: Sequence[str], depth: int) -> bytes | None:
    """None if it is too large."""
    packed, room = io.BytesIO(), MAX_ARCHIVE_MB * 2**20
    with (
        tempfile.TemporaryDirectory() as scratch,
        tarfile.open(fileobj=packed, mode="w:gz", compresslevel=3) as archive,
    ):
        entries = [entry for top in tops for entry in _history(folder, top, depth, Path(tempfile.mkdtemp(dir=scratch)))]
        # Git's objects are compressed already.
        if sum(path.stat().st_size for path, _ in entries) > room:
            return None
        for path, name in (*entries, *((folder / name, name) for name in names)):
            if path.is_symlink() or path.is_file():
                archive.add(path, name)
            if packed.tell() > room:
                return None
    return packed.getvalue()


def _history(folder: Path, top: str, depth: int, scratch: Path) -> list[tuple[Path, str]]:
    """What leads to HEAD, from a fresh clone: no other branch, stash, setting or hook."""
    options = ("-q", "--bare", "--template=", "--single-branch", f"--depth={depth}")
    is_cloned = _git(scratch, "clone", *options, (folder / top).resolve().as_uri(), ".") is not None
    if not is_cloned or _git(scratch, "--git-dir=.", "read-tree", "HEAD") is None:
        return []
    named = ((path, (Path(top, ".git") / path.relative_to(scratch)).as_posix()) for path in scratch.rglob("*"))
    return [(path, name) for path, name in named if path.is_file() and UploadedHistory().takes(name)]


def _is_repository(folder: Path) -> bool:
    return (folder / ".git").exists() and not folder.is_symlink()


def pushed_commit(folder: Path) -> dict[str, str]:
    """The folder's branch on its forge, which must have just what the folder has."""
    branch = (_git(folder, "symbolic-ref", "-q", "HEAD") or "").strip() if folder.is_dir() else ""
    if not branch:
        raise SetupError(f"--pr needs {folder} to be a git repository that is on a branch.")
    if _git(folder, "status", "--porcelain") != "":
        raise SetupError(f"{folder} has changes that the pull request would lack. Commit and push them, or stash them.")
    told = "--format=%(objectname) %(upstream:remotename) %(upstream:remoteref)"
    commit, *upstream = (_git(folder, "for-each-ref", told, branch) or "").split() or [""]
    remote, ref = upstream if len(upstream) == 2 else ("origin", branch)
    if (_git(folder, "ls-remote", "--", remote, ref) or "").split()[:1] != [commit]:
        raise SetupError(f"{remote} does not have this commit as {ref}, or cannot be reached. Push, or pull, first.")
    url = as_http((_git(folder, "remote", "get-url", "--", remote) or "").strip())
    return {"git": url, "ref": ref.removeprefix("refs/heads/")}


def is_cloned(request: dict[str, Any]) -> bool:
    """Whether the thread's workspace came from a git URL. Any other holds a folder of this machine."""
    while earlier := request.get("follows"):
        first = connect().get(route("tasks", earlier, "events"), limit=1)["items"]
        request = first[0]["data"] if first else {}
    return bool((request.get("workspace") or {}).get("git"))


def save_patch(task_id: str, path: Path, repo: str | None, **query: bool | str) -> None:
    # Git takes a patch's paths from the top of the repository, and skips without a word those outside the folder.
    prefix = _git(Path(repo), "rev-parse", "--show-prefix") if repo and Path(repo).is_dir() else None
    download(route("tasks", task_id, "patch"), path, as_checked_out=prefix is not None, **query)
    if not path.stat().st_size:
        say(f"Nothing was changed, so {path} is empty.", "dim")
        return
    if repo and prefix is not None:
        try:
            conversions.fit(path, Path(repo))
        except (subprocess.CalledProcessError, OSError) as error:
            cause = os.fsdecode(getattr(error, "stderr", b"")).strip() or error
            say(f"The patch could not be fitted to the files that git converts, so it may not apply: {cause}")
    options = [f"--directory={prefix.strip()}"] if prefix and prefix.strip() else []
    command = ["git", "apply", *options, str(path)]
    if prefix is None and (top := (_git(Path(), "rev-parse", "--show-cdup") or "").strip()):
        command = ["git", "-C", top, "apply", str(path.resolve())]
    say(f"Apply the changes with: {shlex.join(command)}", "dim")


def _names(folder: Path) -> list[str]:
    """The files as they are now, committed or not, without those that git ignores."""
    listed = _git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    if listed is None:
        if any((above / ".git").exists() for above in (folder, *folder.resolve().parents)):
            raise SetupError(f"git cannot list the files in {folder}. See what `git status` says there.")
        return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))
    names = set(filter(None, listed.split("\0")))
    for name in [name for name in names if _is_repository(folder / name)]:
        names |= {f"{name.rstrip('/')}/{inner}" for inner in _names(folder / name)}
    return sorted(names)


def _git(folder: Path, *arguments: str) -> str | None:
    git = shutil.which("git") and subprocess.run(["git", *arguments], cwd=folder, capture_output=True)
    return os.fsdecode(git.stdout) if git and git.returncode == 0 else None

"""Commits a change and pushes it, in a git folder of the broker's own, which no agent's hook or setting reaches."""

import asyncio
import base64
import os
import shutil
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE
from tempfile import TemporaryFile
from typing import NamedTuple

from broker.config.proxies import proxy_for
from broker.forges.base import ForgeError
from broker.util.redaction import redact
from broker.workspaces.baseline import LINK, Change
from broker.workspaces.tree import Tree

PASSED_ON = ("PATH", "SSL_CERT_FILE", "SSL_CERT_DIR", "GIT_SSL_CAINFO")
# What git says when another try may go better. A branch that has moved meanwhile is fetched again.
MAY_PASS = (
    *("unable to access", "RPC failed", "hung up", "fetch first", "non-fast-forward", "cannot lock ref"),
    *("No space left on device", "Disk quota exceeded"),
)
REFUSALS = ("error: 401", "error: 403", "error: 404", "certificate")


class Commit(NamedTuple):
    """All that a commit's id depends on but its files, so that making it again after a crash gives the same one."""

    parent: str
    message: str
    author: str
    email: str
    at_s: int


class Branches:
    """The branches of one repository on a forge. Its calls raise `ForgeError`."""

    def __init__(self, folder: Path, url: str, token: str) -> None:
        self._files, self._url, self._token = Tree(folder / "files"), url, token
        login = base64.b64encode(f"x-access-token:{token}".encode()).decode()
        settings = {"http.extraHeader": f"Authorization: Basic {login}", "http.followRedirects": "false"}
        settings |= {"http.proxy": proxy_for(url) or "", "gc.auto": "0"}
        self._env = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
        self._env |= {"GIT_DIR": str(folder / "git"), "GIT_WORK_TREE": str(self._files.root), "LC_ALL": "C"}
        self._env |= {"GIT_CONFIG_NOSYSTEM": "1", "GIT_TERMINAL_PROMPT": "0", "GIT_CONFIG_COUNT": str(len(settings))}
        for number, (key, value) in enumerate(settings.items()):
            self._env |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}

    async def start(self, parent: str) -> None:
        self._files.root.mkdir(parents=True)
        await self._git("init", "-q", "--template=", f"--object-format={'sha256' if len(parent) > 40 else 'sha1'}")

    async def head(self, branch: str) -> str | None:
        found = await self._git("ls-remote", "--", self._url, f"refs/heads/{branch}")
        return found.split()[0] if found else None

    async def commit(self, made: Commit, changes: Sequence[Change], holder: Callable[[str], Tree]) -> str:
        """The repository's attributes apply, as they would to a person's commit."""
        await self._fetch(made.parent)
        await self._git("read-tree", made.parent)
        await self._refuse_submodules(changes)
        kept = [change.path for change in changes if change.new_mode]
        await self._git(
            "update-index", "--force-remove", "-z", "--stdin", paths=[c.path for c in changes if not c.new_mode]
        )
        await asyncio.to_thread(self._write_out, changes, holder)
        filters = (await self._git("check-attr", "-z", "--stdin", "filter", paths=kept)).split("\0")
        if in_lfs := [path for path, value in zip(filters[::3], filters[2::3], strict=False) if value == "lfs"]:
            raise ForgeError(f"{in_lfs[0]} is kept in LFS, which the broker cannot push. Apply the task's patch.")
        await self._git("update-index", "--add", "--replace", "-z", "--stdin", paths=kept)
        return await self._commit_index(made)

    async def onto(self, head: str, commit: str, made: Commit) -> str:
        """The same change on a branch that has moved on. A file that both have changed is not merged."""
        await self._fetch(head)
        await self._git("read-tree", "--empty")
        await self._git("read-tree", "-i", "-m", "--aggressive", made.parent, head, commit)
        if conflicts := await self._git("ls-files", "--unmerged"):
            path = conflicts.splitlines()[0].partition("\t")[2]
            fix = "Follow this task up, to have it done again on their commit."
            raise ForgeError(f"Someone has changed {path} on the branch meanwhile, so nothing was pushed. {fix}")
        return await self._commit_index(made._replace(parent=head))

    async def push(self, commit: str, branch: str) -> None:
        """Never by force."""
        await self._git("push", "-q", "--", self._url, f"{commit}:refs/heads/{branch}")

    async def _refuse_submodules(self, changes: Sequence[Change]) -> None:
        entries = (await self._git("ls-files", "--stage", "-z")).split("\0")
        folders = tuple(entry.partition("\t")[2] + "/" for entry in entries if entry.startswith("160000 "))
        if inside := [change.path for change in changes if f"{change.path}/".startswith(folders)]:
            raise ForgeError(f"{inside[0]} is in a submodule, which the broker cannot push. Apply the task's patch.")

    def _write_out(self, changes: Sequence[Change], holder: Callable[[str], Tree]) -> None:
        for path, _, _, mode in changes:
            if mode == LINK:
                self._files.make_link(path, holder(path).read_link(path))
            elif mode:
                with holder(path).open(path) as source, self._files.open(path, write=True) as file:
                    shutil.copyfileobj(source, file)
                    os.fchmod(file.fileno(), mode & 0o777)

    async def _fetch(self, commit: str) -> None:
        await self._git("fetch", "-q", "--depth=1", "--no-tags", "--", self._url, commit)

    async def _commit_index(self, made: Commit) -> str:
        """Gives the parent back if it has these files already."""
        tree = await self._git("write-tree")
        if tree == await self._git("rev-parse", f"{made.parent}^{{tree}}"):
            return made.parent
        people = {"AUTHOR": (made.author, made.email), "COMMITTER": ("Harness Broker", "")}
        for role, (name, email) in people.items():
            self._env |= {
                f"GIT_{role}_NAME": name,
                f"GIT_{role}_EMAIL": email,
                f"GIT_{role}_DATE": f"{made.at_s} +0000",
            }
        return await self._git("commit-tree", tree, "-p", made.parent, "-m", made.message.replace("\0", ""))

    async def _git(self, *arguments: str, paths: Sequence[str] = ()) -> str:
        if not shutil.which("git"):
            raise ForgeError("A pull request needs git on the broker's machine.")
        with TemporaryFile() as listed:
            listed.writelines(os.fsencode(path) + b"\0" for path in paths)
            listed.seek(0)
            git = await asyncio.create_subprocess_exec(
                *("git", *arguments),
                cwd=self._files.root,
                env=self._env,
                start_new_session=True,
                stdin=listed,
                stdout=PIPE,
                stderr=PIPE,
            )
        try:
            out, error = await git.communicate()
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(git.pid, signal.SIGKILL)
            raise
        if git.returncode:
            said = redact(error.decode(errors="replace"), [self._token]).strip()[-500:]
            may_pass = any(words in said for words in MAY_PASS) and not any(words in said for words in REFUSALS)
            raise ForgeError(f"git {arguments[0]} failed: {said}", may_pass=may_pass)
        return out.decode(errors="replace").strip()

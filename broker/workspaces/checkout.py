"""A repository as a developer has it: with history, submodules and LFS files. It comes from the cache where it can."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urljoin

from pydantic import SecretStr, ValidationError

from broker import forges
from broker.config.workspaces import GitCredential
from broker.errors import BrokerError
from broker.executor import Json, ProcessError
from broker.outbound import judge_name, permitted_addresses
from broker.schemas.workspaces import WorkspaceRequest
from broker.scope import CallScope
from broker.store import Store, StoreUnavailable
from broker.workspaces.cache import Cache, key_of
from broker.workspaces.clone import Remote
from broker.workspaces.copies import to_the_end
from broker.workspaces.history import MAX_COMMITS, as_http
from broker.workspaces.tree import PathError, Tree, is_git
from broker.workspaces.workspace import Workspace

MAX_SUBMODULES = 100


def team_of(scope: CallScope) -> list[str]:
    """Whose cache a task uses."""
    return ["team", scope.actor.team] if scope.actor.team else ["principal", scope.actor.principal]


def may_reach(scope: CallScope, hosts: Sequence[tuple[str, int]]) -> bool:
    """What is cached has come from hosts that another task was allowed to reach."""
    return all(judge_name(scope, host, port).allowed for host, port in hosts)


@dataclass
class Checkout:
    """Fills one empty folder. Its files may then be shared with the cache."""

    store: Store
    scope: CallScope
    workspace: Workspace
    tree: Tree
    commit: str = ""
    is_default_branch: bool = False
    left_out: list[str] = field(default_factory=list)
    """Submodules and LFS files that could not be had, each with the reason."""
    _submodule_urls: list[str] = field(default_factory=list)
    _hosts: set[tuple[str, int]] = field(default_factory=set)

    async def make(self, url: str, ref: str) -> None:
        """Raises `ProcessError`, `PathError` and `BrokerError`."""
        cache, remote = Cache(self.scope.runtime.config), await self._remote(url)
        wanted, default = await remote.commits(ref, self.tree.root)
        key = key_of("clone", team_of(self.scope), url, default, self.workspace.source.get("hidden"))
        note = cache.note(key) if cache.is_on and wanted and wanted == default else None
        if note and await self._may_have(note) and await to_the_end(cache.take, key, note, self.tree.root):
            self.commit, self.is_default_branch = str(default), True
            return
        self.commit = await self._clone(remote, ref, Path())
        self.is_default_branch = self.commit == default
        if cache.is_on and self.is_default_branch and not self.left_out:
            note = {"submodules": self._submodule_urls, "hosts": sorted(self._hosts)}
            await to_the_end(cache.put, key, note, self.tree.root, ["."], self.workspace.task_id)

    async def _may_have(self, note: Json) -> bool:
        try:
            for url in note["submodules"]:
                await (await self._remote(url)).commits("HEAD", self.tree.root)
        except (ProcessError, BrokerError):
            return False
        return may_reach(self.scope, note["hosts"])

    async def _clone(self, remote: Remote, ref: str, place: Path) -> str:
        hidden, folder = self.workspace.hidden, self.tree.root / place
        cloned = await remote.clone(ref, 1 if hidden else MAX_COMMITS, folder)
        if cloned.has_lfs:
            try:
                await remote.pull_lfs(folder)
            except ProcessError as error:
                self.left_out.append(f"The LFS files of {remote.url}: {error}")
        if cloned.has_lfs or place.parts:
            await to_the_end(self._check_size)
        for commit, url, inner in cloned.submodules:
            if (path := self.tree.resolve(str(place / inner))) in hidden:
                continue
            if len(self._submodule_urls) >= MAX_SUBMODULES:
                raise PathError(f"The repository has over {MAX_SUBMODULES} submodules. Make some of them `hidden`.")
            self._submodule_urls.append(url)
            try:
                url = self._submodule_urls[-1] = _submodule_url(remote.url, url)
                if (self.tree.root / path).is_dir() and not os.listdir(self.tree.root / path):
                    await self._clone(await self._remote(url), commit, Path(path))
            except StoreUnavailable:
                raise
            except (ProcessError, BrokerError) as error:
                self.left_out.append(f"Submodule {path}: {error}")
                await to_the_end(self.tree.empty_folder, path)
        return cloned.commit

    def _check_size(self) -> None:
        limits = self.scope.runtime.config.sandbox
        sizes = [facts.st_size for _, facts in self.tree.walk(lambda path: not is_git(path))]
        if len(sizes) > limits.max_workspace_files or sum(sizes) > limits.max_workspace_mb * 2**20:
            setting = "sandbox.max_workspace_mb or sandbox.max_workspace_files"
            raise PathError(f"With its submodules and LFS files, the repository is over {setting}.")

    async def _remote(self, url: str) -> Remote:
        async def permit(host: str, port: int) -> Sequence[str]:
            addresses = await permitted_addresses(self.store, self.scope, host, port)
            self._hosts.add((host, port))
            return addresses

        credential = await _credential(self.scope, url)
        return Remote(self.scope.runtime.config, url, credential, permit, self.workspace.scratch)


def _submodule_url(parent: str, given: str) -> str:
    """It is held to the same rules as a caller's, since a credential is chosen by it."""
    try:
        url = urljoin(f"{parent.rstrip('/')}/", given) if given.startswith(("./", "../")) else as_http(given)
        WorkspaceRequest(git=url)
    except (ValidationError, ValueError):
        raise ProcessError("Its URL is not a plain http(s), SSH or relative one.") from None
    return url


async def _credential(scope: CallScope, url: str) -> GitCredential | None:
    config = scope.runtime.config
    if usable := [each for each in config.git_credentials if each.covers(url) and scope.is_among(each.subjects)]:
        return max(usable, key=lambda credential: len(credential.url))
    forge, repo = forges.hosting(config, url) or (None, "")
    if forge is None or not scope.is_among(forge.config.subjects):
        return None
    token = SecretStr(await forge.token(repo, to_write=False))
    return GitCredential.model_construct(url=url, subjects=forge.config.subjects, token=token)

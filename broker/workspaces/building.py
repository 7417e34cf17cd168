"""Makes a workspace's baseline: its repository or archive, the given files, and what the setup adds."""

import asyncio
from dataclasses import dataclass, field
from typing import BinaryIO

from broker.config.limits import SandboxConfig
from broker.events import WorkspaceReady
from broker.executor import Json, ProcessError
from broker.sandbox.process import run_script
from broker.scope import CallScope
from broker.store import Store
from broker.util.lanes import Pace
from broker.workspaces import baseline, copies, prepared, stated
from broker.workspaces.cache import Cache, key_of
from broker.workspaces.checkout import Checkout, may_reach, team_of
from broker.workspaces.copies import to_the_end
from broker.workspaces.environments import confine_task, environment_named
from broker.workspaces.patterns import Patterns
from broker.workspaces.stated import Stated
from broker.workspaces.tree import PathError, Tree, unlock_tree
from broker.workspaces.uploads import uploaded_archive
from broker.workspaces.workspace import FEW_FILES, Workspace

_decoding = Pace()


async def lay_out(store: Store, scope: CallScope, workspace: Workspace) -> None:
    """Call it while nothing has changed the workspace. Raises `ProcessError` and `BrokerError`."""
    try:
        if workspace.source:
            if not workspace.baseline.exists():
                await build(store, scope, workspace, workspace.source)
            await asyncio.to_thread(baseline.reset, workspace)
        elif len(workspace.given_files) > FEW_FILES or not workspace.is_unwritten:
            await asyncio.to_thread(workspace.fill, workspace.given_files)
    except PathError as error:
        raise ProcessError(str(error)) from None


async def build(store: Store, scope: CallScope, workspace: Workspace, origin: Json) -> None:
    """Raises `ProcessError`, `PathError` and `BrokerError`."""
    with workspace.staging(workspace.baseline) as staged:
        ready = await _Build(store, scope, workspace, workspace.source | origin, staged).run()
        # Before the baseline is in place, after which nothing would record its commit.
        if scope.writer:
            await scope.writer.write(ready)


@dataclass
class _Build:
    """One baseline in the making."""

    store: Store
    scope: CallScope
    workspace: Workspace
    source: Json
    staged: Tree
    checkout: Checkout | None = None
    own: Stated = field(default_factory=Stated)

    def __post_init__(self) -> None:
        self._config = self.scope.runtime.config
        self._environment = environment_named(self._config, self.source.get("environment"))

    async def run(self) -> WorkspaceReady:
        ready = WorkspaceReady()
        if url := self.source.get("git"):
            self.checkout = checkout = Checkout(self.store, self.scope, self.workspace, self.staged)
            await checkout.make(url, self.source.get("ref", "HEAD"))
            ready.commit, ready.left_out = checkout.commit, checkout.left_out or None
            if self._environment.from_repository:
                self.own = await self._read_stated(url, checkout)
                await stated.require_allowed(self.store, self.scope, self.own)
                ready.stated = self.own.model_dump(exclude_defaults=True)
        elif self.source.get("archive"):
            await self._unpack()
        await to_the_end(copies.put_files, self.staged, self.workspace.given_files)
        if self._environment.setup or self.own.setup:
            await self._prepare()
        await to_the_end(baseline.strip_hidden, self.workspace, self.staged)
        return ready

    async def _unpack(self) -> None:
        async with _decoding.turn():
            file = await self.store.report(uploaded_archive, self.workspace.task_id)
        if file is None:
            raise PathError("The task's archive is no longer stored. Submit it again.")
        with file:
            await to_the_end(_unpack, file, self.staged, self._config.sandbox)

    async def _read_stated(self, url: str, checkout: Checkout) -> Stated:
        if known := await self.store.report(stated.of_thread, self.workspace.task_id):
            return known
        if checkout.is_default_branch:
            return await to_the_end(stated.read, self.staged)
        with self.workspace.temporary() as default:
            await Checkout(self.store, self.scope, self.workspace, default).make(url, "HEAD")
            return await to_the_end(stated.read, default)

    async def _prepare(self) -> None:
        cache, workspace, staged, checkout = Cache(self._config), self.workspace, self.staged, self.checkout
        key, keyed = await self._key() if cache.is_on else (None, Patterns(()))
        note = cache.note(key) if key else None
        is_usable = note and may_reach(self.scope, note["hosts"])
        if is_usable and await to_the_end(prepared.restore, cache, key, note, workspace, staged):
            return
        if checkout and checkout.is_default_branch and cache.is_on:
            await to_the_end(copies.unshare, staged.root)
        # A branch, or a file of the caller's, could make the setup install anything.
        may_fill = checkout is None or (checkout.is_default_branch and not workspace.given_files)
        before = await to_the_end(prepared.stamps, staged) if key and may_fill else None
        hosts = await self._run_setups()
        if before is not None and (made := await to_the_end(prepared.made_by_setup, workspace, staged, before, keyed)):
            paths = made["added"] + made["changed"]
            await to_the_end(cache.put, key, made | {"hosts": sorted(hosts)}, staged.root, paths, workspace.task_id)

    async def _run_setups(self) -> set[tuple[str, int]]:
        """Returns the hosts that they have reached. Only the admin's sees hidden files."""
        hosts: set[tuple[str, int]] = set()
        setups = {f"environment {self.source['environment']!r}": self._environment.setup, stated.FILE: self.own.setup}
        for owner, command in setups.items():
            if command:
                argv = ["bash", "-ec", command]
                confined = confine_task(self.store, self.scope, self.workspace, argv, staged=self.staged, reached=hosts)
                await run_script(confined, f"The setup of {owner}")
                await to_the_end(unlock_tree, self.staged.root)
            await to_the_end(baseline.strip_hidden, self.workspace, self.staged)
        return hosts

    async def _key(self) -> tuple[str | None, Patterns]:
        """The key, if the setup may be cached, and the files that it covers."""
        checkout, task, actor = self.checkout, self.scope.task, self.scope.actor
        lists = [each.cache_key for each in (self._environment, self.own) if each.setup]
        keyed = Patterns([pattern for patterns in lists for pattern in patterns] if all(lists) else ())
        if checkout and not checkout.left_out:
            owner: object = team_of(self.scope), self.source["git"]
        elif self.source.get("archive") and task:
            owner = actor.principal, actor.team, task.spec.on_behalf_of
        else:
            return None, keyed
        content: object = await to_the_end(prepared.digests, self.staged, keyed) if keyed else None
        if not content:
            keyed = Patterns(["*"])
            if checkout:
                content = checkout.commit, dict(self.workspace.given_files)
            else:
                content = await to_the_end(prepared.digests, self.staged, keyed)
        sandbox = self._config.sandbox.model_dump(include={"backend", "image", "mounts"})
        settings = self._environment.model_dump(), sandbox, self.own.setup, self.source.get("hidden")
        return key_of("environment", owner, settings, content), keyed


def _unpack(file: BinaryIO, tree: Tree, limits: SandboxConfig) -> None:
    from broker.workspaces.archive import unpack  # Its formats are slow to import, so a thread does that too.

    unpack(file, tree, limits)

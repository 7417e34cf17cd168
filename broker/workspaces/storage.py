"""Where workspaces are kept: in `data_dir`, or in a bucket from which they follow their tasks between nodes.

A task's state names its latest snapshot. That name is saved by the owner's next write, so files and journal agree,
and a replaced owner's snapshots are never used.
"""

import asyncio
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

from broker.config import Config
from broker.errors import BrokerError, needs_extra
from broker.executor import Json
from broker.journal import tasks
from broker.journal.writer import TaskWriter
from broker.sandbox import staging
from broker.schemas.tasks import ENDED
from broker.store import Db, Store, StoreUnavailable
from broker.tasks.state import SavedSnapshot, Task
from broker.util.ids import new_id
from broker.workspaces.cache import Cache
from broker.workspaces.copies import share_unchanged, to_the_end
from broker.workspaces.snapshots import Bucket, Snapshots
from broker.workspaces.tree import PathError, remove_tree
from broker.workspaces.workspace import Workspace

T = TypeVar("T")

COPY_LIFETIME_S = 600
BUCKET_TIMEOUT_S = 60
RETRY_S = 0.5


class WorkspaceLost(BrokerError):
    """The snapshot that a task names is not in the bucket."""

    def __init__(self) -> None:
        detail = "The task's workspace is not in the bucket. Check cluster.storage and the bucket's lifecycle rules."
        super().__init__(410, "workspace_removed", detail)


class Storage:
    """Finds, fetches, saves and removes workspaces."""

    def __init__(self, config: Config) -> None:
        self.data_dir = config.data_dir
        self.bucket: Bucket | None = None
        self._cache = Cache(config)
        self._compacting, self._changing = asyncio.Lock(), threading.Lock()
        self._held: dict[str, Workspace] = {}
        if config.cluster and config.cluster.storage:
            with needs_extra("cluster", "`cluster.storage`"):
                from broker.workspaces.bucket import S3Bucket
            self.bucket = S3Bucket(config.cluster.storage)

    def workspace_for(self, task: Task, request: Json) -> Workspace:
        """With a bucket, each owner has folders of its own, which a replaced one on the same disk cannot touch."""
        place = self.data_dir / "stretches" / f"{task.id}.{task.epoch}" if self.bucket else self.data_dir
        return Workspace(place, task.id, request)

    async def force_to_disk(self) -> None:
        """Processes do not sync what they write. One call for the file system is far quicker than one for each file."""
        only_this = ["-f", str(self.data_dir)] if sys.platform == "linux" else []
        syncing = await asyncio.create_subprocess_exec("sync", *only_this)
        if await syncing.wait():
            raise StoreUnavailable(OSError(f"The files under {self.data_dir} cannot be written to disk."))

    @asynccontextmanager
    async def holding(self, writer: TaskWriter, workspace: Workspace) -> AsyncIterator[None]:
        """Has the workspace on this node for one run. Raises `StoreUnavailable` and `WorkspaceLost`."""
        assert self.bucket
        task = writer.task
        snapshots, saving = Snapshots(self.bucket, workspace), asyncio.Lock()

        async def keep() -> None:
            # Until then, the request is the durable copy.
            if task.state.touched_workspace or workspace.baseline.exists():
                async with saving:
                    writer.note(SavedSnapshot(await _with_retries(snapshots.save)))

        try:
            await _with_retries(lambda: _fetch(workspace, snapshots, task.state.snapshot))
            self._held[task.id] = workspace
            workspace.keep = keep
            yield
        finally:
            if self._held.get(task.id) is workspace:
                del self._held[task.id]
            await _on_thread(lambda: remove_tree(workspace.data_dir))

    async def open(self, store: Store, task_id: str) -> Workspace:
        """Any task's workspace, to read."""
        return await asyncio.to_thread(self.readable, task_id, *await store.report(tasks.workspace_source, task_id))

    def readable(self, task_id: str, request: Json, snapshot: str) -> Workspace:
        """Blocks. Unless the task is running here, a bucket's workspace is read from a copy."""
        if self.bucket is None:
            return Workspace(self.data_dir, task_id, request)
        if held := self._held.get(task_id):
            return held
        copy = self.data_dir / "copies" / task_id / (snapshot or "given")
        if not copy.exists():
            draft = Workspace(copy.with_name(new_id("new")), task_id, request)
            try:
                _fetch(draft, Snapshots(self.bucket, draft), snapshot)
                draft.data_dir.rename(copy)
            except OSError as error:
                if not copy.exists():
                    raise StoreUnavailable(error) from error
            finally:
                remove_tree(draft.data_dir)
        copy.touch()
        return Workspace(copy, task_id, request)

    async def compact(self, store: Store, task_id: str) -> None:
        """If the task has ended, leaves its workspace with no copy of what it has not changed."""

        def share(workspace: Workspace) -> None:
            with self._changing, suppress(OSError):
                if workspace.scratch.exists():
                    share_unchanged(workspace.baseline, workspace.root, workspace.scratch)
                    workspace.scratch.rmdir()

        if (row := await store.read(tasks.find, task_id)) and row["status"] in ENDED:
            async with self._compacting:
                await asyncio.to_thread(share, Workspace(self.data_dir, task_id))

    async def catch_up(self, store: Store) -> None:
        """Trims the cache, removes what a killed broker had mounted, and compacts the tasks that ended with no run."""
        await asyncio.to_thread(staging.remove_abandoned, self.data_dir)
        await asyncio.to_thread(self._cache.trim)
        for folder in await asyncio.to_thread(lambda: list(self.data_dir.glob("scratch/*"))):
            await self.compact(store, folder.name)

    def remove(self, task_id: str) -> None:
        """Blocks."""
        with self._changing:
            Workspace(self.data_dir, task_id).remove()
        self._cache.forget(task_id)
        remove_tree(self.data_dir / "copies" / task_id)
        if self.bucket:
            self.bucket.remove(task_id)

    def tidy(self, db: Db) -> None:
        """Removes what a crash left on this node, and copies that nobody has read lately. Run it as a report."""
        for folder in self.data_dir.glob("stretches/*"):
            task_id, _, epoch = folder.name.partition(".")
            if (row := tasks.find(db, task_id)) and row["epoch"] > int(epoch):
                remove_tree(folder)
        for folder in self.data_dir.glob("copies/*"):
            for path in (*folder.iterdir(), folder):
                is_in_use = path is folder and any(folder.iterdir())
                if not is_in_use and path.stat().st_mtime < time.time() - COPY_LIFETIME_S:
                    remove_tree(path)


def _fetch(workspace: Workspace, snapshots: Snapshots, name: str) -> None:
    remove_tree(workspace.data_dir)
    workspace.data_dir.mkdir(parents=True)
    try:
        if name:
            snapshots.restore(name)
    except FileNotFoundError:
        raise WorkspaceLost from None


async def _with_retries(work: Callable[[], T]) -> T:
    """Giving up stops the agent and loses its last step, which a short outage is not worth."""
    deadline = time.monotonic() + BUCKET_TIMEOUT_S
    while True:
        try:
            return await _on_thread(work)
        except StoreUnavailable:
            if time.monotonic() >= deadline:
                raise
        await asyncio.sleep(RETRY_S)


async def _on_thread(work: Callable[[], T]) -> T:
    try:
        return await to_the_end(work)
    except (OSError, PathError) as error:
        raise StoreUnavailable(error) from error

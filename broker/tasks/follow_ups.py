"""A follow-up starts with the files, and the agent's session, that the earlier task ended with."""

import asyncio
import glob
from collections.abc import Mapping, Sequence

from broker.journal import tasks
from broker.journal.tasks import Task
from broker.live import Live
from broker.routing.executors import Executor
from broker.scope import CallScope
from broker.store import Store
from broker.tasks import checks, prompt
from broker.workspaces import baseline, environments
from broker.workspaces.patterns import Patterns
from broker.workspaces.storage import Storage
from broker.workspaces.workspace import Workspace


async def lay_out(
    store: Store,
    storage: Storage,
    live: Live,
    executors: Mapping[str, Executor],
    workspace: Workspace,
    session_paths: Sequence[str],
) -> None:
    assert workspace.follows
    earlier = await environments.readable(store, storage, workspace.follows)
    # A follow-up that was never laid out has only its own `files` to add to those before it.
    while earlier.follows and not earlier.baseline.exists():
        workspace.given_files = {**earlier.given_files, **workspace.given_files}
        earlier = await environments.readable(store, storage, earlier.follows)
    # A forbidden change would become the follow-up's start, where nothing would object to it.
    if left_out := await _forbidden(store, live, executors, earlier):
        earlier.read_only = await asyncio.to_thread(Patterns, [*earlier.source.get("read_only", ()), *left_out])
    await asyncio.to_thread(baseline.continue_from, earlier, workspace, session_paths)


async def _forbidden(store: Store, live: Live, executors: Mapping[str, Executor], workspace: Workspace) -> list[str]:
    """Globs for what a task's `unchanged` checks, or policy, did not let it change."""
    row = await store.read(tasks.find, workspace.task_id)
    if row is None or row["status"] == "succeeded":
        return []
    task, request = Task.from_row(row), await store.report(tasks.submitted, row["id"])
    globs = [pattern for check in prompt.task_checks(request) for pattern in check.unchanged or ()]
    if task.state.ran_processes:
        scope = CallScope.of_task(live, task)
        if executor := executors.get(task.executor):
            scope.executor_facts = executor.facts
        changes = await asyncio.to_thread(baseline.changes, workspace)
        globs += [glob.escape(path) async for path, _ in checks.forbidden_writes(scope, workspace, changes)]
    return globs

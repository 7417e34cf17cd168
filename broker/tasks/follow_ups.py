"""A follow-up goes on from an ended task: with its rules, its conversation, its files and its agent's session."""

import asyncio
import glob
from collections.abc import Sequence

from broker import forges
from broker.errors import BrokerError
from broker.events import Checkpoint, TaskMessage
from broker.executor import Earlier, Json
from broker.journal import conversation, events, pull_requests, tasks
from broker.runtime import Runtime, RuntimeRef
from broker.schemas.tasks import ENDED, TaskRequest
from broker.scope import CallScope
from broker.store import Db, Store
from broker.tasks import checks, prompt
from broker.tasks.delivery import destination
from broker.tasks.state import Task, Touched, apply
from broker.workspaces import baseline, building, leaks
from broker.workspaces.patterns import Patterns
from broker.workspaces.storage import Storage
from broker.workspaces.workspace import Workspace

MAX_FOLLOWED_IN_GIST = 20
NEW_COMMITS = (
    "Someone has pushed to your branch. The workspace is now that commit, without any change of yours that it lacks."
)


def inherit(db: Db, runtime: Runtime, task: Task, request: TaskRequest, payload: Json) -> None:
    """Gives a new task the data classes, workspace rules, workspace checks and model of the one that it follows."""
    earlier_id = request.follows or ""
    row = tasks.find(db, earlier_id) if earlier_id.isidentifier() else None
    earlier = tasks.from_row(row) if row else None
    # Whoever may write to a repository may review its pull request, and the forge has vouched for that.
    is_review = "repo" in payload.get("origin", {})
    if not row or not earlier or not (is_review or _owner(earlier) == _owner(task)):
        raise BrokerError(404, "task_not_found", f"follows: you have no task {earlier_id!r} in this team.")
    if row["status"] not in ENDED:
        raise BrokerError(409, "task_not_ended", "That task has not ended. Send it a message instead.")
    own = payload.get("workspace", {})
    if own.get("git") or own.get("archive"):
        raise BrokerError(422, "invalid_request", "A follow-up keeps its workspace. Leave out `git` and `archive`.")
    before, _ = tasks.workspace_source(db, earlier_id)
    source = before.get("workspace") or {}
    if rules := {key: source[key] for key in ("environment", "read_only", "hidden") if key in source} | own:
        payload["workspace"] = rules
    if "delivery" in before:
        payload["delivery"] = before["delivery"]
        payload.setdefault("deliver", before.get("deliver", "none"))
    is_replaced = checks.on_workspace(payload) or ("checks" in request.model_fields_set and not request.checks)
    if not is_replaced and (carried := checks.on_workspace(before)):
        payload["inherited"] = {"checks": carried, "fields": checks.fields_of(before)}
    if not task.spec.model and earlier.spec.model in runtime.models:
        task.spec.model = earlier.spec.model
    task.spec.teaches_routing = False
    task.state = apply(task.state, Touched(data=earlier.state.data))


def earlier(db: Db, task_id: str) -> Earlier:
    row = tasks.find(db, task_id)
    assert row
    state = tasks.from_row(row).state
    api, request, reply = conversation.last_call(db, task_id, state.attempt_seq, "main") or (None, {}, None)
    saved = events.latest(db, task_id, state.attempt_seq, Checkpoint)
    return Earlier(row["executor"], gist(db, task_id), api, request, reply, saved.data if saved else None, state.model)


def gist(db: Db, task_id: str | None) -> str:
    """What was asked and answered in a task and those before it."""
    exchanges: list[str] = []
    while task_id and len(exchanges) < MAX_FOLLOWED_IN_GIST and (row := tasks.find(db, task_id)):
        if (ended := tasks.result(db, row)) is None:
            break
        request = tasks.submitted(db, task_id)
        answer = ended.output or f"(It ended as {ended.stop_reason}. {ended.error or ''})"
        exchanges.append(f"Earlier, you were asked:\n{prompt.task_input(request)}\n\nThe answer was:\n{answer}")
        task_id = request.get("follows")
    return "\n\n".join(reversed(exchanges))


async def lay_out(
    store: Store, storage: Storage, scope: CallScope, workspace: Workspace, session_paths: Sequence[str]
) -> None:
    assert workspace.follows
    earlier = await storage.open(store, workspace.follows)
    # A follow-up that was never laid out has only its own `files` to add to those before it.
    while earlier.follows and not earlier.baseline.exists():
        workspace.given_files = {**earlier.given_files, **workspace.given_files}
        earlier = await storage.open(store, earlier.follows)
    if not workspace.baseline.exists():
        await _take_in_new_commits(store, scope, workspace)
    # A forbidden change would become the follow-up's start, where nothing would object to it.
    if left_out := await _forbidden(store, scope.runtime_ref, earlier):
        earlier.read_only = await asyncio.to_thread(Patterns, [*earlier.source.get("read_only", ()), *left_out])
    await asyncio.to_thread(baseline.continue_from, earlier, workspace, session_paths)


async def _take_in_new_commits(store: Store, scope: CallScope, workspace: Workspace) -> None:
    """If a person has pushed to the thread's pull request, the work goes on from their commit."""
    assert scope.writer and workspace.follows
    row = await store.read(tasks.find, workspace.task_id)
    pull = await store.read(pull_requests.find, row["pull_request_id"] or "") if row else None
    if pull is None or pull["state"] != "open":
        return
    try:
        forge = forges.named(scope.runtime.config, pull["forge"])
        head = (await forge.pull(pull["repo"], pull["number"])).head
    except BrokerError:
        # Delivery waits for the forge, and overwrites nothing either way.
        return
    if head != (await store.report(destination.start_of, workspace.follows))[0]:
        await store.write(
            tasks.post, workspace.task_id, TaskMessage(NEW_COMMITS, None, scope.writer.task.state.attempt)
        )
        await building.build(store, scope, workspace, {"git": forge.git_url(pull["repo"]), "ref": head})


async def _forbidden(store: Store, runtime_ref: RuntimeRef, workspace: Workspace) -> list[str]:
    """Globs for what a task's `unchanged` checks, or policy, did not let it change, and for files with secrets."""
    row = await store.read(tasks.find, workspace.task_id)
    if row is None or row["status"] == "succeeded":
        return []
    task, request = tasks.from_row(row), await store.report(tasks.submitted, row["id"])
    globs = [pattern for check in checks.of_request(request) for pattern in check.unchanged or ()]
    changes = await asyncio.to_thread(baseline.changes, workspace)
    globs += map(glob.escape, await asyncio.to_thread(leaks.faults, workspace, (change.path for change in changes)))
    if task.state.ran_processes:
        forbidden = checks.forbidden_writes(CallScope.of_task(runtime_ref, task), workspace, changes)
        globs += [glob.escape(path) async for path, _ in forbidden]
    return globs


def _owner(task: Task) -> tuple[str, ...]:
    return task.principal, task.team, task.spec.on_behalf_of

"""A task and its follow-ups as one conversation: reading it, writing to it, and trying a turn again."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from broker.errors import BrokerError
from broker.events import AnswerKept, CancelRequested, TaskMessage, TaskWaiting, WorkspaceReady
from broker.executor import Json
from broker.identity import Caller
from broker.journal import events, tasks, threads
from broker.schemas.tasks import ENDED, Message, TaskRequest, TaskView, request_again
from broker.services.tasks import Tasks, message_with, view
from broker.store import Db, Store
from broker.tasks.admission import Admission
from broker.util.money import to_usd

MAX_REMARKS = 100
KEPT_BY_FOLLOW_UP = ("kind", "fields", "executor", "team", "on_behalf_of", "labels", "mode", "tools", "limits")
"""It is the same work, so policy and budgets go by the same."""


@dataclass(frozen=True)
class Turn:
    """One task of a thread, with what was said in it."""

    task: TaskView
    request: Json
    remarks: list[tuple[str | None, str]]
    """Who said what between the request and the result. The agent has no name."""
    unread: list[str]
    """People's messages that the task ended without reading."""
    commit: str | None
    stopped_by: str | None


@dataclass(frozen=True)
class Thread:
    """A thread as seen from one of its turns."""

    ids: list[str]
    title: str
    cost_usd: str
    newer_try: str | None
    """Where the thread has gone on instead, if this is its last turn, did not succeed and has been started again."""


class Conversations:
    """Threads, as far as a caller may read and steer their tasks."""

    def __init__(self, store: Store, tasks: Tasks, admission: Admission) -> None:
        self._store, self._tasks, self._admission = store, tasks, admission

    async def of(self, found: Sequence[TaskView]) -> dict[str, Thread]:
        """By the ids of tasks that the caller has read. A task that stands alone has none."""
        return await self._store.report(_threads, found) if found else {}

    async def turn(self, caller: Caller, task_id: str) -> Turn:
        await self._tasks.readable(caller, task_id)
        return await self._store.report(_turn, task_id)

    async def own_turn(self, caller: Caller, task_id: str) -> Turn:
        turn = await self.turn(caller, task_id)
        _require_own(caller, turn.task)
        return turn

    async def say(
        self, caller: Caller, task_id: str, text: str, changes: Json, key: str | None, origin: Json | None = None
    ) -> tuple[str, bool]:
        """Writes to the newest turn or, if that has ended, follows it up with these changes to its request.

        A follow-up starts with the messages that the agent did not get to read.
        Returns the task that has the text, and whether it is a follow-up. The same key sends nothing twice.
        """
        await self._tasks.steerable(caller, task_id)
        ids, text = (await self._store.report(threads.through, [task_id]))[task_id], Message(text=text).text
        if key and (earlier := await self._store.report(_sent_before, caller, ids[ids.index(task_id) :], key)):
            return earlier
        newest = await self.turn(caller, ids[-1])
        if newest.task.status not in ENDED:
            if "files" in changes:
                raise BrokerError(409, "task_not_ended", "Files can be sent once the task has ended.")
            try:
                await self._tasks.tell(caller, newest.task.id, text, key)
                return newest.task.id, False
            except BrokerError as error:
                if error.code != "task_ended":
                    raise
            newest = await self.turn(caller, newest.task.id)
        _require_own(caller, newest.task)
        text = "\n\n".join(dict.fromkeys([*newest.unread, text]))
        kept = {name: value for name, value in newest.request.items() if name in KEPT_BY_FOLLOW_UP}
        changes = changes | {"input": text, "follows": newest.task.id}
        return await self._submit(caller, kept, changes, key, origin), True

    async def retry(self, caller: Caller, task_id: str, changes: Json, key: str | None) -> str:
        """Submits a task's request again, with these changes."""
        turn = await self.own_turn(caller, task_id)
        archive = None
        if "archive" in turn.request.get("workspace", {}):
            with await self._tasks.archive(caller, task_id) as file:
                archive = await asyncio.to_thread(file.read)
        asked = await asyncio.to_thread(request_again, turn.request, archive)
        return await self._submit(caller, asked, changes, key)

    async def _submit(
        self, caller: Caller, asked: Json, changes: Json, key: str | None, origin: Json | None = None
    ) -> str:
        limits = asked.get("limits", {}) | changes.get("limits", {})
        request = TaskRequest.model_validate(asked | changes | {"limits": limits})
        return await self._admission.submit(caller, request, idempotency_key=key, origin=origin)


def _require_own(caller: Caller, task: TaskView) -> None:
    if task.principal != caller.principal:
        raise BrokerError(403, "not_own_task", f"The task has ended, and only {task.principal} can go on from it.")
    if task.erased:
        raise BrokerError(410, "task_erased", "The task has been erased. Start a new one.")


def _sent_before(db: Db, caller: Caller, task_ids: Sequence[str], key: str) -> tuple[str, bool] | None:
    if row := tasks.by_idempotency_key(db, caller.principal, key):
        return row["id"], True
    return next(((task_id, False) for task_id in task_ids if message_with(db, caller, task_id, key)), None)


def _threads(db: Db, turns: Sequence[TaskView]) -> dict[str, Thread]:
    found = {task_id: ids for task_id, ids in threads.through(db, [turn.id for turn in turns]).items() if ids[1:]}
    distinct = {ids[-1]: ids for ids in found.values()}
    by_last = {last: threads.title_and_cost(db, ids) for last, ids in distinct.items()}
    failed = [turn.id for turn in turns if turn.id in distinct and turn.status in ("failed", "cancelled")]
    onward = threads.through(db, [found[task_id][-2] for task_id in failed]) if failed else {}
    newer = {task_id: newest for task_id in failed if (newest := onward[found[task_id][-2]][-1]) != task_id}
    return {
        task_id: Thread(ids, by_last[ids[-1]]["title"], to_usd(by_last[ids[-1]]["spent"]), newer.get(task_id))
        for task_id, ids in found.items()
    }


def _turn(db: Db, task_id: str) -> Turn:
    [row] = tasks.with_results(db, [task_id])
    task = view(row)
    past: list[TaskMessage | TaskWaiting | AnswerKept | WorkspaceReady | CancelRequested] = events.of_kinds(
        db, task_id, 0, TaskMessage, TaskWaiting, AnswerKept, WorkspaceReady, CancelRequested
    )
    remarks, commit, stopped_by, question = list[tuple[str | None, str]](), None, None, ""
    for event in past:
        match event:
            case TaskWaiting("input", detail):
                question = str(detail.get("question", ""))
            case TaskMessage(text, str(by)):
                remarks += [(None, question), (by, text)] if question else [(by, text)]
                question = ""
            case AnswerKept(output) if f"\n\n{output}\n\n" not in f"\n\n{task.output}\n\n":
                remarks.append((None, output))
            case WorkspaceReady():
                commit = event.commit
            case CancelRequested():
                stopped_by = event.by
    request = {} if task.erased else tasks.submitted(db, task_id)
    unread = tasks.unread(db, tasks.from_row(row)) if task.status in ENDED and remarks else []
    return Turn(task, request, remarks[-MAX_REMARKS:], unread, commit, stopped_by)

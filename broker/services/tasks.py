"""Reading and steering tasks. Another's task is not found, unless policy lets the caller read it."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from itertools import islice
from typing import Any, BinaryIO, TypeVar

from broker.errors import BrokerError
from broker.events import CancelRequested, TaskMessage
from broker.identity import Caller, digest
from broker.journal import events, index, search, tasks
from broker.ledger import audit
from broker.runtime import RuntimeRef
from broker.schemas import NumberedPageQuery, Page
from broker.schemas.outcomes import RouteStep
from broker.schemas.tasks import ENDED, AppliedLimits, EventView, FileView, PullRequestView, TaskQuery, TaskView
from broker.services.authority import Authority
from broker.store import Db, Row, Store
from broker.tasks import endings
from broker.tasks.delivery import destination
from broker.util import clock, lanes
from broker.util.jsontext import loads
from broker.util.money import to_usd
from broker.util.redaction import redact, refuse_secrets
from broker.workspaces import leaks
from broker.workspaces.storage import Storage
from broker.workspaces.tree import PathError
from broker.workspaces.uploads import uploaded_archive
from broker.workspaces.workspace import Workspace

T = TypeVar("T")

# A notice can be lost, so a waiter also looks for itself now and then.
RECHECK_S = 5.0
CANCEL_WAIT_S = 10.0
EVENTS_AT_ONCE = 32
MAX_PAGE_CHARS = 4 * 2**20
ABRIDGED_CHARS = 1000

_FROM_RESULT = (
    "output",
    "error",
    "detail",
    "parsed_output",
    "checks",
    "changed_files",
    "unresolved_errors",
    "next_steps",
)


class Tasks:
    """Tasks, as far as a caller may read and steer them."""

    def __init__(self, store: Store, runtime_ref: RuntimeRef, authority: Authority, storage: Storage) -> None:
        self._store, self._runtime_ref, self._authority, self._storage = store, runtime_ref, authority, storage
        self._large_events = lanes.Pace()

    async def get(self, caller: Caller, task_id: str, wait_s: float = 0) -> TaskView:
        """Waits, if asked, until the task has ended or is itself waiting."""
        deadline = time.monotonic() + wait_s
        with self._store.watch(tasks.PAUSED, task_id) as paused:
            while True:
                row = await self.readable(caller, task_id)
                if row["shown_status"] not in ("queued", "running") or time.monotonic() >= deadline:
                    return view(row)
                await paused.next(min(deadline - time.monotonic(), RECHECK_S))
                await self._authority.confirm(caller)

    async def page(self, caller: Caller, query: TaskQuery) -> Page[TaskView]:
        if query.q:
            await index.catch_up(self._store)
        return await self._store.report(_newest, await self._authority.visible_parts(caller, "tasks"), query)

    async def events(self, caller: Caller, task_id: str, query: NumberedPageQuery) -> Page[EventView]:
        """A page of large events has fewer than its limit."""
        last_seq, items, chars = (await self.readable(caller, task_id))["last_seq"], list[EventView](), 0
        async with aclosing(self._stored(_with_size, task_id, query.cursor, last_seq)) as stored:
            async for event, size in stored:
                items.append(event)
                if (chars := chars + size) > MAX_PAGE_CHARS or len(items) == query.limit:
                    break
        return Page(items=items, next=str(items[-1].seq) if items and items[-1].seq < last_seq else None)

    async def abridged_events(self, caller: Caller, task_id: str, upto: int, count: int) -> tuple[list[EventView], int]:
        """The last events, for a page that shows a line of each, and the number of the one before them.

        Long texts are cut. Streamed pieces do not count, and only those of the step under way are there.
        """
        row = await self.readable(caller, task_id)
        upto = min(upto, row["last_seq"])
        after, last_call = await self._store.report(events.window, task_id, upto, count)
        pieces_after = upto if row["status"] in ENDED else last_call
        return [event async for event in self._stored(_abridged, task_id, after, upto, pieces_after)], after

    def follow(self, caller: Caller, task_id: str, after: int = 0) -> AsyncGenerator[EventView, None]:
        """Every event after a number, as it happens, until the task has ended."""
        return self.follow_as(lambda event: event, caller, task_id, after)

    async def follow_as(
        self, convert: Callable[[EventView], T], caller: Caller, task_id: str, after: int
    ) -> AsyncGenerator[T, None]:
        """`follow`, where a large event is converted on a thread and then let go."""
        with self._store.watch(events.APPENDED, task_id) as appended:
            while True:
                task = await self.readable(caller, task_id)
                async for each in self._stored(lambda row: convert(_event_view(row)), task_id, after, task["last_seq"]):
                    yield each
                after = max(after, task["last_seq"])
                if task["status"] in ENDED:
                    return
                await appended.next(RECHECK_S)
                if not await self._authority.is_current(caller):
                    return

    async def cancel(self, caller: Caller, task_id: str) -> TaskView:
        """A task that has already ended stays as it is."""
        await self.steerable(caller, task_id)
        await self._store.write(self._cancel, caller, task_id)
        return await self.get(caller, task_id, CANCEL_WAIT_S)

    async def tell(self, caller: Caller, task_id: str, text: str, key: str | None = None) -> int:
        """Returns the number of the message's event. A message that repeats a key is not delivered again."""
        await self.steerable(caller, task_id)
        return await self._store.write(deliver, caller, task_id, text, key)

    async def files(self, caller: Caller, task_id: str, query: NumberedPageQuery) -> Page[FileView]:
        workspace, end = await self.workspace(caller, task_id), query.cursor + query.limit

        def paths() -> list[str]:
            return list(islice(workspace.files(), query.cursor, end + 1))

        found = await lanes.run_long(paths)
        items = [FileView(path=redact(path)) for path in found[: query.limit]]
        return Page(items=items, next=str(end) if len(found) > query.limit else None)

    async def file(self, caller: Caller, task_id: str, path: str) -> BinaryIO:
        workspace = await self.workspace(caller, task_id)
        try:
            for fault in (await asyncio.to_thread(leaks.faults, workspace, [path])).values():
                raise BrokerError(409, "secret_in_file", f"The file is withheld. {fault}")
            return workspace.open(path)
        except PathError as error:
            raise BrokerError(404, "file_not_found", str(error)) from None

    async def archive(self, caller: Caller, task_id: str) -> BinaryIO:
        await self.readable(caller, task_id)
        try:
            file = await self._store.report(uploaded_archive, task_id)
        except PathError as error:
            raise BrokerError(409, "archive_unreadable", str(error)) from None
        if file is None:
            raise BrokerError(410, "no_archive", "The task was submitted without an archive, or has been erased.")
        return file

    async def readable(self, caller: Caller, task_id: str) -> Row:
        row = await self._store.read(_one, task_id) if task_id.isidentifier() else None
        if row and (
            caller.principal in (row["principal"], row["on_behalf_of"])
            or self._authority.decide(caller, "read", f"tasks/{row['team']}").allowed
            or self._authority.decide(caller, "admin", "tasks").allowed
        ):
            return row
        raise BrokerError(404, "task_not_found", f"There is no task {task_id[:100]!r} that you may read.")

    async def steerable(self, caller: Caller, task_id: str) -> Row:
        row = await self.readable(caller, task_id)
        if row["principal"] != caller.principal:
            await self._authority.require(caller, "admin", "tasks")
        return row

    async def workspace(self, caller: Caller, task_id: str) -> Workspace:
        await self.readable(caller, task_id)
        return await self._storage.open(self._store, task_id)

    async def began_with_clone(self, task_id: str) -> bool:
        """Whether its workspace comes from a repository's URL, itself or through the tasks that it follows."""
        with suppress(BrokerError):  # An earlier task may have been erased.
            return bool((await self._store.report(destination.start_of, task_id))[0])
        return False

    async def _stored(
        self, convert: Callable[[Row], T], task_id: str, after: int, last_seq: int, pieces_after: int = 0
    ) -> AsyncGenerator[T, None]:
        """Reads small events a few at a time, and each large one by itself, away from the event loop."""

        async def next_large() -> list[tuple[int, T]]:
            async with self._large_events.turn():
                return await self._store.report(
                    lambda db: [(row["seq"], convert(row)) for row in events.page(db, task_id, after, 1, pieces_after)]
                )

        while after < last_seq:
            rows = await self._store.read(events.small_page, task_id, after, EVENTS_AT_ONCE, pieces_after)
            found = ((row["seq"], convert(row)) for row in rows) if rows else await next_large()
            after = last_seq  # An erasure may have left nothing.
            for after, each in found:
                if after <= last_seq:
                    yield each
            if after < last_seq:
                # A short read never waits, so a long journal would keep the event loop to itself.
                await asyncio.sleep(0)

    def _cancel(self, db: Db, caller: Caller, task_id: str) -> None:
        row = tasks.find(db, task_id)
        if row is None or row["status"] in ENDED:
            return
        audit.record_admin(db, caller.principal, "tasks.cancel", task_id, {})
        if not row["cancelling"]:
            tasks.annotate(db, task_id, CancelRequested(caller.principal))
        endings.cancel(db, self._store, self._runtime_ref, row)


def deliver(db: Db, caller: Caller, task_id: str, text: str, key: str | None = None, *, may_answer: bool = True) -> int:
    """Puts a message in a task's inbox. It answers the task's question, if one is open."""
    refuse_secrets({"text": text})
    if key and (earlier := message_with(db, caller, task_id, key)):
        if earlier.text != text:
            raise BrokerError(422, "idempotency_key_reused", "A message with other text had this key. Use a new one.")
        return earlier.seq
    row = tasks.find(db, task_id)
    if row is None or row["status"] in ENDED:
        raise BrokerError(409, "task_ended", "The task has ended. Go on in a new one that `follows` it.")
    # A restored task may have a question open behind its wait for an operator.
    is_answer = may_answer and row["waiting_for"] in ("input", "operator")
    message = TaskMessage(text, caller.principal, key=digest(key) if key else None, unprompted=not is_answer or None)
    seq = tasks.post(db, task_id, message)
    tasks.wake(db, task_id, ends_question=is_answer)
    return seq


def message_with(db: Db, caller: Caller, task_id: str, key: str) -> TaskMessage | None:
    mark = caller.principal, digest(key)
    return next((sent for sent in tasks.messages_from_people(db, task_id) if (sent.by, sent.key) == mark), None)


def _one(db: Db, task_id: str) -> Row | None:
    return next(iter(tasks.with_results(db, [task_id])), None)


def _newest(db: Db, visible: list[search.Part], query: TaskQuery) -> Page[TaskView]:
    ids, cursor = search.page(db, visible, query)
    rows = tasks.with_results(db, ids) if ids else []
    return Page(items=[view(row) for row in rows], next=cursor)


def view(row: Row) -> TaskView:
    task, latest = tasks.from_row(row), loads(row["latest"] or "{}")
    spec, state = task.spec, task.state
    result = latest if row["result_seq"] else {}
    return TaskView(
        id=row["id"],
        status=row["shown_status"],
        waiting_for=row["waiting_for"],
        waiting=latest if row["waiting_for"] else None,
        outcome=row["outcome"],
        stop_reason=row["stop_reason"],
        **{name: result[name] for name in _FROM_RESULT if name in result},
        pull_request=row["pull_url"] and PullRequestView(url=row["pull_url"], state=row["pull_state"]),
        feedback=row["feedback"] and loads(row["feedback"]),
        route=[RouteStep(**step) for step in spec.route],
        model=state.model or None,
        playbook_version=spec.playbook,
        parent_id=row["parent_id"],
        cost_usd=to_usd(row["spent"] or 0),
        estimated_usd=to_usd(row["estimated"] or 0),
        steps=state.steps,
        executor=row["executor"],
        attempt=state.attempt,
        kind=row["kind"],
        title=row["title"],
        principal=row["principal"],
        on_behalf_of=row["on_behalf_of"],
        data=list(state.data),
        team=row["team"] or None,
        labels=spec.labels,
        limits=AppliedLimits(max_cost_usd=to_usd(spec.max_cost), max_steps=spec.max_steps, timeout_s=spec.timeout_s),
        trace_id=spec.trace_id,
        created_at=clock.to_iso(row["created_ms"]),
        erased=row["erased"] == tasks.Erased.ALL,
        ended_at=row["ended_ms"] and clock.to_iso(row["ended_ms"]),
    )


def _event_view(row: Row) -> EventView:
    return EventView(seq=row["seq"], at=clock.to_iso(row["at_ms"]), type=row["type"], data=loads(row["data"]))


def _with_size(row: Row) -> tuple[EventView, int]:
    return _event_view(row), len(row["data"])


def _abridged(row: Row) -> EventView:
    def cut(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cut(item) for key, item in value.items()}
        if isinstance(value, list):
            return [cut(item) for item in value]
        return value[:ABRIDGED_CHARS] if isinstance(value, str) else value

    event = _event_view(row)
    if len(row["data"]) > events.LARGE_CHARS:
        event.data = cut(event.data)
    return event

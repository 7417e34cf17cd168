"""The one way in which a task's owner changes it.

Whoever claims a task raises its epoch. Every write names that epoch, so an owner that has been replaced can do nothing.
"""

import asyncio
import threading
import time
from collections.abc import Callable

from broker.events import AttemptResumed, BaseEvent, Event, TaskWaiting
from broker.journal import events, tasks
from broker.store import Db, Row, Store, StoreUnavailable
from broker.tasks.state import Change, Task, TaskState, Waited, apply, worked

RETRY_S = 1.0


class TaskWriter:
    """Keeps a claimed task's state in step with its journal, and decides which of its writes share a commit.

    An intent has to be durable before its effect, but a result only before the next intent. So a result is written
    behind, and shares the commit of whatever the task does next. If the store loses it, every later write fails too,
    and the task resumes as after a crash. The journal thus never has a gap.
    """

    def __init__(self, store: Store, task: Task, last_seq: int, message_seq: int) -> None:
        self.store, self.task = store, task
        self._last_seq, self.message_seq = last_seq, message_seq
        """The task's latest message, as of the last write."""
        self.masks_secrets = False
        """Set for an executor that can see secrets, since all that comes from it may quote them."""
        self._behind: asyncio.Future[object] | None = None
        self._lost: StoreUnavailable | None = None
        self._timed_to = time.monotonic()
        # On PostgreSQL, units of work run on a thread.
        self._changing = threading.Lock()

    @classmethod
    def claim(cls, db: Db, store: Store, row: Row) -> "TaskWriter":
        """Makes the caller the owner of a task whose row it has read in this unit."""
        return cls(store, tasks.claim(db, row), row["last_seq"], row["message_seq"])

    def note(self, *happened: Change | Event) -> None:
        """Changes the state at once, and its working time too. It is saved with the next write."""
        with self._changing:
            state = self.task.state
            if elapsed_ms := int((time.monotonic() - self._timed_to) * 1000):
                self._timed_to += elapsed_ms / 1000
                state = worked(state, elapsed_ms)
            for change in happened:
                state = apply(state, change)
            self.task.state = state

    def record(self, db: Db, *happened: Change | Event, is_intent: bool = False) -> int:
        """Saves the state, appends the events, and returns the last number. An intent is refused after a cancel."""
        if self._lost:
            raise self._lost
        self.note(*happened)
        batch = [event for event in happened if isinstance(event, BaseEvent)]
        known = self._last_seq, self.message_seq
        self._last_seq, self.message_seq = tasks.save(db, self.task, len(batch), known, is_intent=is_intent)
        if batch:
            events.insert(db, self.task.id, self._last_seq, batch, masked=self.masks_secrets)
        return self._last_seq

    async def write(self, *happened: Change | Event, is_intent: bool = False) -> None:
        """`record`, as a unit of its own."""
        await self.store.write(self.record, *happened, is_intent=is_intent)

    async def write_last(self, unit: Callable[[Db], object]) -> None:
        """For the unit that gives the task up. It outlasts an outage, so that finished work is not done again.

        If a try was committed unheard, the epoch has moved on, and the next raises `OwnershipLost`.
        """
        state, executor = self.task.state, self.task.executor
        while True:
            try:
                await self.store.write(unit)
                return
            except StoreUnavailable:
                if self._lost:
                    raise
            await asyncio.sleep(RETRY_S)
            self.task.state, self.task.executor, self._timed_to = state, executor, time.monotonic()

    def write_behind(self, unit: Callable[[Db], object]) -> None:
        self._behind = self.store.write_behind(unit)
        self._behind.add_done_callback(self._note_loss)

    def show(self, event: Event) -> None:
        """For progress that is only for people to watch, and that nothing rests on."""
        self.store.write_behind(self.record, event)

    @property
    def is_behind(self) -> bool:
        return self._behind is not None and (self._lost is not None or not self._behind.done())

    async def flush(self) -> None:
        """Waits until all that the task has done so far is durable."""
        if self.is_behind:
            await self.write()

    def requeue(self, db: Db, state: TaskState, *happened: Event) -> None:
        """Gives the task up, for another run that begins in this state."""
        self.task.state, self._timed_to = state, time.monotonic()
        self.record(db, *happened)
        tasks.requeue(db, self.task)

    def stay(self, db: Db, waiting: TaskWaiting) -> None:
        """Shows the task as waiting while its run lasts. A wake ends that, and so does `end_stay`."""
        row = tasks.find(db, self.task.id)
        if row and not (row["waiting_for"] or row["cancelling"]):
            tasks.stay(db, self.task, waiting, self.record(db, waiting))

    def end_stay(self, db: Db) -> None:
        self.record(db)
        tasks.end_stay(db, self.task.id)
        tasks.tell_origin(db, self.task, AttemptResumed.type)

    def active_ms(self) -> int:
        """How long the task has worked, up to now."""
        self.note()
        return self.task.state.active_ms

    def skip_time(self, seconds: float) -> None:
        """Leaves a wait that has just ended out of the working time."""
        self.note(Waited(int(seconds * 1000)))

    def _note_loss(self, write: asyncio.Future[object]) -> None:
        if isinstance(error := write.exception(), StoreUnavailable):
            self._lost = error

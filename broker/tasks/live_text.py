import asyncio

from broker.journal import events, tasks
from broker.journal.events import EventType
from broker.journal.tasks import Task
from broker.store import Store

INTERVAL_S = 0.1


class LiveText:
    """Writes a streamed reply's text as `model.text` events, a few each second however fast it comes."""

    def __init__(self, store: Store, task: Task) -> None:
        self._store, self._task = store, task
        self._pending = ""
        self._timer: asyncio.TimerHandle | None = None

    def add(self, text: str) -> None:
        self._pending += text
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(INTERVAL_S, self._write_whole_words)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._write(len(self._pending))

    def _write_whole_words(self) -> None:
        # A secret that was split between two events would escape redaction.
        self._timer = None
        self._write(max(self._pending.rfind(" "), self._pending.rfind("\n")) + 1)

    def _write(self, length: int) -> None:
        text, self._pending = self._pending[:length], self._pending[length:]
        if text:
            self._store.write_behind(tasks.record, self._task, events.new(EventType.MODEL_TEXT, {"text": text}))

"""Passes a stream on as it comes, up to the first tool call that a rule could match."""

import time
from collections.abc import Callable
from contextlib import suppress

from broker.executor import Json
from broker.meter.send import Sink
from broker.providers.endpoints.framing import ServerSentEvents
from broker.providers.formats.base import has_any
from broker.providers.formats.tool_calls.base import ToolCalls
from broker.util.jsontext import loads


class Withholder:
    """A sink, in the caller's format, that keeps back everything from such a call on."""

    def __init__(self, calls: ToolCalls, is_free: Callable[[str], bool], sink: Sink) -> None:
        self._calls, self._is_free, self._sink = calls, is_free, sink
        self.sent: list[bytes] = []
        self.kept: list[bytes] = []
        self.kept_since = 0.0
        """By the monotonic clock."""
        self._has_sent_calls = False

    async def __call__(self, events: bytes) -> None:
        if passing := self.passing(events):
            self.sent.append(passing)
            await self._sink(passing)

    def passing(self, events: bytes) -> bytes:
        """Takes whole events, and returns those that the caller may have now."""
        if self.kept:
            self.kept.append(events)
            return b""
        if not self._may_have_calls(events):
            return events
        split = ServerSentEvents().events(events)
        for at, (_, data) in enumerate(split):
            names = self._calls.begun_in(loads(data)) if self._may_have_calls(data) else []
            if not all(map(self._is_free, names)):
                self.kept, self.kept_since = [event for event, _ in split[at:]], time.monotonic()
                return b"".join([event for event, _ in split[:at]])
            self._has_sent_calls = self._has_sent_calls or bool(names)
        return events

    async def finish(self, events: bytes) -> None:
        """Takes the end of a reply that may be refused. Some servers name a call only in their last event."""
        passing = self.passing(events)
        if not self.kept:
            self.kept = [passing]
        elif passing:
            self.sent.append(passing)
            await self._sink(passing)

    def ending(self, reply: Json, note: str) -> bytes:
        """What the caller gets in place of all that was kept back."""
        events = []
        for _, data in ServerSentEvents().events(b"".join(self.kept)):
            with suppress(ValueError):
                events.append(loads(data))
        return self._calls.ending(events, reply, note, has_calls=self._has_sent_calls)

    def _may_have_calls(self, data: bytes) -> bool:
        return has_any(data, self._calls.marks)

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from broker.executor import Failed, Parked, Result


class RunControl:
    """Ends a stretch of work from outside its adapter. The reason given here beats whatever the adapter returns."""

    def __init__(self) -> None:
        self.result: Failed | Parked | None = None
        self._timeout: asyncio.Timeout | None = None
        self._waiters = 0
        self._paused: tuple[float, float | None] = (0, None)

    def pull(self, result: Failed | Parked, grace_s: float = 0) -> None:
        """The adapter is cancelled after the grace period. An ending overrides a wait, and nothing an ending."""
        if not isinstance(self.result, Failed):
            self.result = result
        if self._timeout and not self._timeout.expired():
            deadline = asyncio.get_running_loop().time() + grace_s
            self._timeout.reschedule(min(deadline, self._timeout.when() or deadline))

    @contextmanager
    def paused(self, on_resume: Callable[[float], None]) -> Iterator[None]:
        """Stops the clock while anything waits. `on_resume` is told for how many seconds it stood."""
        now, timeout = asyncio.get_running_loop().time, self._timeout
        if not self._waiters and timeout and not (self.result or timeout.expired()):
            self._paused = (now(), timeout.when())
            timeout.reschedule(None)
        self._waiters += 1
        try:
            yield
        finally:
            self._waiters -= 1
            since, deadline = self._paused
            if not self._waiters and deadline:
                self._paused = (0, None)
                on_resume(now() - since)
                if self._timeout and not self.result:
                    self._timeout.reschedule(deadline + now() - since)

    async def run(self, work: Callable[[], Awaitable[Result]], seconds: float, on_timeout: Failed) -> Result:
        if self.result or seconds <= 0:
            return self.result or on_timeout
        timeout = asyncio.timeout(seconds)
        try:
            async with timeout:
                self._timeout = timeout
                result = await work()
        except Exception:
            if not (self.result or timeout.expired()):
                raise
            result = on_timeout
        finally:
            self._timeout = None
        return self.result or result

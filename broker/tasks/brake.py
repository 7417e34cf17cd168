import asyncio
from collections.abc import Awaitable, Callable

from broker.executor import Failed, Parked, Result


class Brake:
    """Ends a stretch of work from outside its adapter. The reason given here beats whatever the adapter returns."""

    def __init__(self) -> None:
        self.result: Failed | Parked | None = None
        self._timeout: asyncio.Timeout | None = None

    def pull(self, result: Failed | Parked, grace_s: float = 0) -> None:
        """The adapter is cancelled after the grace period. An ending overrides a wait, and nothing an ending."""
        if not isinstance(self.result, Failed):
            self.result = result
        if self._timeout and not self._timeout.expired():
            deadline = asyncio.get_running_loop().time() + grace_s
            self._timeout.reschedule(min(deadline, self._timeout.when() or deadline))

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

"""Everything that stops a run before its adapter returns: a cancel, a limit, a refusal, a wait or an outage."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, Self

from broker.errors import BrokerError
from broker.executor import Failed, Parked, Result, Stop, StopReason
from broker.identity.pauses import Paused
from broker.ledger.holds import OutOfMoney
from broker.store import StoreUnavailable
from broker.tasks.provider_limits import RateLimited
from broker.tools.gate import ApprovalNeeded
from broker.tools.personal_connectors import ConnectionNeeded
from broker.util import clock
from broker.util.money import to_usd

CANCELLED = Failed("The task was cancelled.", "cancelled")
# An agent that has been refused gets this long to save its session and exit.
EXIT_GRACE_S = 5

_STOP_REASONS: dict[str, StopReason] = {
    "max_cost": "max_cost",
    "max_steps": "max_steps",
    "policy_denied": "denied",
    "task_not_running": "cancelled",
}


def result_of_refusal(error: BrokerError) -> Failed | Parked | None:
    """What a refusal by the meter or the gate means for the task. None if the adapter may deal with it and go on."""
    if error.code in _STOP_REASONS:
        return Failed(error.detail, _STOP_REASONS[error.code])
    if isinstance(error, OutOfMoney):
        return Parked("budget", {"reason": error.detail, "needed_usd": to_usd(error.needed), **error.extra})
    if isinstance(error, RateLimited):
        return Parked("rate_limit", {"reason": error.detail, "until": clock.to_iso(error.until_ms)})
    if isinstance(error, Paused):
        return Parked("pause", {"reason": error.detail, **error.extra})
    return None


class RunControl:
    """Stops one run from outside its adapter. The result given here beats whatever the adapter returns."""

    def __init__(self) -> None:
        self.result: Failed | Parked | None = None
        self.outage: StoreUnavailable | None = None
        """Set if the store failed. The run is then given up like a crash, whatever the adapter made of it."""
        self.held: asyncio.Event | None = None
        """There while the agent is held, and set when it may go on."""
        self._timeout: asyncio.Timeout | None = None
        self._waiters = 0
        self._paused_at = 0.0
        self._paused_deadline: float | None = None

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

    def stop(self, result: Failed | Parked, grace_s: float = 0) -> None:
        """The adapter is cancelled after the grace period. An ending overrides a wait, and nothing an ending."""
        if not isinstance(self.result, Failed):
            self.result = result
        if self._timeout and not self._timeout.expired():
            deadline = asyncio.get_running_loop().time() + grace_s
            self._timeout.reschedule(min(deadline, self._timeout.when() or deadline))

    def stop_if_fatal(self, error: BrokerError) -> Failed | Parked | None:
        """Returns the run's result, if this error gives it one."""
        result = result_of_refusal(error)
        if isinstance(error, StoreUnavailable):
            self.outage, result = error, Failed(error.detail, "interrupted")
        if result:
            self.stop(result, EXIT_GRACE_S)
        return result

    def guarding(self) -> Self:
        """Around each call that an adapter makes. Raises `Stop` if the run is over, or if the call ends it."""
        return self

    def __enter__(self) -> None:
        if self.result:
            raise Stop(self.result)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        match error:
            case None:
                pass
            case Stop():
                self.stop(error.result, EXIT_GRACE_S)
            case ApprovalNeeded():
                self._park(Parked("approval", {"approval_id": error.approval_id}))
            case ConnectionNeeded():
                self._park(Parked("connection", error.detail))
            case BrokerError() if result := self.stop_if_fatal(error):
                raise Stop(result) from None

    def _park(self, parked: Parked) -> NoReturn:
        self.stop(parked, EXIT_GRACE_S)
        raise Stop(parked) from None

    @contextmanager
    def paused(self, on_resume: Callable[[float], None]) -> Iterator[None]:
        """Stops the clock while anything waits. `on_resume` is told for how many seconds it stood."""
        now, timeout = asyncio.get_running_loop().time, self._timeout
        if not self._waiters and timeout and not (self.result or timeout.expired()):
            self._paused_at, self._paused_deadline = now(), timeout.when()
            timeout.reschedule(None)
        self._waiters += 1
        try:
            yield
        finally:
            self._waiters -= 1
            if not self._waiters and (deadline := self._paused_deadline):
                self._paused_deadline = None
                on_resume(seconds := now() - self._paused_at)
                if self._timeout and not self.result:
                    self._timeout.reschedule(deadline + seconds)

    @contextmanager
    def holding(self, on_resume: Callable[[float], None]) -> Iterator[None]:
        """Stops the clock, and keeps the agent's next tool call or its answer waiting. One hold at a time."""
        self.held = released = asyncio.Event()
        try:
            with self.paused(on_resume):
                yield
        finally:
            self.held = None
            released.set()

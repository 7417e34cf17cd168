"""What a refusal, an outage or a pending approval does to the stretch of work that meets it."""

import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeVar

from broker.errors import BrokerError
from broker.executor import Failed, Parked, Stop
from broker.journal import tasks
from broker.store import StoreUnavailable
from broker.tasks.control import RunControl
from broker.tasks.stops import stop_for
from broker.tools.gate import ApprovalNeeded
from broker.tools.tool import ToolContext

T = TypeVar("T")

# An agent that has been refused gets this long to save its session and exit.
EXIT_GRACE_S = 5
# A notice of an approval can be lost.
RECHECK_S = 60


class Guard:
    def __init__(self, context: ToolContext, control: RunControl, *, resumable: bool) -> None:
        self.control = control
        self.outage: StoreUnavailable | None = None
        """Set if the store failed. The stretch is then given up like a crash, whatever the adapter made of it."""
        self._context, self._resumable = context, resumable

    @contextmanager
    def stopping(self) -> Iterator[None]:
        """Turns a refusal that ends or parks the task into `Stop`."""
        if self.control.result:
            raise Stop(self.control.result)
        try:
            yield
        except Stop as stop:
            self.control.pull(stop.result, EXIT_GRACE_S)
            raise
        except ApprovalNeeded as needed:
            parked = Parked("approval", {"approval_id": needed.approval_id})
            self.control.pull(parked, EXIT_GRACE_S)
            raise Stop(parked) from None
        except BrokerError as error:
            if result := self.note(error):
                raise Stop(result) from None
            raise

    def note(self, error: BrokerError) -> Failed | Parked | None:
        result = stop_for(error)
        if isinstance(error, StoreUnavailable):
            self.outage, result = error, Failed(error.detail, "interrupted")
        if result:
            self.control.pull(result, EXIT_GRACE_S)
        return result

    async def patiently(self, ask_gate: Callable[[], Awaitable[T]]) -> T:
        """Keeps a live agent waiting for an approval: a short while if it can resume, or else on the task's clock."""
        context, resumable = self._context, self._resumable
        deadline = time.monotonic() + (context.scope.live.config.approval_grace_s if resumable else math.inf)
        with self.stopping(), context.store.watch(tasks.WOKEN, context.task.id) as woken:
            while True:
                try:
                    return await ask_gate()
                except ApprovalNeeded:
                    if time.monotonic() >= deadline:
                        raise
                with self.control.paused(context.task.skip_time) if resumable else nullcontext():
                    await woken.next(min(deadline - time.monotonic(), RECHECK_S))
                # An approval that is used now would be spent on an agent that is being stopped.
                if self.control.result:
                    raise Stop(self.control.result)

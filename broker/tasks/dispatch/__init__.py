"""A dispatcher has the runner called at least once for every queued task, when its executor has a slot."""

from typing import Protocol

from broker.runtime import Runtime
from broker.store import Db, Row


class Worker(Protocol):
    """What a dispatcher needs of `Runner`."""

    async def work(self, task_id: str, executor: str, *, is_overdue: bool = False) -> bool: ...

    def can_be_run(self, executor: str) -> bool: ...

    def give_up(self, db: Db, seen: Row) -> None: ...


class Dispatcher(Protocol):
    """`embedded` is for one server, and `temporal` for a cluster."""

    async def start(self, worker: Worker) -> None: ...

    def expect(self, task_id: str, executor: str) -> None:
        """Says that the next write will probably queue this task for this executor."""

    def configure(self, runtime: Runtime) -> None:
        """Says that a reload may have changed the executors or their slots."""

    async def drain(self) -> None:
        """Starts no more tasks, and returns once none is running."""

    async def stop(self) -> None:
        """Leaves running tasks as a crash would, for the next start or another node to resume."""

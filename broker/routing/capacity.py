"""How many tasks each executor is running on this node. The dispatcher keeps the count."""

from collections import Counter

from broker.routing.executors import Executor


class Capacity:
    """Says whether an executor has a free slot."""

    def __init__(self) -> None:
        self.running: Counter[str] = Counter()

    def is_full(self, executor: Executor) -> bool:
        return executor.max_running is not None and self.running[executor.name] >= executor.max_running

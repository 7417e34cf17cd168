"""Notices a model that is going round in circles."""

from collections import deque
from collections.abc import Callable

from broker.executor import ToolSpec
from broker_adapters.loop.formats.base import Results, ToolCall

LONGEST_CYCLE = 4
ROUNDS_BEFORE_NOTICE = 3


class Stuck(Exception):
    """The model has gone round again in spite of a notice."""


class Progress:
    def __init__(self, spec: Callable[[ToolCall], ToolSpec | None]) -> None:
        self._spec = spec
        self._steps: deque[int] = deque(maxlen=LONGEST_CYCLE * (ROUNDS_BEFORE_NOTICE + 1))
        self._warned = False

    def review(self, results: Results) -> str | None:
        """Returns a notice for the model, once for each cycle. Raises `Stuck` if it goes round again."""
        counted = [(call, result) for call, result in results if not ((spec := self._spec(call)) and spec.polling)]
        if not counted:
            return None
        step = hash(tuple((call.tool, repr(call.args), result.text) for call, result in counted))
        if self._steps and self._steps[-1] == step and any(result.changed for _, result in counted):
            # The same call can do new work each time, as one that appends to a file does.
            return None
        self._steps.append(step)
        length, rounds = self._cycle()
        if rounds < ROUNDS_BEFORE_NOTICE:
            self._warned = False
            return None
        what = f"called {counted[0][0].tool} the same way" if length == 1 else f"gone through the same {length} steps"
        if rounds > ROUNDS_BEFORE_NOTICE:
            raise Stuck(f"The model has {what} {rounds} times with the same result, in spite of a notice.")
        if self._warned:
            return None
        self._warned = True
        return (
            f"You have {what} {rounds} times, with the same result each time. Do something different, or say what "
            "blocks you. If you repeat it, the task ends as stuck."
        )

    def _cycle(self) -> tuple[int, int]:
        """The length of the cycle that the latest steps repeat most, and how many times they do."""
        best = (1, 1)
        if self._steps.count(self._steps[-1]) < ROUNDS_BEFORE_NOTICE:
            return best
        steps = list(self._steps)
        for length in range(1, LONGEST_CYCLE + 1):
            rounds = 1
            while steps[-length * (rounds + 1) : -length * rounds] == steps[-length:]:
                rounds += 1
            best = max(best, (length, rounds), key=lambda cycle: cycle[1])
        return best

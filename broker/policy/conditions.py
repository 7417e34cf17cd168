"""A rule's condition: CEL, compiled once."""

from collections.abc import Mapping
from typing import Any

from broker import clock

Facts = Mapping[str, Any]


class Condition:
    def __init__(self, text: str) -> None:
        """Raises ValueError if the text is not CEL."""
        import cel  # Slow to import, and many policies have no condition.

        self.text = text
        self._program = cel.compile(text)
        self._names = self._program.variables()

    def holds(self, facts: Facts, *, on_error: bool) -> bool:
        context = {name: facts[name] for name in self._names if name in facts}
        if "now" in self._names and "now" not in facts:
            context["now"] = clock.to_datetime(clock.now_ms())
        try:
            value = self._program.execute(context)
        except Exception:
            return on_error
        return value if isinstance(value, bool) else on_error

from dataclasses import dataclass
from functools import cached_property
from typing import get_args

from broker.policy.conditions import Condition, Facts
from broker.schemas.policy import Action, Effect, RuleView

__all__ = ["ACTIONS", "Effect", "Rule"]

ACTIONS: tuple[str, ...] = get_args(Action)


@dataclass(frozen=True, eq=False)
class Rule:
    """One `p` line of the policy."""

    subject: str
    action: str
    object: str
    effect: Effect
    condition: Condition | None
    place: str
    """File and line."""

    def is_met(self, facts: Facts) -> bool:
        """A broken condition never opens anything."""
        return self.condition is None or self.condition.holds(facts, on_error=self.effect != "allow")

    def view(self) -> RuleView:
        cells = {name: getattr(self, name) for name in ("subject", "action", "object", "effect", "place")}
        return RuleView(**cells, condition=self.condition.text if self.condition else None)

    def __str__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        condition = f", {self.condition.text}" if self.condition else ""
        return f"{self.place}: p, {self.subject}, {self.action}, {self.object}, {self.effect}{condition}"

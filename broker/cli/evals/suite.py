"""A suite's file, and what a case expects of the result and of the path taken."""

from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from broker.config.load import read_yaml
from broker.errors import SetupError, describe
from broker.executor import StopReason
from broker.policy.patterns import matches
from broker.schemas import Incoming, Name
from broker.schemas.tasks import TaskRequest
from broker.util.money import Usd


class Expectations(Incoming):
    """The result itself is judged by the task's own `checks`."""

    stop_reason: StopReason = "done"
    tools_called: list[str] = Field(default_factory=list)
    tools_not_called: list[str] = Field(default_factory=list)
    max_steps: int | None = None
    max_cost_usd: Usd | None = None

    def faults(self, task: dict[str, Any], tools: Sequence[str]) -> list[str]:
        def was_called(pattern: str) -> bool:
            return any(matches(pattern, tool) for tool in tools)

        faults = [f"{name} was not called" for name in self.tools_called if not was_called(name)]
        faults += [f"{name} was called" for name in self.tools_not_called if was_called(name)]
        if task["stop_reason"] != self.stop_reason:
            faults.insert(
                0, f"it ended as {task['stop_reason']}, not {self.stop_reason}. {task['error'] or ''}".strip()
            )
        if self.max_steps is not None and task["steps"] > self.max_steps:
            faults.append(f"it took {task['steps']} steps, over {self.max_steps}")
        if self.max_cost_usd is not None and Decimal(task["cost_usd"]) > self.max_cost_usd:
            faults.append(f"it cost ${task['cost_usd']}, over ${self.max_cost_usd}")
        return faults


class Case(Incoming):
    name: str = Field(min_length=1)
    task: TaskRequest
    expect: Expectations = Expectations()


class Suite(Incoming):
    executors: list[Name] = Field(default_factory=list)
    models: list[Name] = Field(default_factory=list)
    repeats: int = Field(default=1, ge=1, le=1000)
    cases: list[Case] = Field(min_length=1)


def load_suite(path: Path) -> Suite:
    if not path.exists():
        raise SetupError(f"There is no suite {path}. `broker case TASK {path}` starts one from a real task.")
    try:
        suite = Suite.model_validate(read_yaml(path) or {})
    except ValidationError as error:
        raise SetupError(f"{path}: {describe(error)}") from None
    if len({case.name for case in suite.cases}) < len(suite.cases):
        raise SetupError(f"{path}: two cases have the same name. Rename one.")
    return suite

"""Finds a task's candidates, and says why each was chosen or passed over."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from broker.errors import BrokerError, suggest
from broker.meter import Meter
from broker.policy import Decision
from broker.routing.executors import Executor
from broker.scope import Scope


@dataclass(slots=True)
class Candidate:
    executor: Executor
    decisions: list[Decision] = field(default_factory=list)
    refusal: BrokerError | None = None


class Router:
    def __init__(self, meter: Meter, executors: Mapping[str, Executor]) -> None:
        self.executors = executors
        self._meter = meter

    def candidates(self, scope: Scope, kind: str, named: str | None, needs_workspace: bool) -> list[Candidate]:
        return [self.judge(scope, name, needs_workspace) for name in self._names(scope, kind, named)]

    def judge(self, scope: Scope, name: str, needs_workspace: bool) -> Candidate:
        executor = self.executors[name]
        actions = ("run",) if executor.guarantees.gated else ("run", "delegate")
        decisions = [scope.decide(action, f"executor/{name}", executor=executor.facts) for action in actions]
        if model := self._meter.models.get(executor.adapter.model or ""):
            calling = scope.decide("call", f"model/{model.info.name}", executor=executor.facts, model=model.facts)
            if not calling.allowed:
                decisions.append(calling)
        refusal = next((decision.refusal() for decision in decisions if not decision.allowed), None)
        if refusal is None and needs_workspace and not executor.guarantees.workspace:
            detail = f"Executor {name!r} has no workspace, so it cannot take files. Put their text in `input`."
            refusal = BrokerError(422, "workspace_unsupported", detail)
        if refusal is None and executor.problem:
            refusal = BrokerError(503, "executor_unavailable", f"Executor {name!r} is unavailable. {executor.problem}")
        return Candidate(executor, decisions, refusal)

    def least_cost(self, executor: Executor) -> int:
        """What has to be left in a budget for this executor to do anything."""
        model = self._meter.models.get(executor.adapter.model or "")
        return (executor.flat_cost or 0) + (model.least_cost if model else 0)

    def _names(self, scope: Scope, kind: str, named: str | None) -> list[str]:
        if named:
            if named not in self.executors:
                detail = f"There is no executor {named!r}. {suggest(named, self.executors)}"
                raise BrokerError(422, "unknown_executor", detail)
            return [named]
        routes = scope.live.config.routes
        for route in routes:
            if route.kind in (None, kind):
                return route.executors
        if routes or not self.executors:
            raise BrokerError(422, "no_route", f"No route takes kind {kind!r}. Name an executor, or add a route.")
        return list(self.executors)

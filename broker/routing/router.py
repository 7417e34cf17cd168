"""Finds a task's candidates, and says why each was chosen or passed over."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from broker.config.routes import RouteConfig
from broker.errors import BrokerError, suggest
from broker.executor import Json
from broker.policy import Decision
from broker.providers.deployments import Deployment
from broker.routing import ranking
from broker.routing.capacity import Capacity
from broker.routing.executors import Executor
from broker.routing.health import Health
from broker.routing.nodes import Nodes
from broker.scope import CallScope
from broker.store import Store
from broker.tasks.state import Task


@dataclass(slots=True)
class Candidate:
    """An executor that a task could go to, with the model that it would use, or with the reason why not."""

    executor: Executor
    model: Deployment | None
    decisions: list[Decision] = field(default_factory=list)
    refusal: BrokerError | None = None
    reason: str = ""
    """Why it stands where it does."""

    @property
    def least_cost(self) -> int:
        """What has to be left in a budget for it to do anything."""
        return (self.executor.flat_cost or 0) + (self.model.min_cost if self.model else 0)


class Router:
    """Orders the executors for a task, and judges each."""

    def __init__(self, store: Store, nodes: Nodes) -> None:
        self.nodes = nodes
        self.health = Health()
        self.capacity = Capacity()
        self.chance = random.Random()
        self._store = store

    async def candidates(
        self, scope: CallScope, task: Task, named: str | None, needs_workspace: bool, needs_sandbox: str | None
    ) -> list[Candidate]:
        """In the order in which to try them, refused ones included. `needs_sandbox` names what does, if any."""
        candidates = []
        for name, reason in await self._order(scope, task, named):
            candidates.append(candidate := self.judge(scope, task, name, needs_workspace, on_any_node=True))
            candidate.reason = reason
            if needs_sandbox and not candidate.refusal and (problem := self.nodes.sandbox_problem(name)):
                detail = f"{needs_sandbox} needs the sandbox. {problem}"
                candidate.refusal = BrokerError(503, "sandbox_unavailable", detail)
        return sorted(candidates, key=self._setback)

    def judge(
        self, scope: CallScope, task: Task, name: str, needs_workspace: bool, *, on_any_node: bool = False
    ) -> Candidate:
        executor = scope.runtime.executors[name]
        problem = self.nodes.problem(executor) if on_any_node else executor.problem
        actions = ("run",) if executor.guarantees.gated else ("run", "delegate")
        decisions = [scope.decide(action, f"executor/{name}", executor=executor.facts) for action in actions]
        model, calling = self._model(scope, task, executor)
        if calling and not calling.allowed:
            decisions.append(calling)
        refusal = next((decision.refusal() for decision in decisions if not decision.allowed), None)
        refusal = refusal or _unfit(task, executor, model, needs_workspace)
        if problem and not refusal:
            refusal = BrokerError(503, "executor_unavailable", f"Executor {name!r} is unavailable. {problem}")
        return Candidate(executor, model, decisions, refusal)

    def _model(self, scope: CallScope, task: Task, executor: Executor) -> tuple[Deployment | None, Decision | None]:
        """The task's own choice, or else its playbook's where that is allowed, or else the executor's."""
        usual = scope.runtime.models.get(executor.adapter.model or "")
        if usual is None:
            return None, None
        preferred = scope.runtime.models.get(task.spec.model or "")
        for model in (preferred, usual) if preferred else (usual,):
            deployment, calling = scope.decide_model(model.info.name, executor=executor.facts)
            if calling.allowed or task.spec.model_is_required:
                break
        return deployment, calling

    async def _order(self, scope: CallScope, task: Task, named: str | None) -> Sequence[tuple[str, str]]:
        if (model := task.spec.model) and model not in scope.runtime.models:
            raise BrokerError(
                422, "unknown_model", f"There is no model {model!r}. {suggest(model, scope.runtime.models)}"
            )
        if named:
            if named not in scope.runtime.executors:
                detail = f"There is no executor {named!r}. {suggest(named, scope.runtime.executors)}"
                raise BrokerError(422, "unknown_executor", detail)
            return [(named, "The request names it.")]
        routes = scope.runtime.config.routes
        if not routes and scope.runtime.executors:
            return [
                (name, f"It is executor {place} in the config.")
                for place, name in enumerate(scope.runtime.executors, 1)
            ]
        for number, route in enumerate(routes, 1):
            if not _takes(route, task):
                continue
            if route.strategy == "ordered":
                return [(name, f"It is choice {n} of route {number}.") for n, name in enumerate(route.executors, 1)]
            known = await self._store.read(ranking.records, task.kind)
            return [
                (name, f"It ranks {place} by cost per success: {known.get(name, 'not tried yet')}.")
                for place, name in enumerate(ranking.rank(route.executors, known, self.chance), 1)
            ]
        raise BrokerError(422, "no_route", f"No route takes kind {task.kind!r}. Name an executor, or add a route.")

    def _setback(self, candidate: Candidate) -> int:
        name = candidate.executor.name
        if not self.health.is_healthy(name):
            if not self.health.is_probe_due(name):
                candidate.reason += " Its last attempts failed, so it goes last."
                return 2
            candidate.reason += " Its last attempts failed, and it is due for a probe."
        if self.capacity.is_full(candidate.executor):
            candidate.reason += " It has no free slot, so those that have go first."
            return 1
        return 0


def explain(candidates: Sequence[Candidate]) -> list[Json]:
    steps, verdict = [], "chosen"
    for candidate in candidates:
        if refusal := candidate.refusal:
            steps.append({"executor": candidate.executor.name, "verdict": "passed_over", "reason": refusal.detail})
        else:
            steps.append({"executor": candidate.executor.name, "verdict": verdict, "reason": candidate.reason})
            verdict = "fallback"
    return steps


def _takes(route: RouteConfig, task: Task) -> bool:
    has_data = not route.data or any(a.lower() == b.lower() for a in route.data for b in task.state.data)
    return route.kind in (None, task.kind) and route.labels.items() <= task.spec.labels.items() and has_data


def _unfit(task: Task, executor: Executor, model: Deployment | None, needs_workspace: bool) -> BrokerError | None:
    name, spec = f"Executor {executor.name!r}", task.spec
    if needs_workspace and not executor.guarantees.workspace:
        detail = f"{name} has no workspace, so it cannot take files. Put their text in `input`."
        return BrokerError(422, "workspace_unsupported", detail)
    if spec.tool_lists and not executor.guarantees.gated:
        return BrokerError(
            422, "gate_needed", f"{name} is not gated, so it cannot keep to the task's `tools` or `mode`."
        )
    if spec.model_is_required and (model is None or model.info.name != spec.model):
        return BrokerError(422, "model_unsupported", f"{name} cannot work with model {spec.model!r}.")
    return None

"""Whether this node of a cluster takes a task that Temporal offers it, or leaves it for another node or for later."""

from collections.abc import Sequence

from broker.journal import tasks
from broker.policy.context import NO_EXECUTOR
from broker.routing.nodes import Node
from broker.routing.router import Router
from broker.runtime import RuntimeRef
from broker.scope import CallScope
from broker.store import Db, Row
from broker.tasks import drafting
from broker.tasks.state import Task
from broker.util import clock

CATCH_UP_MS = 60_000
"""How long a new policy or connector gets to reach every node."""


class NotHere(Exception):
    """This node leaves the task as it is. The text says why."""


def check(db: Db, router: Router, runtime_ref: RuntimeRef, row: Row, *, is_overdue: bool) -> None:
    """Raises `NotHere`. Once a task is overdue, other nodes' configs are no more reason to keep it waiting."""
    nodes, task = router.nodes, tasks.from_row(row)
    own, others = nodes.profile, nodes.others(db)
    alive = [node for node in others if nodes.may_be_alive(node)]
    if row["status"] == "running" and any(node.id == row["node"] for node in alive):
        raise NotHere("Another node is still working on it.")
    if row["cancelling"] or task.state.phase == "damaged":
        return
    capable = [node.profile for node in others if node.profile.runs(task.executor)]
    if not own.runs(task.executor) and any(node.profile.runs(task.executor) for node in alive):
        raise NotHere("Only other nodes can run its executor.")
    is_worse_equipped = own.sandbox_problem and any(not profile.sandbox_problem for profile in capable)
    if is_worse_equipped and drafting.needs_sandbox(runtime_ref.current.config, tasks.submitted(db, task.id)):
        raise NotHere("Only other nodes have a sandbox.")
    if own.image_problem and any(not profile.image_problem for profile in capable):
        name = tasks.submitted(db, task.id).get("workspace", {}).get("environment")
        if (environment := runtime_ref.current.config.environments.get(name)) and environment.image:
            raise NotHere("Only other nodes can run its image.")
    if is_overdue or all(node.profile.config_version == own.config_version for node in alive):
        return
    if task.spec.tools_version != own.tools_version and _is_spreading(task.spec.tools_version, alive):
        raise NotHere("It was admitted under a policy or with connectors that this node does not have yet.")
    if not _would_start(db, router, CallScope.of_task(runtime_ref, task), task):
        raise NotHere("This node's config would fail it, and another node's differs.")


def _is_spreading(tools_version: str, alive: Sequence[Node]) -> bool:
    """Which tools a task will want shows only as it runs, so it keeps to nodes that have the same, for a while."""
    since = [node.profile.tools_since_ms for node in alive if node.profile.tools_version == tools_version]
    return bool(since) and clock.now_ms() - min(since) < CATCH_UP_MS


def _would_start(db: Db, router: Router, scope: CallScope, task: Task) -> bool:
    runtime = scope.runtime
    environment = tasks.submitted(db, task.id).get("workspace", {}).get("environment")
    if task.executor not in runtime.executors or (environment and environment not in runtime.config.environments):
        return False
    if any(model and model not in runtime.models for model in (task.spec.model, task.state.model)):
        return False
    scope.read_budget_in(db)
    submitting = scope.decide("submit", f"kind/{task.kind}", executor=NO_EXECUTOR)
    if task.state.phase == "approval" and submitting.effect == "deny":
        return False
    return router.judge(scope, task, task.executor, needs_workspace=False).refusal is None

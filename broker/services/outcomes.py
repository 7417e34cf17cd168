"""What works and what it costs: the outcomes report, feedback, playbooks, executors and route previews."""

import asyncio
from dataclasses import asdict
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import orjson

from broker.errors import BrokerError, suggest
from broker.events import FeedbackGiven
from broker.identity import Caller
from broker.journal import tasks
from broker.policy import Actor
from broker.routing import health, outcomes
from broker.routing.executors import Executor
from broker.routing.probes import Probes
from broker.routing.router import Router
from broker.runtime import RuntimeRef
from broker.schemas import Page
from broker.schemas.books import FIRST_DAY, LAST_DAY
from broker.schemas.operations import ScheduleView
from broker.schemas.outcomes import ExecutorView, Feedback, OutcomeQuery, OutcomeRow, RoutePreview, RouteStep
from broker.schemas.playbooks import PlaybookView
from broker.schemas.tasks import TaskRequest, TaskView
from broker.services.authority import Authority
from broker.services.tasks import Tasks
from broker.store import Db, Row, Store
from broker.tasks import schedules
from broker.tasks.admission import Admission
from broker.util import clock
from broker.util.money import to_usd
from broker.util.redaction import refuse_secrets

MIN_ATTEMPTS_TO_RANK = 5


class Outcomes:
    """Reports on how work has gone, and on where it would go."""

    def __init__(
        self,
        store: Store,
        runtime_ref: RuntimeRef,
        router: Router,
        admission: Admission,
        authority: Authority,
        tasks: Tasks,
    ) -> None:
        self._store, self._runtime_ref, self._router = store, runtime_ref, router
        self._admission, self._authority, self._tasks = admission, authority, tasks
        self._probes = Probes()

    async def report(self, caller: Caller, query: OutcomeQuery) -> Page[OutcomeRow]:
        by = list(dict.fromkeys(name.strip() for name in query.by.split(",")))
        for name in set(by) - set(outcomes.DIMENSIONS):
            detail = f"by: outcomes cannot be split by {name!r}. {suggest(name, outcomes.DIMENSIONS)}"
            raise BrokerError(422, "invalid_request", detail)
        where = await self._authority.visible(caller, "spend")
        span = _ms(query.start or FIRST_DAY), _ms(query.end or LAST_DAY)
        if span[1] <= span[0]:
            detail = "to: it must be after `from`. It is not included, so for one day give the next day."
            raise BrokerError(422, "invalid_request", detail)
        rows = await self._store.report(outcomes.report, where.add("kind = ?", query.kind), by, *span)
        items = [_outcome_row(row, by) for row in rows]
        if ("kind" in by or query.kind) and by != ["kind"]:
            _mark_cheapest(items)
        return Page(items=items)

    async def give_feedback(self, caller: Caller, task_id: str, feedback: Feedback) -> TaskView:
        """It stands beside the outcome and never changes it. The latest counts."""
        await self._tasks.steerable(caller, task_id)
        refuse_secrets(feedback.model_dump())
        await self._store.write(_record_feedback, task_id, caller.principal, feedback)
        return await self._tasks.get(caller, task_id)

    async def preview(self, caller: Caller, request: TaskRequest) -> RoutePreview:
        task = await self._admission.preview(caller, request)
        this_month = clock.to_datetime(clock.now_ms()).date().replace(day=1)
        since = (this_month - timedelta(1)).replace(day=1)
        recent = OutcomeQuery.model_validate({"by": "executor", "kind": task.kind, "from": since})
        past = (await self.report(caller, recent)).items
        chosen = task.spec.executors[:1]
        typical = (row.mean_cost_usd for row in past if row.model_dump()["executor"] in chosen)
        return RoutePreview(
            route=[RouteStep(**step) for step in task.spec.route],
            needs_approval=task.state.phase == "approval",
            typical_cost_usd=next(typical, None),
        )

    def playbooks(self, caller: Caller) -> list[PlaybookView]:
        """Those that the caller might submit. A check's own files stay hidden, as they do from agents."""
        return [
            playbook.model_copy(update={"checks": [c.model_copy(update={"files": {}}) for c in playbook.checks]})
            for kind, playbook in self._runtime_ref.current.playbooks.items()
            if self._could(caller, "submit", f"kind/{kind}")
        ]

    def executors(self, caller: Caller) -> list[ExecutorView]:
        """Those that the caller might run. Their settings may hold secrets, and are never shown."""
        executors = self._runtime_ref.current.executors.values()
        return [self._executor_view(e) for e in executors if self._could(caller, "run", f"executor/{e.name}")]

    async def executor_health(self, caller: Caller) -> list[ExecutorView]:
        """The same with their latest failures or, with `admin tasks`, all of them with the reasons."""
        sees_all = self._authority.decide(caller, "admin", "tasks").allowed
        everyone = self._runtime_ref.current.executors.values()
        views = [self._executor_view(executor) for executor in everyone] if sees_all else self.executors(caller)
        runtime, nodes = self._runtime_ref.current, self._router.nodes
        # What a node that does not run an executor can reach says nothing of it.
        here = [view for view in views if nodes.profile.runs(view.name) or not (nodes.is_cluster or view.problem)]
        probes = [self._probes.of(runtime.config, runtime.executors[view.name]) for view in here]
        for view, probe in zip(here, await asyncio.gather(*probes), strict=True):
            if probe.fault:
                view.health, view.problem, view.problem_seen_at = "unhealthy", probe.fault, clock.to_iso(probe.at_ms)
        failing, worked_ms = await self._store.read(lambda db: (health.failing(db), health.last_worked_ms(db)))
        for view in views:
            if view.name in worked_ms:
                view.last_worked_at = clock.to_iso(worked_ms[view.name])
            if row := failing.get(view.name):
                view.failures, view.last_failed_at = row["failures"], clock.to_iso(row["at_ms"])
                if sees_all:
                    view.last_error, view.last_failed_task_id = row["error"] or None, row["task_id"]
            if view.health == "unknown" and view.failures:
                view.health = "unhealthy" if view.failures >= health.FAILURES_TO_OPEN else "failing"
            elif view.health == "unknown" and view.last_worked_at:
                view.health = "healthy"
        return views

    async def schedules(self, caller: Caller) -> list[ScheduleView]:
        sees_all = self._authority.decide(caller, "admin", "tasks").allowed
        listed = await self._store.report(schedules.listing, self._runtime_ref)
        return [schedule for schedule in listed if sees_all or schedule.principal == caller.principal]

    def _could(self, caller: Caller, action: str, object: str) -> bool:
        return self._runtime_ref.current.policy.could_allow(Actor(caller.principal, caller.groups), action, object)

    def _executor_view(self, executor: Executor) -> ExecutorView:
        is_healthy = self._router.health.is_healthy(executor.name)
        problem = self._router.nodes.problem(executor)
        return ExecutorView(
            name=executor.name,
            adapter=executor.adapter_name,
            model=executor.adapter.model,
            cost_usd=None if executor.flat_cost is None else to_usd(executor.flat_cost),
            guarantees=asdict(executor.guarantees),
            health="unavailable" if problem else "unknown" if is_healthy else "unhealthy",
            problem=problem,
            problem_seen_at=clock.to_iso(self._runtime_ref.current.loaded_ms) if problem else None,
            running=self._router.capacity.running[executor.name],
            max_running=executor.max_running,
        )


def _record_feedback(db: Db, task_id: str, by: str, feedback: Feedback) -> None:
    row = tasks.find(db, task_id)
    if row is None or not row["ended_ms"]:
        raise BrokerError(409, "task_not_ended", "Give feedback once the task has ended.")
    amounts = {"feedback_accepted": 0, "feedback_refused": 0}
    amounts["feedback_accepted" if feedback.accepted else "feedback_refused"] += 1
    if row["feedback"]:
        amounts["feedback_accepted" if orjson.loads(row["feedback"])["accepted"] else "feedback_refused"] -= 1
    outcomes.add(db, tasks.from_row(row), row["ended_ms"], amounts)
    tasks.annotate(db, task_id, FeedbackGiven(feedback.accepted, feedback.label, feedback.comment, by))
    tasks.set_feedback(db, task_id, {"accepted": feedback.accepted, "label": feedback.label, "by": by})


def _mark_cheapest(rows: list[OutcomeRow]) -> None:
    """One lucky attempt says too little, so a row needs a few."""
    best: dict[object, OutcomeRow] = {}
    tried = (row for row in rows if row.attempts >= MIN_ATTEMPTS_TO_RANK and row.cost_per_success_usd)
    for row in sorted(tried, key=lambda row: (Decimal(row.cost_per_success_usd or 0), -(row.success_rate or 0))):
        best.setdefault((row.model_extra or {}).get("kind"), row).cheapest = True


def _ms(day: date) -> int:
    return clock.to_ms(datetime.combine(min(max(day, FIRST_DAY), LAST_DAY), time(), UTC))


def _outcome_row(row: Row, by: list[str]) -> OutcomeRow:
    def cost_for_each(count: int) -> str | None:
        return to_usd(row["cost"] // count) if count else None

    attempts, successes = row["attempts"], row["verified"] + row["unverified"]
    counts = ("attempts", "verified", "unverified", "rejected", "feedback_accepted", "feedback_refused")
    return OutcomeRow(
        **{name: row[name] or None for name in by},
        **{name: row[name] for name in counts},
        success_rate=round(successes / attempts, 4) if attempts else None,
        cost_usd=to_usd(row["cost"]),
        estimated_usd=to_usd(row["estimated"]),
        failed_cost_usd=to_usd(row["failed_cost"]),
        mean_cost_usd=cost_for_each(attempts),
        cost_per_success_usd=cost_for_each(successes),
        cost_per_verified_usd=cost_for_each(row["verified"]),
        pull_requests=row["opened"],
        merged=row["merged"],
        closed=row["closed"],
        cost_per_merged_usd=to_usd(row["delivery_cost"] // row["merged"]) if row["merged"] else None,
        mean_duration_s=round(row["duration_ms"] / attempts / 1000, 3) if attempts else None,
    )

"""The one way in for every API: policy, route and budget, then a durable task."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace
from opentelemetry.trace import SpanKind

from broker import outbound
from broker.errors import BrokerError
from broker.events import TaskFollowed
from broker.executor import Json
from broker.identity import Caller, keys, people, rates
from broker.journal import archives, tasks, threads, workload
from broker.journal.writer import TaskWriter
from broker.ledger import audit, holds, stops
from broker.policy import Decision, Denied
from broker.routing.router import Candidate, Router, explain
from broker.runtime import RuntimeRef
from broker.schemas.tasks import TaskRequest
from broker.scope import CallScope
from broker.store import Db, Store, StoreUnavailable
from broker.tasks import checks, children, drafting, follow_ups
from broker.tasks.delivery import destination
from broker.tasks.dispatch import Dispatcher
from broker.tasks.state import Task
from broker.telemetry import traces
from broker.util import clock
from broker.util.jsontext import encode
from broker.workspaces import environments

RECOUNT_S = 1.0


@dataclass(slots=True)
class Plan:
    """A task that policy and routing have judged, and that is not yet stored."""

    scope: CallScope
    task: Task
    payload: Json
    submitting: list[Decision]
    candidates: list[Candidate]

    def settle_route(self, db: Db) -> None:
        """Passes over what the budgets cannot pay for."""
        budgets, spec = self.scope.budgets(clock.now_ms()), self.task.spec
        for candidate in self.candidates:
            candidate.refusal = candidate.refusal or holds.shortfall(db, budgets, candidate.least_cost)
        spec.executors = [candidate.executor.name for candidate in self.candidates if candidate.refusal is None]
        spec.route = explain(self.candidates)


class Admission:
    """Decides whether a request becomes a task, and stores it if so."""

    def __init__(self, store: Store, runtime_ref: RuntimeRef, router: Router, dispatcher: Dispatcher) -> None:
        self.intake = Intake(runtime_ref)
        self._store, self._runtime_ref, self._router, self._dispatcher = store, runtime_ref, router, dispatcher

    async def submit(
        self,
        caller: Caller,
        request: TaskRequest,
        *,
        idempotency_key: str | None = None,
        trace_headers: Mapping[str, str] | None = None,
        parent: TaskWriter | None = None,
        origin: Json | None = None,
        upload: archives.Upload | None = None,
    ) -> str:
        """Returns the task's id once it is durable. Raises `BrokerError`.

        `origin` says where it was asked for. The outbox tells its `target` of each wait, each resumption and the end.
        `upload` is the archive, if an API has left it on disk.
        """
        payload = request.model_dump(mode="json", exclude_defaults=True) | ({"origin": origin} if origin else {})
        archive = None
        if request.workspace and (given := request.workspace.archive):
            archive = upload if upload and upload.marker == given else archives.Upload.of(given)
        identify = partial(_Idempotency, caller.principal, idempotency_key, payload, archive)
        key = await asyncio.to_thread(identify) if archive else identify()
        if archive:
            payload["workspace"]["archive"] = archives.stand_in(archive)
        if idempotency_key and (earlier := await self._store.read(key.earlier_task)):
            return earlier
        trace = traces.from_headers(trace_headers or {})
        with traces.span(f"submit {request.kind}", trace, SpanKind.SERVER, {}) as span:
            try:
                plan = await self._plan(caller, request, payload, parent)
            except Denied as denied:
                await self._store.write(audit.record_decisions, "", denied.decision)
                raise
            spec = plan.task.spec
            spec.trace, spec.trace_id = traces.to_headers(traces.inside(span)), traces.trace_id(span)
            span.set_attribute("gen_ai.conversation.id", plan.task.id)
            if archive:
                await archives.upload(self._store, plan.task.id, archive)
            if likely := next((candidate for candidate in plan.candidates if not candidate.refusal), None):
                self._dispatcher.expect(plan.task.id, likely.executor.name)
            result: str | BrokerError
            try:
                result = await self._store.write(self._accept, plan, key, parent)
            except StoreUnavailable:
                # The task may have been stored all the same. If not, its archive is removed when it is due.
                raise
            except BrokerError as refusal:
                result = refusal
            if archive and result != plan.task.id:
                await self._store.write(archives.let_go, plan.task.id)
                await archives.remove_loose(self._store)
            if isinstance(result, BrokerError):
                raise result
            if result == plan.task.id:
                self._router.health.chosen(plan.task.executor)
            return result

    async def submit_child(self, parent: TaskWriter, key: str, asked: Json, trace_headers: Mapping[str, str]) -> str:
        """Once for each key, with the parent's authority."""
        task = parent.task
        return await self.submit(
            Caller(task.principal, tuple(task.spec.groups)),
            children.request_for(task, asked),
            idempotency_key=f"{task.id}/{key}",
            trace_headers=trace_headers,
            parent=parent,
        )

    async def preview(self, caller: Caller, request: TaskRequest) -> Task:
        """The task that the request would make, with its route. Nothing runs, and nothing is recorded."""
        payload = request.model_dump(mode="json", exclude_defaults=True)
        if request.workspace and request.workspace.archive:
            payload["workspace"]["archive"] = archives.stand_in(archives.Upload.of(request.workspace.archive))
        plan = await self._plan(caller, request, payload, None)
        await self._store.read(plan.settle_route)
        return plan.task

    async def _plan(self, caller: Caller, request: TaskRequest, payload: Json, parent: TaskWriter | None) -> Plan:
        asking = CallScope.of_caller(self._runtime_ref, caller, request.team, request.on_behalf_of or "")
        task = drafting.draft(asking, request, payload)
        if request.checks and (fault := await checks.find_fault_in_turn(request.checks)):
            raise BrokerError(422, "invalid_check", fault)
        if task.spec.on_behalf_of.startswith(people.PREFIX):
            oidc = asking.runtime.config.oidc
            task.spec.person_groups = await self._store.read(people.groups_of, task.spec.on_behalf_of, oidc)
        if parent:
            children.adopt(task, parent)
        if request.follows:
            await self._store.report(follow_ups.inherit, asking.runtime, task, request, payload)
        scope = CallScope.of_task(self._runtime_ref, task)
        await scope.read_budget(self._store)
        submitting = _permissions(scope, request)
        if denial := next((decision for decision in submitting if decision.effect == "deny"), None):
            raise denial.refusal()
        if payload.get("deliver") == "pull_request":
            await self._plan_delivery(scope, task, payload)
        if any(decision.effect == "ask" for decision in submitting):
            task.state = replace(task.state, phase="approval")
        needs_sandbox = None
        if needs_workspace := drafting.needs_workspace(payload):
            await environments.check_request(scope, request)
            needs_sandbox = drafting.needs_sandbox(scope.runtime.config, payload)
        if self._router.nodes.is_cluster:
            task.spec.tools_version = self._router.nodes.profile.tools_version
        candidates = await self._router.candidates(scope, task, request.executor, needs_workspace, needs_sandbox)
        return Plan(scope, task, payload, submitting, candidates)

    async def _plan_delivery(self, scope: CallScope, task: Task, payload: Json) -> None:
        """Refuses now what could never be delivered. Policy is asked again once the change is known."""
        to, task.spec.delivers = destination.settle(scope, payload), True
        await self._store.read(destination.require_open, to.id)
        destination.require_possible(scope, to)

    def _accept(self, db: Db, plan: Plan, key: "_Idempotency", parent: TaskWriter | None) -> str | BrokerError:
        """Returns a refusal instead of raising it, so that its decisions stay on record."""
        if earlier := key.earlier_task(db):
            return earlier
        # Children belong to work that has been accepted.
        if parent is None:
            self.intake.admit(db)
        plan.settle_route(db)
        task, candidates = plan.task, plan.candidates
        decisions = [*plan.submitting, *(decision for candidate in candidates for decision in candidate.decisions)]
        audit.record_decisions(db, task.id if task.spec.executors else "", *decisions)
        if not task.spec.executors:
            # A caller can act on a lack of money or of a program sooner than on a route that is not for them.
            refusal = min((c.refusal for c in candidates if c.refusal), key=lambda refusal: refusal.status == 403)
            if isinstance(refusal, holds.OutOfMoney):
                stops.record(db, refusal, plan.scope.row("model", "estimated")._replace(task_id=""))
            return refusal
        if self._runtime_ref.current.config.rate_limits:
            rates.take(db, plan.scope.allowances("tasks_per_minute"))
            rates.occupy(db, plan.scope.allowances("concurrent_tasks"), task.id)
        if parent:
            children.record_birth(db, task, parent)
        if "archive" in plan.payload.get("workspace", ()):
            archives.keep(db, task.id)
        task.executor = task.spec.executors[0]
        tasks.create(db, task, plan.payload, key.key, key.request_hash)
        if earlier := plan.payload.get("follows"):
            tasks.annotate(db, earlier, TaskFollowed(task.id))
            threads.add(db, task.id, earlier)
        return task.id


class _Idempotency:
    """A caller's Idempotency-Key, with a hash of the request that it came with."""

    def __init__(self, principal: str, key: str | None, payload: Json, archive: archives.Upload | None) -> None:
        if key is not None and not (0 < len(key) <= 255 and key.isprintable()):
            raise BrokerError(422, "invalid_request", "Idempotency-Key must have 1 to 255 printable characters.")
        self.principal, self.key = principal, key
        self.request_hash = key and archives.digest(encode(payload, sort_keys=True), archive)

    def earlier_task(self, db: Db) -> str | None:
        row = tasks.by_idempotency_key(db, self.principal, self.key) if self.key else None
        if row and row["request_hash"] != self.request_hash:
            detail = "This Idempotency-Key was used with a different request. Use a new key for new work."
            raise BrokerError(422, "idempotency_key_reused", detail)
        return row["id"] if row else None


class Intake:
    """Back-pressure: a node that is stopping, or whose queue is full, takes no new task."""

    def __init__(self, runtime_ref: RuntimeRef) -> None:
        self.draining = False
        self._runtime_ref = runtime_ref
        self._queued, self._recount_at, self._is_full = 0, 0.0, False

    def require_open(self) -> None:
        if self.draining:
            raise BrokerError(503, "draining", "This node is stopping. Try again.", retry_after_s=1)

    def admit(self, db: Db) -> None:
        """Counting takes as long as the queue is, so between counts every new task is taken to be still queued."""
        self.require_open()
        most = self._runtime_ref.current.config.max_queued_tasks
        if time.monotonic() >= self._recount_at or (self._queued >= most and not self._is_full):
            self._queued = workload.count_queued(db)
            self._recount_at, self._is_full = time.monotonic() + RECOUNT_S, self._queued >= most
        if self._queued >= most:
            detail = f"{most} tasks are queued. Try again later, or have an admin add nodes or raise max_queued_tasks."
            raise BrokerError(503, "queue_full", detail, retry_after_s=5)
        self._queued += 1


def _permissions(scope: CallScope, request: TaskRequest) -> list[Decision]:
    """What a request needs from policy before it is routed."""
    decisions = []
    if person := scope.actor.on_behalf_of:
        is_signed_in = person.startswith(people.PREFIX) and " " not in person and person != people.PREFIX
        if not (is_signed_in or keys.is_principal(person)):
            detail = f"on_behalf_of: {person!r} is not a principal. Name a person or an app, and not a role."
            raise BrokerError(422, "invalid_principal", detail)
        alone = replace(scope, actor=scope.actor._replace(on_behalf_of=""))
        decisions.append(alone.decide("impersonate", person))
    decisions.append(scope.decide("submit", f"kind/{request.kind}"))
    if request.webhook:
        url = outbound.parse_url(request.webhook)
        decisions.append(outbound.judge_name(scope, url.raw_host or "", url.port or 0))
    return decisions

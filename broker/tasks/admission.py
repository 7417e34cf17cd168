"""The one way in for every door: policy, route and budget, then a durable task."""

import hashlib
from collections.abc import Mapping

import orjson
from opentelemetry.trace import SpanKind

from broker import clock
from broker.config import Config
from broker.config.limits import Limits
from broker.errors import BrokerError
from broker.executor import Json
from broker.identity import Caller, rates
from broker.ids import new_id
from broker.journal import tasks
from broker.journal.tasks import Progress, Task, Terms
from broker.ledger import audit, holds
from broker.live import Live
from broker.money import to_nano
from broker.policy import Decision
from broker.redaction import redact
from broker.routing.router import Candidate, Router
from broker.scope import Scope
from broker.shapes.tasks import TaskRequest
from broker.store import Db, Store
from broker.tasks import workspaces
from broker.tasks.permissions import permissions
from broker.telemetry import traces


class Admission:
    def __init__(self, store: Store, live: Live, router: Router) -> None:
        self._store = store
        self._live = live
        self._router = router

    async def submit(
        self,
        caller: Caller,
        request: TaskRequest,
        *,
        idempotency_key: str | None = None,
        trace_headers: Mapping[str, str] | None = None,
    ) -> str:
        """Returns the task's id once it is durable. Raises `BrokerError`."""
        payload = request.model_dump(mode="json", exclude_defaults=True)
        key = _Idempotency(caller.principal, idempotency_key, payload)
        if idempotency_key and (earlier := await self._store.read(key.earlier_task)):
            return earlier
        parent = traces.from_headers(trace_headers or {})
        with traces.span(f"submit {request.kind}", parent, SpanKind.SERVER, {}) as span:
            scope = Scope.of_caller(self._live, caller, request.team, request.on_behalf_of or "")
            task = _new_task(scope, request, traces.to_headers(traces.inside(span)), traces.trace_id(span))
            scope = Scope.of_task(self._live, task)
            span.set_attribute("gen_ai.conversation.id", task.id)

            submitting = permissions(scope, request)
            if denial := next((decision for decision in submitting if decision.effect == "deny"), None):
                await self._store.write(audit.record_decisions, "", denial)
                raise denial.refusal()
            task.progress.needs_approval = any(decision.effect == "ask" for decision in submitting)
            if needs_workspace := bool(request.files or request.workspace):
                await workspaces.check_request(self._store, scope, request)
            candidates = self._router.candidates(scope, request.kind, request.executor, needs_workspace)
            result = await self._store.write(self._accept, scope, task, payload, key, submitting, candidates)
            if isinstance(result, BrokerError):
                raise result
            return result

    def _accept(
        self,
        db: Db,
        scope: Scope,
        task: Task,
        payload: Json,
        key: "_Idempotency",
        submitting: list[Decision],
        candidates: list[Candidate],
    ) -> str | BrokerError:
        """Returns a refusal instead of raising it, so that its decisions stay on record."""
        if earlier := key.earlier_task(db):
            return earlier
        budgets = scope.budgets(clock.now_ms())
        for candidate in candidates:
            if candidate.refusal is None:
                candidate.refusal = holds.shortfall(db, budgets, self._router.least_cost(candidate.executor))
        task.terms.executors = [candidate.executor.name for candidate in candidates if candidate.refusal is None]
        decisions = [*submitting, *(decision for candidate in candidates for decision in candidate.decisions)]
        audit.record_decisions(db, task.id if task.terms.executors else "", *decisions)
        if not task.terms.executors:
            # A caller can act on a lack of money or of a program sooner than on a route that is not for them.
            return min((c.refusal for c in candidates if c.refusal), key=lambda refusal: refusal.status == 403)
        if self._live.config.rate_limits:
            rates.take(db, scope.allowances("tasks_per_minute"))
            rates.occupy(db, scope.allowances("concurrent_tasks"), task.id)
        task.executor = task.terms.executors[0]
        tasks.create(db, task, payload, key.key, key.request_hash)
        return task.id


class _Idempotency:
    def __init__(self, principal: str, key: str | None, payload: Json) -> None:
        if key is not None and not (0 < len(key) <= 255 and key.isprintable()):
            raise BrokerError(422, "invalid_request", "Idempotency-Key must have 1 to 255 printable characters.")
        self.principal, self.key = principal, key
        self.request_hash = key and hashlib.sha256(orjson.dumps(payload, option=orjson.OPT_SORT_KEYS)).hexdigest()

    def earlier_task(self, db: Db) -> str | None:
        sql = "SELECT id, request_hash FROM tasks WHERE principal = ? AND idempotency_key = ?"
        row = db.one(sql, self.principal, self.key) if self.key else None
        if row and row["request_hash"] != self.request_hash:
            detail = "This Idempotency-Key was used with a different request. Use a new key for new work."
            raise BrokerError(422, "idempotency_key_reused", detail)
        return row["id"] if row else None


def _new_task(scope: Scope, request: TaskRequest, trace: dict[str, str], trace_id: str) -> Task:
    actor, limits = scope.actor, _limits(scope.live.config, request)
    terms = Terms(
        groups=list(actor.groups),
        labels={key: redact(value) for key, value in request.labels.items()},
        max_cost=to_nano(limits.max_cost_usd),
        max_steps=limits.max_steps,
        timeout_s=limits.timeout_s,
        executors=[],
        trace=trace,
        trace_id=trace_id,
        on_behalf_of=actor.on_behalf_of,
        has_webhook=bool(request.webhook),
    )
    data = sorted({*request.data, *scope.live.policy.data_classes(actor)})
    return Task(new_id("task"), actor.principal, actor.team, request.kind, "", terms, Progress(data=data))


def _limits(config: Config, request: TaskRequest) -> Limits:
    asked = request.limits.model_dump(exclude_none=True)
    for name, value in asked.items():
        if value > (ceiling := getattr(config.max_limits, name)):
            detail = f"limits.{name} may be {ceiling} at most. Lower it, or have an admin raise max_limits.{name}."
            raise BrokerError(422, "limit_too_high", detail)
    return config.limits.model_copy(update=asked) if asked else config.limits

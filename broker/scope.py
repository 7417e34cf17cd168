"""Whom a model call or a tool call is for: whose authority it uses, who pays, and where it is recorded."""

from collections.abc import Callable, Mapping, Sequence
from itertools import starmap
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace
from opentelemetry.context import Context

from broker.errors import BrokerError
from broker.executor import Json
from broker.identity import Caller, rates
from broker.identity.pauses import Paused
from broker.journal.conversation import Conversations
from broker.journal.writer import TaskWriter
from broker.ledger import budget_use
from broker.ledger.budgets import Account, task_account
from broker.ledger.rows import Basis, LedgerRow, RowType
from broker.ledger.sessions import Session
from broker.policy import Actor, Decision
from broker.policy.context import NO_EXECUTOR
from broker.policy.roles import TEAM
from broker.providers.deployments import Deployment
from broker.runtime import Runtime, RuntimeRef
from broker.store import Db, Store
from broker.tasks.state import Task
from broker.util import clock
from broker.util.jsontext import dumps
from broker.util.money import NANO


class CallScope(Struct):
    """The principal, team and task behind a call. It answers for them what policy and budgets say."""

    runtime_ref: RuntimeRef
    actor: Actor
    labels: dict[str, str] = field(default_factory=dict)
    trace: Context = field(default_factory=Context)
    task: Task | None = None
    """None for a call that an app makes with its own key."""
    writer: TaskWriter | None = None
    """Set while this node owns the task."""
    executor_facts: Json = field(default_factory=dict)
    conversations: Conversations = field(default_factory=Conversations)
    budget_used: float | None = None
    """From the latest `read_budget`. Without it, a condition on `budget` fails, which never opens anything."""
    session: Session | None = None
    data: Mapping[str, str] | None = None
    """Data classes that a header has declared or a detector has found, each with what was found."""
    on_reply: "Callable[[CallScope, Json], None] | None" = None
    """Gets a whole reply just before it is settled, so that what it writes shares that commit. It must not raise."""
    has_own_skills: bool = False
    """The task's workspace has skills, so it is offered `load_skill`."""

    @classmethod
    def of_caller(
        cls, runtime_ref: RuntimeRef, caller: Caller, team: str | None = None, on_behalf_of: str = ""
    ) -> "CallScope":
        """For work that costs money, which belongs to exactly one of the caller's teams, if it has any."""
        teams = runtime_ref.current.policy.standing(Actor(caller.principal, caller.groups)).teams
        if team is None and caller.team in teams:
            team = caller.team
        if team is None and len(teams) > 1:
            fix = "Name one as `team` or, for /llm and /mcp, in the header Broker-Team."
            detail = f"{caller.principal} is in several teams ({', '.join(teams)}). {fix}"
            raise BrokerError(422, "team_required", detail)
        team = team.removeprefix(TEAM) if team is not None else teams[0] if teams else None
        if team is not None and team not in teams:
            raise BrokerError(403, "not_in_team", f"{caller.principal} is not in team {team!r}.")
        return cls(runtime_ref, Actor(caller.principal, caller.groups, team or "", on_behalf_of))

    @classmethod
    def of_task(cls, runtime_ref: RuntimeRef, task: Task, writer: TaskWriter | None = None) -> "CallScope":
        spec = task.spec
        groups, person_groups = tuple(spec.groups), tuple(spec.person_groups)
        if (groups or person_groups) and (oidc := runtime_ref.current.config.oidc):
            groups, person_groups = oidc.still_given(groups), oidc.still_given(person_groups)
        actor = Actor(task.principal, groups, task.team, spec.on_behalf_of, person_groups)
        executor = runtime_ref.current.executors.get(task.executor)
        facts = executor.facts if executor else {}
        return cls(runtime_ref, actor, spec.labels, task=task, writer=writer, executor_facts=facts)

    @property
    def runtime(self) -> Runtime:
        return self.runtime_ref.current

    def pinned(self) -> "CallScope":
        """The same scope, on the runtime that is in force now, whatever is reloaded later."""
        return replace(self, runtime_ref=RuntimeRef(self.runtime, pauses=self.runtime_ref.pauses))

    async def record_result(self, store: Store, unit: Callable[[Db], object]) -> None:
        """Writes down something that has happened. It is durable before the next thing that this caller does."""
        if self.writer:
            self.writer.write_behind(unit)
        else:
            await store.write(unit)

    @property
    def task_id(self) -> str:
        return self.task.id if self.task else ""

    @property
    def session_name(self) -> str:
        return self.session.name if self.session else ""

    @property
    def pause(self) -> Paused | None:
        if pauses := self.runtime_ref.pauses:
            policy = self.runtime.policy
            subjects = {"*"}.union(*(policy.standing(party).grants for party in policy.parties(self.actor)))
            return next((Paused(subject, reason) for subject, reason in pauses.items() if subject in subjects), None)
        return None

    def check_pause(self) -> None:
        if paused := self.pause:
            raise paused

    async def read_budget(self, store: Store) -> None:
        """Call it before deciding on work. It does nothing unless a rule that binds this caller reads `budget`."""
        if self.runtime.policy.reads_budget(self.actor):
            # As a write, it comes after the charges that are still queued.
            await store.write(self.read_budget_in)

    def read_budget_in(self, db: Db) -> None:
        """The same, inside a unit of work."""
        if self.runtime.policy.reads_budget(self.actor):
            self.budget_used = budget_use.current(db, self.runtime.budgets, self.budgets(clock.now_ms()))

    def decide(self, action: str, object: str, **facts: Any) -> Decision:
        policy = self.runtime_ref.current.policy
        known = {"task": self.task_facts(), "executor": self.executor_facts or NO_EXECUTOR}
        if self.budget_used is not None and policy.reads_budget(self.actor):
            known["budget"] = {"used": self.budget_used}
        if self.session:
            known["session"] = self.session._asdict()
        return policy.decide(self.actor, action, object, known | facts)

    def decide_model(self, name: str, **facts: Any) -> tuple[Deployment, Decision]:
        """The first of a model's deployments that policy allows, or else the last with its denial."""
        for deployment in self.runtime.models.deployments[name]:
            decision = self.decide("call", f"model/{name}", model=deployment.facts, **facts)
            if decision.allowed:
                break
        return deployment, decision

    def is_among(self, subjects: Sequence[str]) -> bool:
        """For a list of principals and roles in the config."""
        return not {"*", self.actor.principal, *self.runtime.policy.standing(self.actor).grants}.isdisjoint(subjects)

    def objection_to(self, data: Sequence[str]) -> Decision | None:
        """The denial, if the executor at work could not have been given the task with these data classes in it."""
        if not self.task or set(data) <= set(self.task.state.data):
            return None
        facts = self.task_facts()
        facts["data"] = sorted({*facts["data"], *data})
        decision = self.decide("run", f"executor/{self.task.executor}", task=facts)
        return None if decision.allowed else decision

    def task_facts(self) -> Json:
        actor, task = self.actor, self.task
        data = self.runtime_ref.current.policy.data_classes(actor)
        if self.data:
            data = tuple(sorted({*data, *self.data}))
        facts: Json = {
            "kind": task.kind if task else "",
            "team": actor.team,
            "principal": actor.principal,
            "on_behalf_of": actor.on_behalf_of,
            "labels": self.labels,
            "data": sorted({*task.state.data, *data}) if task and task.state.data else list(data),
        }
        if task:
            spec = task.spec
            facts.update(max_cost_usd=spec.max_cost / NANO, max_steps=spec.max_steps, timeout_s=spec.timeout_s)
        return facts

    def budgets(self, at_ms: int) -> tuple[Account, ...]:
        runtime = self.runtime_ref.current
        return runtime.budgets.paid_by(runtime.policy.payers(self.actor), self._labels, at_ms)

    @property
    def _labels(self) -> str:
        return dumps(dict(sorted(self.labels.items()))) if self.labels else "{}"

    def allowances(self, setting: str) -> set[rates.Allowance]:
        """The rate limits with this setting that cover the work."""
        policy, parties = self.runtime.policy, []
        for party in policy.parties(self.actor):
            standing = policy.standing(party)
            parties.append(
                rates.Party(party.principal, (party.team,) if party.team else standing.teams, standing.grants)
            )
        return rates.covering(self.runtime.config.rate_limits, setting, parties)

    def accounts(self, at_ms: int) -> list[Account]:
        """The task's own limit comes first, since running out of it is final."""
        limits = [(self.task.id, self.task.spec.max_cost), *self.task.spec.ancestors] if self.task else []
        return [*starmap(task_account, limits), *self.budgets(at_ms)]

    def row(self, type: RowType, basis: Basis, **columns: Any) -> LedgerRow:
        if task := self.task:
            columns.update(task_id=task.id, attempt=task.state.attempt, kind=task.kind, executor=task.executor)
            columns.update(trace_id=task.spec.trace_id)
        elif session := self.session:
            columns.update(session=session.name, client=session.client, repo=session.repo)
        actor, runtime = self.actor, self.runtime_ref.current
        centres = runtime.config.cost_centres
        columns["cost_centre"] = centres.get(actor.team) or centres.get(TEAM + actor.team, "")
        columns["payers"] = runtime.policy.payers(actor)
        return LedgerRow(clock.now_ms(), type, basis, actor.principal, actor.team, self._labels, **columns)

    def wait_until_ms(self) -> int:
        return clock.now_ms() + int(self.runtime.config.max_wait_s * 1000)

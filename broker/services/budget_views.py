"""Each budget's standing, with as much detail as one caller may see."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from broker.config.limits import BudgetConfig
from broker.identity import Caller, keys, people
from broker.ledger import balances, stops, top_ups
from broker.ledger.balances import Balance
from broker.ledger.budgets import window
from broker.ledger.stops import Waiter
from broker.policy import Actor, check
from broker.policy.load import version_of
from broker.policy.roles import TEAM
from broker.runtime import Runtime, RuntimeRef
from broker.schemas.budgets import BudgetRequestView, BudgetView, TopUpView, WaitingTask
from broker.scope import CallScope
from broker.store import Db, Row
from broker.util import clock
from broker.util.money import NANO, to_nano, to_usd

MAX_WAITING_LISTED = 10
CENT = NANO // 100


def settings_version(budget: BudgetConfig | None) -> str:
    return version_of({"": budget.as_text()}) if budget else ""


def is_known(db: Db, runtime: Runtime, who: str) -> bool:
    roles = runtime.policy.roles
    return bool(who in roles.members or who in roles.names or keys.listing(db, who, limit=1) or people.find(db, who))


class Standings:
    """One reading of the budgets for one caller."""

    def __init__(self, db: Db, runtime_ref: RuntimeRef, caller: Caller) -> None:
        self._db, self._runtime, self._me, self._now = db, runtime_ref.current, caller.principal, clock.now_ms()
        self._scope = CallScope(RuntimeRef(self._runtime), Actor(caller.principal, caller.groups))
        self._own = self._runtime.policy.standing(self._scope.actor).grants | {"*"}
        self._is_admin = self._scope.decide("admin", "budgets").allowed
        self._waiting = stops.waiting(
            db, lambda task: CallScope.of_task(self._scope.runtime_ref, task).budgets(self._now)
        )

    def covers_caller(self, name: str) -> bool:
        """A label's budget covers nobody in particular, until it stops their task."""
        held_up = (waiter for (budget, _), waiters in self._waiting.items() if budget == name for waiter in waiters)
        return self._runtime.budgets.configs[name].subject in self._own or any(w.principal == self._me for w in held_up)

    def all(self) -> list[BudgetView]:
        return [view for name in self._runtime.budgets.configs for view in self.of(name)]

    def one(self, name: str, member: str) -> BudgetView:
        views = list(self.of(name))
        return next((view for view in views if (view.principal or "") == member), views[0])

    def of(self, name: str) -> Iterator[BudgetView]:
        """One view or, for a budget with `each`, one for each share."""
        budget, covers_me = self._runtime.budgets.configs[name], self.covers_caller(name)
        team = budget.subject.removeprefix(TEAM) if budget.subject.startswith(TEAM) else "*"
        reads_all = self._is_admin or self._scope.decide("read", f"spend/{team}").allowed
        if not (reads_all or covers_me):
            return
        start_ms, _ = window(budget.per, budget.timezone, self._now)
        refused = stops.refused(self._db, name, start_ms, to_nano(budget.limit_usd))
        shares = {member: Balance(member) for member in (*refused, *(m for n, m in self._waiting if n == name))}
        shares |= {balance.member: balance for balance in balances.of_window(self._db, name, start_ms)}
        members = sorted(filter(None, shares)) if reads_all else [self._me]
        made = _by_account(top_ups.of_budget(self._db, name, start_ms))
        asked = _by_account(top_ups.requests(self._db, name))
        for member in members if budget.each and members else [""]:
            key = self._runtime.budgets.account(name, member, self._now).key
            balance = shares.get(member, Balance(member))
            waiters, requests = self._waiting.get((name, member), []), asked[key]
            unspent = to_nano(budget.limit_usd) + balance.topped_up - balance.spent
            needed = stops.missing(unspent, refused.get(member, 0), waiters)
            view = self._outline(name, budget, member, is_used_up=bool(needed) or unspent <= 0)
            view.covers_you = covers_me and member in ("", self._me)
            if reads_all or self._me in (member, budget.subject):
                self._add_amounts(view, budget, balance, needed)
                view.top_ups = [_top_up(row) for row in made[key]]
            else:
                waiters = [waiter for waiter in waiters if waiter.principal == self._me]
                requests = [row for row in requests if row["principal"] == self._me]
            if reads_all:
                view.version = settings_version(budget)
                self._warn(view, budget, balance)
            view.waiting_tasks, view.waiting = len(waiters), [_waiting(each) for each in waiters[:MAX_WAITING_LISTED]]
            view.requests = [_request(row) for row in requests]
            yield view

    def _outline(self, name: str, budget: BudgetConfig, member: str, *, is_used_up: bool) -> BudgetView:
        (start_ms, end_ms), turns = window(budget.per, budget.timezone, self._now), budget.per != "total"
        return BudgetView(
            name=name,
            subject=budget.subject,
            principal=member or None,
            each=budget.each,
            per=budget.per,
            timezone=budget.timezone.key,
            window_start=clock.to_iso(start_ms) if turns else None,
            window_end=clock.to_iso(end_ms) if turns else None,
            renews_on=str(clock.to_datetime(end_ms).astimezone(budget.timezone).date()) if turns else None,
            status="used_up" if is_used_up else "has_room",
        )

    def _add_amounts(self, view: BudgetView, budget: BudgetConfig, balance: Balance, needed: int) -> None:
        (start_ms, end_ms), now = window(budget.per, budget.timezone, self._now), self._now
        limit, spent = to_nano(budget.limit_usd) + balance.topped_up, balance.spent
        view.limit_usd, view.topped_up_usd = to_usd(limit), to_usd(balance.topped_up)
        view.spent_usd, view.held_usd = to_usd(spent), to_usd(balance.held)
        view.remaining_usd = to_usd(max(limit - spent - balance.held, 0))
        view.needed_usd = to_usd(needed) if needed else None
        forecast = balances.forecast(spent, start_ms, end_ms, now) if view.renews_on else spent
        view.forecast_usd = to_usd(math.ceil(forecast / CENT) * CENT) if view.renews_on else None
        if view.status != "used_up":
            view.status = "at_risk" if forecast > limit else "on_track"
        if view.status == "at_risk":
            view.runs_out_at = clock.to_iso(now + (end_ms - now) * (limit - spent) // (forecast - spent))

    def _warn(self, view: BudgetView, budget: BudgetConfig, balance: Balance) -> None:
        replaced = self._runtime.config.saved_budgets.get(view.name)
        if not balance.spent and (why := self._why_idle(view.name, balance.member or budget.subject)):
            view.warning, view.status = why, "covers_nobody" if view.status == "on_track" else view.status
        elif replaced and replaced != budget:
            view.warning = f"This overrides the config file, which says {{{replaced.as_text()}}}."

    def _why_idle(self, name: str, who: str) -> str | None:
        if idle := self._idle.get(f"budgets.{name}"):
            return idle[0].upper() + idle[1:]
        if not (keys.is_principal(who) or who.startswith(people.PREFIX)) or is_known(self._db, self._runtime, who):
            return None
        return f"It covers nobody yet: no key, sign-in or role has the name {who}."

    @cached_property
    def _idle(self) -> dict[str, str]:
        return dict(line.split(": ", 1) for line in check.idle_settings(self._runtime.policy, self._runtime.config))


def _by_account(rows: Sequence[Row]) -> defaultdict[str, list[Row]]:
    found = defaultdict(list)
    for row in rows:
        found[row["account"]].append(row)
    return found


def _waiting(waiter: Waiter) -> WaitingTask:
    return WaitingTask(
        task_id=waiter.task_id, principal=waiter.principal, team=waiter.team or None, needed_usd=to_usd(waiter.needed)
    )


def _top_up(row: Row) -> TopUpView:
    return TopUpView(**_entry(row), undone_by=row["undone_by"])


def _request(row: Row) -> BudgetRequestView:
    return BudgetRequestView(**_entry(row), status=row["status"])


def _entry(row: Row) -> dict[str, str]:
    when, amount = clock.to_iso(row["at_ms"]), to_usd(row["amount"])
    return {"id": row["id"], "at": when, "by": row["principal"], "amount_usd": amount, "reason": row["reason"]}

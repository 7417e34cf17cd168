"""Budgets, as far as a caller may see and raise them."""

from broker.config.limits import BudgetConfig
from broker.errors import BrokerError, suggest
from broker.identity import Caller
from broker.ledger import balances
from broker.ledger.balances import Balance
from broker.ledger.budgets import window
from broker.policy import Actor
from broker.policy.roles import TEAM
from broker.runtime import RuntimeRef
from broker.schemas import Page
from broker.schemas.books import BudgetView, TopUpRequest
from broker.services.authority import Authority
from broker.store import Db, Store
from broker.util import clock
from broker.util.money import to_nano, to_usd


class BudgetDesk:
    """Budgets' standings and top-ups."""

    def __init__(self, store: Store, runtime_ref: RuntimeRef, authority: Authority) -> None:
        self._store, self._runtime_ref, self._authority = store, runtime_ref, authority

    async def list(self, caller: Caller) -> Page[BudgetView]:
        """The current window of each budget that covers the caller, or whose spend they may read."""
        budgets, now = self._runtime_ref.current.budgets, clock.now_ms()
        await balances.ensure_open(self._store, budgets)
        own = self._runtime_ref.current.policy.standing(Actor(caller.principal, caller.groups)).grants | {"*"}
        is_admin = self._authority.decide(caller, "admin", "budgets").allowed
        readable = {
            name
            for name, budget in budgets.configs.items()
            if is_admin or self._authority.decide(caller, "read", f"spend/{_team(budget) or '*'}").allowed
        }

        def read(db: Db) -> Page[BudgetView]:
            views = []
            for name, budget in budgets.configs.items():
                if name in readable or budget.subject in own:
                    found = balances.of_window(db, name, window(budget.per, budget.timezone, now)[0])
                    mine = caller.principal if budget.each and name not in readable else ""
                    found = [balance for balance in found if name in readable or balance.member == mine]
                    found = [balance for balance in found if bool(balance.member) == bool(budget.each)]
                    views += [_view(name, budget, balance, now) for balance in found or [Balance(mine)]]
            return Page(items=views)

        return await self._store.report(read)

    async def top_up(self, caller: Caller, name: str, request: TopUpRequest) -> BudgetView:
        await self._authority.require(caller, "admin", "budgets")
        budgets, now = self._runtime_ref.current.budgets, clock.now_ms()
        if (budget := budgets.configs.get(name)) is None:
            detail = f"There is no budget {name[:100]!r}. {suggest(name, budgets.configs)}"
            raise BrokerError(404, "budget_not_found", detail)
        if bool(budget.each) != bool(request.principal):
            fix = "has a share for each principal. Name one" if budget.each else "is shared. Leave this out"
            raise BrokerError(422, "invalid_request", f"principal: budget {name!r} {fix}.")
        await balances.ensure_open(self._store, budgets)
        account = budgets.account(name, request.principal or "", now)

        def raise_limit(db: Db) -> Balance:
            balances.top_up(db, account, to_nano(request.amount_usd), caller.principal, request.reason)
            return next(b for b in balances.of_window(db, name, account.window_ms) if b.member == account.member)

        return _view(name, budget, await self._store.write(raise_limit), now)


def _team(budget: BudgetConfig) -> str:
    return budget.subject.removeprefix(TEAM) if budget.subject.startswith(TEAM) else ""


def _view(name: str, budget: BudgetConfig, balance: Balance, now_ms: int) -> BudgetView:
    start_ms, end_ms = window(budget.per, budget.timezone, now_ms)
    limit, spent, turns = to_nano(budget.limit_usd) + balance.topped_up, balance.spent, budget.per != "total"
    forecast = balances.forecast(spent, start_ms, end_ms, now_ms) if turns else spent
    runs_out_ms = now_ms + (end_ms - now_ms) * (limit - spent) // (forecast - spent) if spent < limit < forecast else 0
    return BudgetView(
        name=name,
        subject=budget.subject,
        principal=balance.member or None,
        per=budget.per,
        timezone=budget.timezone.key,
        window_start=clock.to_iso(start_ms) if turns else None,
        window_end=clock.to_iso(end_ms) if turns else None,
        limit_usd=to_usd(limit),
        topped_up_usd=to_usd(balance.topped_up),
        spent_usd=to_usd(spent),
        held_usd=to_usd(balance.held),
        remaining_usd=to_usd(max(limit - spent - balance.held, 0)),
        forecast_usd=to_usd(round(forecast, -3)) if turns else None,
        runs_out_at=clock.to_iso(runs_out_ms) if runs_out_ms else None,
    )

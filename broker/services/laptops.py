"""What an agent on a laptop is told: which models to ask for, and how much of its budget is gone."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from broker.errors import BrokerError, suggest
from broker.executor import Api, Json
from broker.ledger.budgets import Account, window
from broker.policy import PROVIDER_TOOLS
from broker.providers.deployments import Deployment
from broker.scope import CallScope
from broker.services import Services
from broker.store import Db, Store, marks
from broker.util import clock


class Habits(NamedTuple):
    """What an agent asks for when it is left to itself."""

    api: Api | None
    model: str
    """Only to find the model that an admin's `aliases` give it."""


AGENTS = {
    "claude": Habits("anthropic", "claude-opus-5-6"),
    "codex": Habits("openai-responses", "gpt-6.3-astra"),
    "gemini": Habits("gemini", "gemini-3.8-flash"),
    "opencode": Habits(None, "opencode"),
    "pi": Habits(None, "pi"),
}
CLAUDE_FAMILIES = ("opus", "sonnet", "haiku")


class Standing(NamedTuple):
    """One budget's current window, in nano-dollars."""

    per: str
    spent: int
    limit: int
    ends_ms: int | None

    @property
    def used(self) -> float:
        return self.spent / self.limit if self.limit > 0 else 1.0


async def offer(services: Services, scope: CallScope, agent: str, wanted: str | None = None) -> Json:
    """The models that policy allows, under the names by which this agent knows them best."""
    if (habits := AGENTS.get(agent)) is None:
        raise BrokerError(404, "no_such_route", f"There is no agent {agent[:100]!r}. {suggest(agent, AGENTS)}")
    offered = await services.meter.offered(scope)
    allowed = {model.info.name: model for model in offered if "embed" not in model.info.provider_name.lower()}
    if not allowed:
        detail = f"No policy rule allows {scope.actor.principal} to call any model. An admin can add one."
        raise BrokerError(403, "policy_denied", detail)

    def meant_by(name: str) -> Deployment | None:
        with suppress(BrokerError):
            return allowed.get(scope.runtime.models.find(name).info.name)
        return None

    def shown(model: Deployment) -> str:
        """An agent fits its prompts and tools to its maker's models, which it knows by the maker's names."""
        own = model.info.provider_name
        return own if habits.api in model.info.apis and meant_by(own) is model else model.info.name

    if wanted and not meant_by(wanted):
        detail = f"There is no model {wanted[:100]!r} that you may call. {suggest(wanted, allowed)}"
        raise BrokerError(404, "model_not_found", detail)
    native = (model for model in allowed.values() if habits.api in model.info.apis)
    default = meant_by(wanted or habits.model) or next(native, None) or next(iter(allowed.values()))

    def of_family(family: str) -> Deployment:
        named = (model for model in (default, *allowed.values()) if family in model.info.provider_name)
        return next(named, None) or meant_by(f"claude-{family}-") or default

    return {
        "model": shown(default),
        "families": {family: shown(of_family(family)) for family in CLAUDE_FAMILIES},
        "models": {shown(model): _limits(model) for model in allowed.values()},
        "web_search": scope.runtime.policy.could_allow(scope.actor, "call", f"{PROVIDER_TOOLS}web_search"),
    }


def _limits(model: Deployment) -> Json:
    info = model.info
    return {"api": info.apis[0], "context_tokens": info.context_tokens, "max_output_tokens": info.max_output_tokens}


async def standings(store: Store, scope: CallScope) -> list[Standing]:
    """The budgets that pay for the caller's calls, fullest first."""
    now = clock.now_ms()

    def read(db: Db, accounts: Sequence[Account]) -> list[Standing]:
        keys, found = [account.key for account in accounts], []
        rows = db.all(f"SELECT account, spent, topped_up FROM balances WHERE account IN ({marks(keys)})", *keys)
        balances = {row["account"]: (row["spent"], row["topped_up"]) for row in rows}
        for account in accounts:
            budget, (spent, topped_up) = budgets[str(account.budget)], balances.get(account.key, (0, 0))
            ends_ms = None if budget.per == "total" else window(budget.per, budget.timezone, now)[1]
            found.append(Standing(budget.per, spent, account.limit + topped_up, ends_ms))
        return sorted(found, key=lambda standing: -standing.used)

    budgets, accounts = scope.runtime.budgets.configs, scope.budgets(now)
    return await store.read(read, accounts) if accounts else []

"""What a request may use: its models, the tools that the provider runs, and what the provider stores."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from broker.errors import BrokerError
from broker.ledger import audit, stored_ids
from broker.meter.models import Model
from broker.meter.wire import Demand
from broker.policy import PROVIDER_TOOLS, Decision
from broker.scope import Scope
from broker.store import Store

MOST_PROVIDER_TOOLS = 20


@dataclass(slots=True)
class Clearance:
    decisions: list[Decision] = field(default_factory=list)
    helpers: dict[str, Model] = field(default_factory=dict)
    """Other models that the provider may consult, by its names for them."""
    stored_tokens: int = 0


async def clear(store: Store, scope: Scope, model: Model, demand: Demand, models: Mapping[str, Model]) -> Clearance:
    """Raises `BrokerError`, with a denial on record."""
    clearance = Clearance()
    for name in demand.other_models:
        same = (m for m in models.values() if (m.provider_name, m.info.provider_name) == (model.provider_name, name))
        if (helper := next(same, None)) is None:
            detail = f"The request also uses {name[:100]!r}. Add it under `models` for this provider, or remove it."
            raise BrokerError(404, "model_not_found", detail)
        clearance.helpers[name] = helper
    for used in (model, *clearance.helpers.values()):
        decision = scope.decide("call", f"model/{used.info.name}", model=used.facts)
        if not decision.allowed:
            await store.write(audit.record_decisions, scope.task_id, decision)
            raise decision.refusal()
        clearance.decisions.append(decision)
    for tier in demand.tier.values():
        if not model.price.covers(tier):
            fix = f"Leave it out, or have an admin set models.{model.info.name}.price.tier_factors."
            raise BrokerError(403, "tier_unpriced", f"No price is known for the tier {tier!r}. {fix}")
    if len(demand.provider_tools) > MOST_PROVIDER_TOOLS:
        detail = f"A request can have {MOST_PROVIDER_TOOLS} tools that the provider runs. Remove some."
        raise BrokerError(400, "invalid_request", detail)
    for tool in demand.provider_tools:
        clearance.decisions.append(await _clear_tool(store, scope, model, tool))
    if demand.stored_ids:
        clearance.stored_tokens = await _clear_stored(store, scope, model, demand.stored_ids)
    return clearance


async def _clear_tool(store: Store, scope: Scope, model: Model, tool: str) -> Decision:
    object = PROVIDER_TOOLS + tool
    facts = {"name": f"provider.{tool}", "effect": "changes"}
    decision = scope.decide("call", object, model=model.facts, tool=facts, args={})
    if not decision.allowed:
        await store.write(audit.record_decisions, scope.task_id, decision)
        fix = f"Remove that tool, or have an admin allow `call, {object}` by name."
        detail = f"The provider would run {tool!r} itself, past the gate. {decision.reason if decision.rule else fix}"
        raise BrokerError(403, "provider_tool_refused", detail, rule=decision.rule and str(decision.rule))
    if model.tool_price(tool) is None:
        detail = f"No price is known for {tool!r}. Set models.{model.info.name}.tool_prices.{tool}, in USD for one use."
        raise BrokerError(403, "provider_tool_unpriced", detail)
    return decision


async def _clear_stored(store: Store, scope: Scope, model: Model, ids: list[str]) -> int:
    owned = await store.read(stored_ids.owned, model.provider_name, scope.actor.principal, ids)
    subjects = scope.live.policy.standing(scope.actor).grants | {"*"}
    for id in ids:
        if id not in owned and model.provider.owners.get(id) not in subjects:
            fix = f"Send the content itself, or have it listed in providers.{model.provider_name}.owners."
            detail = f"{id[:200]!r} is stored at the provider and is not yours. {fix}"
            raise BrokerError(403, "stored_id_refused", detail)
    return sum(owned.get(id, model.info.context_tokens) for id in set(ids))

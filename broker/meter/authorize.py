"""What a request may use: its models, the tools that the provider runs, and what the provider stores."""

from msgspec import Struct, field

from broker.errors import BrokerError
from broker.ledger import audit, stored_ids
from broker.policy import PROVIDER_TOOLS, Decision
from broker.providers.deployments import Deployment
from broker.providers.formats.base import RequestBounds
from broker.providers.prices import REGION
from broker.scope import CallScope
from broker.store import Store

MAX_PROVIDER_TOOLS = 20


class CallAuthorization(Struct):
    """The decisions that let a call go ahead, and what they found out about it."""

    decisions: list[Decision] = field(default_factory=list)
    helpers: dict[str, Deployment] = field(default_factory=dict)
    """Other models that the provider may consult, by its names for them."""
    stored_tokens: int = 0


async def authorize(store: Store, scope: CallScope, model: Deployment, bounds: RequestBounds) -> CallAuthorization:
    """Raises `BrokerError`, with a denial on record."""
    scope.check_pause()
    authorization = CallAuthorization()
    for name in (*bounds.other_models, *(name for name, _ in bounds.fallbacks)):
        same = (
            m
            for m in scope.runtime.models.all_deployments()
            if (m.provider_name, m.info.provider_name) == (model.provider_name, name)
        )
        if (helper := next(same, None)) is None:
            detail = f"The request also uses {name[:100]!r}. Add it under `models` for this provider, or remove it."
            raise BrokerError(404, "model_not_found", detail)
        authorization.helpers[name] = helper
    await scope.read_budget(store)
    for used in (model, *authorization.helpers.values()):
        decision = scope.decide("call", f"model/{used.info.name}", model=used.facts)
        if not decision.allowed:
            await store.write(audit.record_decisions, scope.task_id, decision)
            raise _refusal(scope, decision)
        authorization.decisions.append(decision)
    for used, tiers in ((model, bounds.tier), *((authorization.helpers[name], t) for name, t in bounds.fallbacks)):
        for kind, tier in tiers.items():
            if kind != REGION and not used.price.covers(tier):
                fix = f"Leave it out, or have an admin set models.{used.info.name}.price.tier_factors."
                raise BrokerError(403, "tier_unpriced", f"No price is known for the tier {tier!r}. {fix}")
    if len(bounds.provider_tools) > MAX_PROVIDER_TOOLS:
        detail = f"A request can have {MAX_PROVIDER_TOOLS} tools that the provider runs. Remove some."
        raise BrokerError(400, "invalid_request", detail)
    for tool in bounds.provider_tools:
        authorization.decisions.append(await _authorize_tool(store, scope, model, tool))
    if bounds.stored_ids:
        authorization.stored_tokens = await _authorize_stored(store, scope, model, bounds.stored_ids)
    return authorization


def _refusal(scope: CallScope, decision: Decision) -> BrokerError:
    """Nobody has declared what a detector has found, so the caller may not know of it."""
    refusal = decision.refusal()
    if found := [f"{what} (class {name})" for name, what in (scope.data or {}).items() if what]:
        detail = f"{refusal.detail} The conversation has {', '.join(found)}. Take that out, or use another model."
        return BrokerError(refusal.status, refusal.code, detail, **refusal.extra)
    return refusal


async def _authorize_tool(store: Store, scope: CallScope, model: Deployment, tool: str) -> Decision:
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


async def _authorize_stored(store: Store, scope: CallScope, model: Deployment, ids: list[str]) -> int:
    owned = await store.read(stored_ids.owned, model.provider_name, scope.actor.principal, ids)
    subjects = scope.runtime.policy.standing(scope.actor).grants | {"*"}
    for id in ids:
        if id not in owned and model.provider.owners.get(id) not in subjects:
            fix = f"Send the content itself, or have it listed in providers.{model.provider_name}.owners."
            detail = f"{id[:200]!r} is stored at the provider and is not yours. {fix}"
            raise BrokerError(403, "stored_id_refused", detail)
    return sum(owned.get(id, model.info.context_tokens) for id in set(ids))

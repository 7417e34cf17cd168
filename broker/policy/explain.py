"""Why the policy answers a question as it does."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from broker.config import Config
from broker.errors import BrokerError, suggest
from broker.identity import people
from broker.ledger import budget_use
from broker.ledger.budgets import Budgets
from broker.policy import (
    CLIENT_TOOLS,
    OWN_TOOL,
    PROVIDER_TOOLS,
    Actor,
    Decision,
    Facts,
    Policy,
    context,
    effects,
    hosts,
    names,
)
from broker.policy.roles import TEAM
from broker.policy.rules import Rule
from broker.schemas.policy import Explanation, Question, RuleFinding
from broker.store import Db
from broker.util import clock
from broker.util.jsontext import dumps


def explain(
    policy: Policy,
    config: Config,
    executors: Mapping[str, Facts],
    question: Question,
    person_groups: Sequence[str] = (),
) -> Explanation:
    """`executors` has each executor's facts. Raises `BrokerError` for a question that the broker would never ask."""
    try:
        actor = _actor(policy, question)._replace(person_groups=tuple(person_groups))
        object = names.object(question.action, question.object)
        if not names.can_match(question.action, object):
            raise ValueError(f"the objects of {question.action} are {names.forms(question.action)}.")
        model = config.models.get(object.partition("/")[2])
        providers = [deployment.provider for deployment in model.served_by] if model else [""]
        usual = (_usual_facts(policy, config, executors, actor, object, provider) for provider in providers)
        seen = context.seen_by(question.action, object) | {"executor"}
        choices = [_laid_over({name: each[name] for name in each if name in seen}, question.context) for each in usual]
    except ValueError as error:
        raise BrokerError(422, "invalid_request", f"The question cannot be asked: {error}") from None
    if _is_own_tool(question, object, config):
        choices = [facts | {OWN_TOOL: True} for facts in choices]
    # As in the meter, a model can be called if one of its deployments can.
    judged = [(facts, policy.decide(actor, question.action, object, facts)) for facts in choices]
    facts, decision = next((pair for pair in judged if pair[1].allowed), judged[0])
    considered = [
        _finding(policy, party, rule, facts)
        for party in policy.parties(actor)
        for rule in policy.relevant(party, question.action, object)
    ]
    return Explanation(
        effect=decision.effect,
        reason=_reason(decision),
        rule=str(decision.rule) if decision.rule else None,
        role_path=_path(policy, decision.party, decision.rule) if decision.rule else [],
        roles=sorted(policy.standing(decision.party).binds - {decision.party.principal}),
        considered=considered,
        version=policy.version,
        groups=list(decision.party.groups),
    )


def _is_own_tool(question: Question, object: str, config: Config) -> bool:
    if question.action != "call" or not object.startswith("tool/") or object.startswith(PROVIDER_TOOLS):
        return False
    return "session" in question.context or (object.startswith(CLIENT_TOOLS) and "client" not in config.connectors)


def last_seen_groups(db: Db, config: Config, question: Question) -> tuple[Question, list[str]]:
    """The question with the groups that its principal last signed in with, and those of its `on_behalf_of`."""

    def roles(principal: str | None) -> list[str]:
        row = people.find(db, principal or "")
        return list(people.current_roles(row, config.oidc)) if row else []

    groups = question.groups or roles(question.principal)
    return question.model_copy(update={"groups": groups}), roles(question.on_behalf_of)


def needs_budget(policy: Policy, question: Question) -> bool:
    """Whether the answer could depend on a `budget.used` that the question does not give."""
    if "budget" not in question.context and question.action not in context.UNBUDGETED:
        with suppress(ValueError):  # `explain` says what is wrong.
            object = names.object(question.action, question.object)
            return "budget" in policy.names_read(_actor(policy, question), question.action, object)
    return False


def with_budget(db: Db, policy: Policy, budgets: Budgets, question: Question) -> Question:
    """The question, with `budget.used` as it is now."""
    task, now = question.context.get("task"), clock.now_ms()
    labels = task.get("labels") if isinstance(task, dict) else None
    accounts = budgets.paid_by(
        policy.payers(_actor(policy, question)), dumps(labels) if isinstance(labels, dict) else "{}", now
    )
    used = budget_use.current(db, budgets, accounts)
    return question.model_copy(update={"context": {**question.context, "budget": {"used": used}}})


def _actor(policy: Policy, question: Question) -> Actor:
    if not question.principal:
        raise ValueError("name a principal.")
    groups, team = tuple(question.groups), (question.team or "").removeprefix(TEAM)
    teams = policy.standing(Actor(question.principal, groups)).teams
    if team and team not in teams:
        raise ValueError(f"{question.principal} is not in team {team!r}.")
    if not team and len(teams) == 1 and question.action not in ("approve", "read", "admin"):
        team = teams[0]
    return Actor(question.principal, groups, team, question.on_behalf_of or "")


def _usual_facts(
    policy: Policy, config: Config, executors: Mapping[str, Facts], actor: Actor, object: str, provider: str
) -> dict[str, Any]:
    """What a plain task would show to a condition."""
    family, _, name = object.partition("/")
    task = context.FIELDS["task"] | {setting: float(value) for setting, value in config.limits}
    task |= {"kind": name if family == "kind" else "general", "team": actor.team, "principal": actor.principal}
    task |= {"on_behalf_of": actor.on_behalf_of, "data": list(policy.data_classes(actor))}
    task["max_steps"] = config.limits.max_steps
    address = hosts.as_address(name)
    tool = name if family == "tool" else ""
    return {
        "task": task,
        "executor": executors.get(name, context.NO_EXECUTOR) if family == "executor" else context.NO_EXECUTOR,
        "model": {"name": name, "provider": provider},
        "tool": {"name": tool, "effect": effects.of_tool(tool, config.connectors)},
        "args": {},
        "budget": context.FIELDS["budget"],
        "host": {"name": name, "port": 443, "private": bool(address and hosts.is_private(address))},
    }


def _laid_over(facts: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    settable = set(context.NAMES) - {"caller"}
    for name, value in given.items():
        if name not in settable:
            raise ValueError(f"context.{name[:100]} is not known. {suggest(name, settable)}")
        if name == "now":
            moment = datetime.fromisoformat(str(value)[:100])
            facts[name] = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
        elif isinstance(value, dict):
            context.check_values(name, value)
            facts[name] = {**facts.get(name, context.FIELDS[name] if name == "session" else {}), **value}
        else:
            raise ValueError(f"context.{name} must be a map.")
    return facts


def _finding(policy: Policy, party: Actor, rule: Rule, facts: Facts) -> RuleFinding:
    facts, failure = policy.seen(party, "", ("caller", "session"), facts), None
    try:
        if rule.condition:
            rule.condition.evaluate(facts)
    except ValueError as error:
        failure = str(error)
    path, met = _path(policy, party, rule), rule.is_met(facts)
    return RuleFinding(rule=str(rule), principal=party.principal, role_path=path, met=met, condition_error=failure)


def _path(policy: Policy, party: Actor, rule: Rule) -> list[str]:
    standing = policy.standing(party)
    return policy.roles.path(party, rule.subject, standing.grants if rule.effect == "allow" else standing.binds)


def _reason(decision: Decision) -> str:
    if decision.effect == "deny":
        return decision.reason
    wish = f"{decision.party.principal} may {decision.action} {decision.object}"
    if decision.rule is None:
        return f"{wish}: it is the caller's own tool, and no rule denies it or asks about it."
    return f"{wish}{'' if decision.allowed else ' once it is approved'} ({decision.rule})."

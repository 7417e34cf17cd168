"""Finds rules that load, but are unlikely to do what their writer meant."""

from collections.abc import Collection, Iterator
from functools import cache

from broker.config import Config
from broker.errors import suggest
from broker.policy import Actor, Policy, context, names
from broker.policy.conditions import Condition
from broker.policy.patterns import matches
from broker.policy.roles import TEAM
from broker.policy.rules import Rule
from broker.util import clock

MAX_WARNINGS = 200
_ROLE_PREFIXES = ("team:", "role:", "org:")


def warnings(policy: Policy, config: Config, tools: Collection[str]) -> list[str]:
    checker = _Checker(policy, config, tools)
    found = [f"model.conf: allow rules reach further without `{term}`." for term in policy.enforcer.missing_guards]
    for rule in policy.rules:
        found += (f"{rule.place}: {text}" for text in checker.faults(rule))
        if len(found) >= MAX_WARNINGS:
            return [*found, "There may be more."]
    return [*found, *checker.idle_settings()]


def idle_settings(policy: Policy, config: Config) -> list[str]:
    return list(_Checker(policy, config, ()).idle_settings())


class _Checker:
    def __init__(self, policy: Policy, config: Config, tools: Collection[str]) -> None:
        self._policy, self._config = policy, config
        self._roles = set(policy.roles.names)
        self._roles.update(role for roles in (config.oidc.groups.values() if config.oidc else ()) for role in roles)
        self._known = {"model": set(config.models), "executor": set(config.executors), "tool": set(tools)}
        adapters = (entry.adapter for entry in config.executors.values())
        self._tool_prefixes = [f"{name}." for name in ("provider", "client", *config.connectors, *adapters)]
        self._condition_faults = cache(lambda *key: list(self._find_condition_faults(*key)))
        self._shell_users = cache(self._find_shell_users)

    def faults(self, rule: Rule) -> Iterator[str]:
        if rule.subject.startswith(_ROLE_PREFIXES) and "*" not in rule.subject and rule.subject not in self._roles:
            yield f"it can never match, since nobody holds {rule.subject}. {suggest(rule.subject, self._roles)}"
        if not names.can_match(rule.action, rule.object):
            yield f"it can never match, since the objects of {rule.action} are {names.forms(rule.action)}."
        yield from self._unknown_object(rule)
        if rule.condition:
            seen = frozenset(context.seen_by(rule.action, rule.object))
            yield from self._condition_faults(rule.condition, seen, rule.effect == "allow")
        if rule.effect != "deny" and (denial := self._overruled_by(rule)):
            yield f"it can never take effect, since {denial.place} denies all that it matches."
        if rule.effect != "allow" and (user := self._gets_round(rule)):
            yield (
                f"{user} may also call tool/shell, which can read any file in the workspace. "
                "Deny the shell too, or list the files under the task's `hidden`."
            )

    def idle_settings(self) -> Iterator[str]:
        """A limit for a misspelt role limits nobody."""
        config = self._config
        named = [(f"budgets.{name}", budget.subject) for name, budget in config.budgets.items()]
        named += [(f"rate_limits.{name}", limit.subject) for name, limit in config.rate_limits.items()]
        teams = [(f"cost_centres.{team}", team) for team in config.cost_centres]
        teams += [
            (f"notifications.{name}", team) for name, to in config.notifications.items() for team in to.teams or ()
        ]
        for place, subject in named + [(place, TEAM + team.removeprefix(TEAM)) for place, team in teams]:
            if subject in self._roles or subject in self._policy.roles.members:
                continue
            if subject.lower().startswith(_ROLE_PREFIXES):
                yield f"{place}: it covers nobody, since nobody holds {subject}. {suggest(subject, self._roles)}"
            elif meant := next(
                (prefix + subject for prefix in _ROLE_PREFIXES if prefix + subject in self._roles), None
            ):
                yield f"{place}: it covers only a principal called {subject}. Did you mean {meant}?"

    def _unknown_object(self, rule: Rule) -> Iterator[str]:
        family, _, name = rule.object.partition("/")
        known = self._known.get(family)
        if known is None or name == "*" or any(matches(name, each) for each in known):
            return
        start = name.partition("*")[0]
        prefixes = self._tool_prefixes if family == "tool" else []
        if not any(start.startswith(prefix) or ("*" in name and prefix.startswith(start)) for prefix in prefixes):
            yield f"there is no {family} {name!r}. {suggest(name, known)}"

    def _find_condition_faults(self, condition: Condition, seen: frozenset[str], allows: bool) -> Iterator[str]:
        outcome = "the rule never matches" if allows else "the rule always matches"
        if unseen := condition.names - seen:
            yield f"`{min(unseen)}` has no value for this action and object, so {outcome}."
        elif "args" not in condition.names and "labels" not in condition.text:
            try:
                if not condition.evaluate({**context.FIELDS, "now": clock.to_datetime(0)}) and not condition.names:
                    yield "it can never match, since its condition is always false."
            except ValueError as error:
                yield f"its condition fails ({error}), so {outcome}."
        known: dict[tuple[str, str], Collection[str]] = {
            ("model", "provider"): self._config.providers,
            ("model", "name"): self._config.models,
            ("executor", "name"): self._config.executors,
        }
        for name, field, literal in context.references(condition.text):
            if literal and (text := literal[1:-1]) and text not in known.get((name, field), [text]):
                yield f"no {name}.{field} is {literal}. {suggest(text, known[name, field])}"

    def _overruled_by(self, rule: Rule) -> Rule | None:
        """A pattern is judged here as a name, which only a pattern at least as wide matches."""
        request = Actor(rule.subject), rule.action, rule.object
        for other in self._policy.candidates(*request):
            if other.effect == "deny" and other.condition is None and self._policy.applies(*request, other):
                return other
        return None

    def _gets_round(self, rule: Rule) -> str | None:
        if rule.action in ("call", "*") and matches(rule.object, "tool/read_file"):
            for user in () if matches(rule.object, "tool/shell") else self._shell_users():
                if rule in self._policy.candidates(Actor(user), "call", "tool/read_file"):
                    return user
        return None

    def _find_shell_users(self) -> list[str]:
        policy = self._policy
        subjects = dict.fromkeys([*(rule.subject for rule in policy.rules), *policy.roles.members])
        return [name for name in subjects if policy.could_allow(Actor(name), "call", "tool/shell")]

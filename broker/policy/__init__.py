"""One whole version of the policy, and its decisions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import casbin

from broker.errors import BrokerError
from broker.policy import hosts
from broker.policy.conditions import Facts
from broker.policy.patterns import covers, matches
from broker.policy.roles import Actor, Roles, Standing
from broker.policy.rules import Effect, Rule

__all__ = ["Actor", "Decision", "Facts", "Policy"]

MODEL = Path(__file__).with_name("model.conf")
MEMO_SIZE = 8192


@dataclass(slots=True)
class Decision:
    actor: Actor
    action: str
    object: str
    facts: Facts
    effect: Effect
    rule: Rule | None
    policy: str
    """The hash of the version that decided."""

    @property
    def allowed(self) -> bool:
        return self.effect == "allow"

    @property
    def reason(self) -> str:
        wish = f"{self.actor.principal} to {self.action} {self.object}"
        if self.rule is None and is_private_host(self.facts):
            return f"No policy rule allows {wish}. It is a private address, which an allow rule has to name."
        if self.rule is None:
            return f"No policy rule allows {wish}. An admin can add an allow rule for it."
        return f"Policy does not allow {wish} ({self.rule})."

    def refusal(self) -> BrokerError:
        return BrokerError(403, "policy_denied", self.reason, rule=self.rule and str(self.rule))


class Policy:
    def __init__(self, rules: Sequence[Rule], links: Iterable[tuple[str, str]], version: str) -> None:
        self.rules = rules
        self.roles = Roles(links)
        self.version = version
        self._order = {rule: index for index, rule in enumerate(rules)}
        self._subject_patterns = {rule.subject for rule in rules if "*" in rule.subject}
        self._index: dict[tuple[str, str, str], list[Rule]] = {}
        for rule in rules:
            start, wildcard, _ = rule.object.partition("*")
            self._index.setdefault((rule.subject, rule.action, start + wildcard), []).append(rule)
        self._start_lengths = {len(start) - 1 for _, _, start in self._index if start.endswith("*")}
        self._enforcer = new_enforcer()
        # A version never changes, so its answers can be kept. Conditions are evaluated anew each time.
        self.standing = lru_cache(MEMO_SIZE)(self.roles.standing)
        self._relevant = lru_cache(MEMO_SIZE)(self._narrow)
        self._verdict = lru_cache(MEMO_SIZE)(self._enforce)

    def decide(self, actor: Actor, action: str, object: str, facts: Facts) -> Decision:
        met = tuple(rule for rule in self._relevant(actor, action, object) if rule.is_met(facts))
        if is_private_host(facts):
            met = tuple(rule for rule in met if rule.effect != "allow" or hosts.names(rule.object, object))
        effect, rule = self._verdict(actor, action, object, met)
        return Decision(actor, action, object, facts, effect, rule, self.version)

    def could_allow(self, actor: Actor, action: str, object: str) -> bool:
        """Whether some facts would get this past the policy."""
        rules = self._relevant(actor, action, object)
        best_case = tuple(rule for rule in rules if rule.effect == "allow" or rule.condition is None)
        return self._verdict(actor, action, object, best_case)[0] != "deny"

    def _narrow(self, actor: Actor, action: str, object: str) -> tuple[Rule, ...]:
        standing = self.standing(actor)
        starts = {object, *(object[:length] + "*" for length in self._start_lengths)}
        found = {
            rule
            for subject in standing.binds | self._subject_patterns
            for rule_action in (action, "*")
            for start in starts
            for rule in self._index.get((subject, rule_action, start), ())
            if matches(rule.object, object) and acts_as(standing, rule.subject, rule.effect)
        }
        return tuple(sorted(found, key=self._order.__getitem__))

    def _enforce(self, actor: Actor, action: str, object: str, met: tuple[Rule, ...]) -> tuple[Effect, Rule | None]:
        def judge(rules: Sequence[tuple[Rule, Effect]]) -> tuple[bool, Rule | None]:
            if not rules:
                return False, None
            self._enforcer.model["p"]["p"].policy = [[r.subject, r.action, r.object, eft, r] for r, eft in rules]
            allowed, deciding = self._enforcer.enforce_ex(self.standing(actor), action, object, met)
            return allowed, deciding[-1] if deciding else None

        # Casbin names the last allow that matches, and admins look for the first.
        firm = [(rule, rule.effect) for rule in reversed(met) if rule.effect != "ask"]
        allowed, rule = judge(firm)
        if not allowed:
            return "deny", rule
        if can_ask(action, object) and any(rule.effect == "ask" for rule in met):
            unheld, asking = judge([*firm, *((rule, "deny") for rule in met if rule.effect == "ask")])
            if not unheld:
                return "ask", asking
        return "allow", rule


def is_private_host(facts: Facts) -> bool:
    return "host" in facts and bool(facts["host"].get("private"))


def can_ask(action: str, object: str) -> bool:
    return action == "submit" or (action == "call" and object.startswith("tool/"))


def acts_as(standing: Standing, subject: str, effect: str) -> bool:
    subjects = standing.grants if effect == "allow" else standing.binds
    return any(matches(subject, name) for name in subjects) if "*" in subject else subject in subjects


def new_enforcer() -> casbin.Enforcer:
    enforcer = casbin.Enforcer(casbin.Enforcer.new_model(text=MODEL.read_text()))
    enforcer.add_function("actsAs", acts_as)
    enforcer.add_function("covers", covers)
    enforcer.add_function("matches", matches)
    enforcer.add_function("isMet", lambda rule, met: rule in met)
    return enforcer

"""One whole version of the policy, and its decisions."""

import threading
from collections.abc import Iterable, Mapping, Sequence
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
from broker.util.jsontext import dumps

__all__ = ["Actor", "Decision", "Facts", "Policy"]

MODEL = Path(__file__).with_name("model.conf")
MEMO_SIZE = 8192
SEVERITY = ("allow", "ask", "deny")

# The gate never sees these calls, so a wildcard that was written for the gate's tools does not allow them.
PROVIDER_TOOLS = "tool/provider."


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
    party: Actor
    """Whose rules decided: the actor, or the person on whose behalf it works."""
    unmet: Rule | None = None
    """Where no rule allows it, one that would but for its condition."""

    @property
    def allowed(self) -> bool:
        return self.effect == "allow"

    @property
    def reason(self) -> str:
        wish = f"{self.party.principal} to {self.action} {self.object}"
        if self.rule is None and is_private_host(self.facts):
            return f"No policy rule allows {wish}. It is a private address, which an allow rule has to name."
        if self.unmet:
            return f"No policy rule allows {wish} here. This one's condition does not hold: {self.unmet}."
        if self.rule is None:
            return f"No policy rule allows {wish}. An admin can add an allow rule for it."
        return f"Policy does not allow {wish} ({self.rule})."

    def refusal(self) -> BrokerError:
        return BrokerError(403, "policy_denied", self.reason, rule=self.rule and str(self.rule))


class Policy:
    def __init__(
        self, rules: Sequence[Rule], links: Iterable[tuple[str, str]], version: str, files: Mapping[str, str]
    ) -> None:
        self.rules = rules
        self.files = files
        self.roles = Roles(links)
        self.version = version
        self._order = {rule: index for index, rule in enumerate(rules)}
        self._subject_patterns = {rule.subject for rule in rules if "*" in rule.subject}
        self._enforcing = threading.Lock()
        self._index: dict[tuple[str, str, str], list[Rule]] = {}
        for rule in rules:
            start, wildcard, _ = rule.object.partition("*")
            self._index.setdefault((rule.subject, rule.action, start + wildcard), []).append(rule)
        self._start_lengths = {len(start) - 1 for _, _, start in self._index if start.endswith("*")}
        self._enforcer = new_enforcer()
        # A version never changes, so its answers can be kept. Conditions are evaluated anew each time.
        self.standing = lru_cache(MEMO_SIZE)(self.roles.standing)
        self.relevant = lru_cache(MEMO_SIZE)(self._narrow)
        self.data_classes = lru_cache(MEMO_SIZE)(self._data_classes)
        self.payers = lru_cache(MEMO_SIZE)(self._payers)
        self.could_allow = lru_cache(MEMO_SIZE)(self._could_allow)
        self._conditions_read = lru_cache(MEMO_SIZE)(_names_read)
        self._verdict = lru_cache(MEMO_SIZE)(self._enforce)

    def parties(self, actor: Actor) -> tuple[Actor, ...]:
        """Work on someone's behalf gets only what both may do, and counts against both."""
        if not actor.on_behalf_of:
            return (actor,)
        person = actor.on_behalf_of, actor.person_groups
        shared_team = actor.team if actor.team in self.standing(Actor(*person)).teams else ""
        return Actor(actor.principal, actor.groups, actor.team), Actor(*person, shared_team)

    def _data_classes(self, actor: Actor) -> tuple[str, ...]:
        return tuple(sorted({name for party in self.parties(actor) for name in self.standing(party).data}))

    def _payers(self, actor: Actor) -> str:
        """JSON: each principal that the work counts against, with the subjects whose budgets it counts against."""
        return dumps({party.principal: sorted(self.standing(party).grants) for party in self.parties(actor)})

    def decide(self, actor: Actor, action: str, object: str, facts: Facts) -> Decision:
        worst = None
        for party in self.parties(actor):
            effect, rule = self._verdict(party, action, object, self._met(party, action, object, facts))
            if worst is None or SEVERITY.index(effect) > SEVERITY.index(worst.effect):
                worst = Decision(actor, action, object, facts, effect, rule, self.version, party)
        assert worst
        if worst.rule is None:
            worst.unmet = next((r for r in self.relevant(worst.party, action, object) if r.effect == "allow"), None)
        return worst

    def _could_allow(self, actor: Actor, action: str, object: str) -> bool:
        """Whether some facts would get this past the policy."""
        for party in self.parties(actor):
            rules = self.relevant(party, action, object)
            best_case = tuple(rule for rule in rules if rule.effect == "allow" or rule.condition is None)
            if self._verdict(party, action, object, best_case)[0] == "deny":
                return False
        return True

    def is_conditional(self, actor: Actor, action: str, object: str) -> bool:
        return any(rule.condition for party in self.parties(actor) for rule in self.relevant(party, action, object))

    def with_caller(self, party: Actor, facts: Facts) -> Facts:
        """Roles come from this version, so that a recorded decision can be judged again by another."""
        roles = sorted(self.standing(party).binds)
        return {**facts, "caller": {"name": party.principal, "team": party.team, "roles": roles}}

    def _met(self, party: Actor, action: str, object: str, facts: Facts) -> tuple[Rule, ...]:
        rules = self.relevant(party, action, object)
        if is_private_host(facts):
            rules = tuple(rule for rule in rules if rule.effect != "allow" or hosts.names(rule.object, object))
        if (names := self._conditions_read(rules)) is None:
            return rules
        if "caller" in names:
            facts = self.with_caller(party, facts)
        return tuple([rule for rule in rules if rule.is_met(facts)])

    def _narrow(self, actor: Actor, action: str, object: str) -> tuple[Rule, ...]:
        standing = self.standing(actor)
        starts = {object, *(object[:length] + "*" for length in self._start_lengths)}
        found = {
            rule
            for subject in standing.binds | self._subject_patterns
            for rule_action in (action, "*")
            for start in starts
            for rule in self._index.get((subject, rule_action, start), ())
            if matches(rule.object, object)
            and covers(rule.action, action, rule.effect)
            and acts_as(standing, rule.subject, rule.effect)
        }
        if object.startswith(PROVIDER_TOOLS):
            found = {rule for rule in found if rule.effect != "allow" or rule.object == object}
        return tuple(sorted(found, key=self._order.__getitem__))

    def _enforce(self, actor: Actor, action: str, object: str, met: tuple[Rule, ...]) -> tuple[Effect, Rule | None]:
        def judge(rules: Sequence[tuple[Rule, Effect]]) -> tuple[bool, Rule | None]:
            if not rules:
                return False, None
            with self._enforcing:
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


def _names_read(rules: tuple[Rule, ...]) -> frozenset[str] | None:
    """What their conditions look at, or None if they have none."""
    each = [rule.condition.names for rule in rules if rule.condition]
    return frozenset().union(*each) if each else None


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

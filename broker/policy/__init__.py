"""One whole version of the policy, and its decisions."""

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache

from msgspec import Struct

from broker.errors import BrokerError
from broker.policy import context
from broker.policy.conditions import Facts
from broker.policy.enforcer import BUILT_IN_MODEL, MODEL_FILE, Enforcer
from broker.policy.names import BUILT_IN_TOOLS
from broker.policy.patterns import matches
from broker.policy.roles import MEMO_SIZE, Actor
from broker.policy.rules import Effect, Rule
from broker.util.jsontext import dumps

__all__ = ["Actor", "Decision", "Denied", "Facts", "Policy"]

SEVERITY = ("allow", "ask", "deny")

# The gate never sees these calls, so a wildcard that was written for the gate's tools does not allow them.
PROVIDER_TOOLS = "tool/provider."
# Functions of the caller's own. Only rules that start like this bind them, so that a wildcard breaks no app.
CLIENT_TOOLS = "tool/client."
OWN_TOOL = "own_tool"
"""The fact that marks a tool which the caller runs itself, and which therefore needs no `allow`."""


class Decision(Struct):
    """The answer to one request, with all that the audit log keeps of it."""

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
        return Denied(self)


class Denied(BrokerError):
    """A refusal by policy, with the decision behind it."""

    def __init__(self, decision: Decision) -> None:
        super().__init__(403, "policy_denied", decision.reason, rule=decision.rule and str(decision.rule))
        self.decision = decision


class Policy:
    """The rules and roles of one version. It looks up the rules that could match, and has Casbin judge them."""

    def __init__(
        self, rules: Sequence[Rule], links: Sequence[tuple[str, str]], version: str, files: Mapping[str, str]
    ) -> None:
        self.rules = rules
        self.files = files
        self.version = version
        self.enforcer = Enforcer(files.get(MODEL_FILE, BUILT_IN_MODEL).lstrip("\ufeff"), links)
        self.roles = self.enforcer.roles
        self.standing = self.roles.standing
        self._order = {rule: index for index, rule in enumerate(rules)}
        self._subject_patterns = {rule.subject for rule in rules if "*" in rule.subject}
        self._index: dict[tuple[str, str, str], list[Rule]] = {}
        for rule in rules:
            start, wildcard, _ = rule.object.partition("*")
            self._index.setdefault((rule.subject, rule.action, start + wildcard), []).append(rule)
        self._start_lengths = {len(start) - 1 for _, _, start in self._index if start.endswith("*")}
        self._budget_subjects = {r.subject for r in rules if r.condition and "budget" in r.condition.names}
        # A version never changes, so its answers can be kept. Conditions are evaluated anew each time.
        self.candidates = lru_cache(MEMO_SIZE)(self._candidates)
        self.applies = lru_cache(MEMO_SIZE)(self.enforcer.applies)
        self.data_classes = lru_cache(MEMO_SIZE)(self._data_classes)
        self.payers = lru_cache(MEMO_SIZE)(self._payers)
        self.reads_budget = lru_cache(MEMO_SIZE)(self._reads_budget)
        self.could_allow = lru_cache(MEMO_SIZE)(self._could_allow)
        self.restrictions = lru_cache(MEMO_SIZE)(self._restrictions)
        self.restricted_tools = lru_cache(MEMO_SIZE)(self._restricted_tools)
        self._conditions_read = lru_cache(MEMO_SIZE)(_names_read)
        self._verdict = lru_cache(MEMO_SIZE)(self.enforcer.judge)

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

    def _reads_budget(self, actor: Actor) -> bool:
        """Whether any rule that binds the actor looks at `budget`, which costs a read of the store."""
        parties = self.parties(actor)
        return any(self.roles.has_link(party, subject) for party in parties for subject in self._budget_subjects)

    def decide(self, actor: Actor, action: str, object: str, facts: Facts) -> Decision:
        if OWN_TOOL in facts:
            return self._decide_own_tool(actor, object, facts)
        worst, private = None, is_private_host(facts)
        for party in self.parties(actor):
            effect, rule = self._verdict(party, action, object, private, self._met(party, action, object, facts))
            if worst is None or SEVERITY.index(effect) > SEVERITY.index(worst.effect):
                worst = Decision(actor, action, object, facts, effect, rule, self.version, party)
        assert worst
        if worst.rule is None:
            allows = tuple(r for r in self.candidates(worst.party, action, object) if r.effect == "allow")
            _, worst.unmet = self._verdict(worst.party, action, object, private, allows)
        return worst

    def _decide_own_tool(self, actor: Actor, object: str, facts: Facts) -> Decision:
        for party, rule in self.restrictions(actor, object):
            if not rule.condition or rule.is_met(self.seen(party, "call", rule.condition.names, facts)):
                return Decision(actor, "call", object, facts, rule.effect, rule, self.version, party)
        return Decision(actor, "call", object, facts, "allow", None, self.version, actor)

    def _restrictions(self, actor: Actor, object: str) -> tuple[tuple[Actor, Rule], ...]:
        """The `deny` rules and then the `ask` rules that match a tool of the caller's own, but for their conditions."""
        start = CLIENT_TOOLS if object.startswith(CLIENT_TOOLS) else ""
        found = [(party, rule) for party in self.parties(actor) for rule in self.relevant(party, "call", object)]
        return tuple(
            (party, rule)
            for effect in ("deny", "ask")
            for party, rule in found
            if rule.effect == effect and rule.object.startswith(start)
        )

    def _restricted_tools(self, actor: Actor) -> frozenset[str]:
        """The shared tools that a rule restricts for this caller, and `client.*` if one names any other."""
        found = {name for name in BUILT_IN_TOOLS if self.restrictions(actor, f"tool/{name}")}
        rules = (rule for rule in self.rules if rule.effect != "allow" and rule.object.startswith(CLIENT_TOOLS))
        if any(self.roles.has_link(party, rule.subject) for rule in rules for party in self.parties(actor)):
            found.add("client.*")
        return frozenset(found)

    def _could_allow(self, actor: Actor, action: str, object: str) -> bool:
        """Whether some facts would get this past the policy."""
        for party in self.parties(actor):
            rules = self.candidates(party, action, object)
            best_case = tuple(rule for rule in rules if rule.effect == "allow" or rule.condition is None)
            if self._verdict(party, action, object, False, best_case)[0] == "deny":
                return False
        return True

    def relevant(self, party: Actor, action: str, object: str) -> list[Rule]:
        """The rules that match, but for their conditions."""
        return [rule for rule in self.candidates(party, action, object) if self.applies(party, action, object, rule)]

    def names_read(self, actor: Actor, action: str, object: str) -> frozenset[str]:
        """The facts that this decision could depend on."""
        rules = tuple(rule for party in self.parties(actor) for rule in self.candidates(party, action, object))
        return self._conditions_read(rules) or frozenset()

    def seen(self, party: Actor, action: str, names: Collection[str], facts: Facts) -> Facts:
        """The facts, with those of `names` that are not recorded because they can be worked out."""
        if "budget" in names and action in context.UNBUDGETED:
            facts = {**facts, "budget": context.FIELDS["budget"]}
        if "caller" in names:
            # Roles come from this version, so that a recorded decision can be judged again by another.
            roles = sorted(self.standing(party).binds)
            facts = {**facts, "caller": {"name": party.principal, "team": party.team, "roles": roles}}
        if "session" in names and "session" not in facts:
            # The broker gates a task's tools itself, so a rule that asks for a hook leaves tasks alone.
            is_task = bool(facts.get("task", {}).get("kind"))
            facts = {**facts, "session": context.FIELDS["session"] | {"hooked": is_task}}
        return facts

    def _met(self, party: Actor, action: str, object: str, facts: Facts) -> tuple[Rule, ...]:
        rules = self.candidates(party, action, object)
        if (names := self._conditions_read(rules)) is None:
            return rules
        facts = self.seen(party, action, names, facts)
        return tuple([rule for rule in rules if rule.is_met(facts)])

    def _candidates(self, party: Actor, action: str, object: str) -> tuple[Rule, ...]:
        """Only an index: Casbin would match none of the rules that this leaves out."""
        starts = {object, *(object[:length] + "*" for length in self._start_lengths)}
        found = {
            rule
            for subject in self.standing(party).binds | self._subject_patterns
            for rule_action in (action, "*")
            for start in starts
            for rule in self._index.get((subject, rule_action, start), ())
            if matches(rule.object, object) and self.roles.has_link(party, subject)
        }
        return tuple(sorted(found, key=self._order.__getitem__))


def _names_read(rules: tuple[Rule, ...]) -> frozenset[str] | None:
    """What their conditions look at, or None if they have none."""
    each = [rule.condition.names for rule in rules if rule.condition]
    return frozenset().union(*each) if each else None


def is_private_host(facts: Facts) -> bool:
    return "host" in facts and bool(facts["host"].get("private"))

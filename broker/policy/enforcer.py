"""Casbin under `model.conf`: it matches rules against a request, and works out their effect."""

import ast
import logging
import re
import threading
from collections.abc import Sequence
from pathlib import Path

import casbin

from broker.errors import SetupError, suggest
from broker.policy import hosts
from broker.policy.names import CAN_WAIT
from broker.policy.patterns import matches
from broker.policy.roles import Actor, Roles
from broker.policy.rules import Effect, Rule

log = logging.getLogger(__name__)

MODEL_FILE = "model.conf"
BUILT_IN_MODEL = Path(__file__).with_name(MODEL_FILE).read_text("utf-8")
MAX_MODEL_CHARS = 20_000

# The index leaves out the rules that fail one of these terms, so a matcher without them would lose denials.
_INDEXED = ("g(r.sub, p.sub)", '(p.act == r.act || p.act == "*")', "matches(p.obj, r.obj)", "p.rule in r.met")
# Answers are memoised, so nothing here may read the clock.
_WORDS = (
    *("r.sub", "r.act", "r.obj", "r.private", "r.met", "p.sub", "p.act", "p.obj", "p.eft", "p.rule"),
    *("principal", "groups", "team", "g", "matches", "namesHost", "keyMatch", "regexMatch", "globMatch"),
)


class Enforcer:
    """A Casbin enforcer with the whole role graph, which is given the rules that could match each request."""

    def __init__(self, model: str, links: Sequence[tuple[str, str]]) -> None:
        """Raises `SetupError` for a model that cannot work."""
        self.roles, self._lock = Roles(), threading.Lock()
        try:
            self.missing_guards = [] if model == BUILT_IN_MODEL else _check(model)
            self._casbin = new_casbin(model, self.roles)
            if model != BUILT_IN_MODEL:
                self._try_out()
        except Exception as error:
            fault = error if type(error) is ValueError else f"Casbin cannot use it ({str(error)[:200]})."
            raise SetupError(f"{MODEL_FILE}: {fault} Without this file, the built-in model is used.") from None
        # Casbin's `add_grouping_policies` takes quadratic time.
        for link in links:
            self.roles.add_link(*link)

    def judge(
        self, actor: Actor, action: str, object: str, private: bool, met: tuple[Rule, ...]
    ) -> tuple[Effect, Rule | None]:
        """The effect of these rules, whose conditions hold, and the rule that decides."""
        request = actor, action, object, private
        try:
            # Casbin names the last rule that matches, and admins look for the first.
            allowed, rule = self._enforce(request, [rule for rule in reversed(met) if rule.effect != "ask"])
            if not allowed:
                return "deny", rule
            can_wait = action in CAN_WAIT and object.startswith(CAN_WAIT[action])
            _, asking = self._enforce(request, [rule for rule in reversed(met) if can_wait and rule.effect == "ask"])
        except Exception:
            log.exception("the matcher in model.conf failed, so the request is denied")
            return "deny", next((rule for rule in met if rule.effect == "deny"), None)
        return ("ask", asking) if asking else ("allow", rule)

    def applies(self, actor: Actor, action: str, object: str, rule: Rule) -> bool:
        """Whether the rule matches, but for its condition."""
        try:
            return self._enforce((actor, action, object, False), [rule])[1] is rule
        except Exception:
            return rule.effect != "allow"

    def _enforce(self, request: tuple[Actor, str, str, bool], rules: list[Rule]) -> tuple[bool, Rule | None]:
        # Given no rules, Casbin would try the matcher on an empty one, and allow the request if that matched.
        if not rules:
            return False, None
        met = {rule.place: rule for rule in rules}
        with self._lock:
            self._casbin.clear_policy()
            self._casbin.add_policies([[r.subject, r.action, r.object, r.effect, r.place] for r in rules])
            allowed, deciding = self._casbin.enforce_ex(*request, met.keys())
        return allowed, met[deciding[-1]] if deciding else None

    def _try_out(self) -> None:
        request = Actor("app"), "call", "tool/shell", False
        self._enforce(request, [Rule("*", "*", "*", "allow", None, "")])
        for rule in Rule("*", "*", "*", "deny", None, ""), Rule("app", "call", "tool/shell", "ask", None, ""):
            if not self._enforce(request, [rule])[1]:
                raise ValueError(f'the matcher passes over {rule.effect} rules. Start your term `p.eft != "allow" ||`.')


def new_casbin(model: str, roles: Roles) -> casbin.Enforcer:
    """Empties `roles`."""
    enforcer = casbin.Enforcer(casbin.Enforcer.new_model(text=model))
    enforcer.set_role_manager(roles)
    enforcer.build_role_links()
    enforcer.add_function("matches", matches)
    enforcer.add_function("namesHost", hosts.names)
    return enforcer


def _check(model: str) -> list[str]:
    """Raises ValueError for an edit that cannot work. Returns the built-in guards that it leaves out."""
    if len(model) > MAX_MODEL_CHARS:
        raise ValueError(f"it may have {MAX_MODEL_CHARS} characters.")
    edited, built_in = _definitions(model), _definitions(BUILT_IN_MODEL)
    for key in "rpge":
        if edited.get(key, "").replace(" ", "") != built_in[key].replace(" ", ""):
            section = casbin.Model.section_name_map[key]
            raise ValueError(f"[{section}] must have `{key} = {built_in[key]}`. Only the matcher can change.")
    if edited.keys() != built_in.keys():
        raise ValueError("it must define r, p, g, e and m, and nothing else.")
    matcher = _parsed(edited["m"])
    terms = set(
        map(ast.dump, matcher.values if isinstance(matcher, ast.BoolOp) and type(matcher.op) is ast.And else ())
    )
    missing = [term for term in built_in["m"].split(" && ") if ast.dump(_parsed(term)) not in terms]
    if needed := [term for term in missing if term in _INDEXED]:
        raise ValueError(f"the matcher must keep `{needed[0]}`, joined to the rest by &&. Rules are looked up by it.")
    for word in re.findall(r"\b(?:[rp]\.)?[A-Za-z_]\w*", re.sub(r""""[^"]*"|'[^']*'""", "", edited["m"])):
        if word not in (*_WORDS, "in"):
            raise ValueError(f"{word!r} is not known in the matcher. {suggest(word, _WORDS)}")
    return missing


def _definitions(model: str) -> dict[str, str]:
    """As Casbin reads them, but with `r.sub` where it has `r_sub`."""
    sections = casbin.Enforcer.new_model(text=model).values()
    return {key: re.sub(r"\b([rp])_", r"\1.", each.value) for section in sections for key, each in section.items()}


def _parsed(matcher: str) -> ast.expr:
    """Casbin evaluates a matcher as a Python expression."""
    try:
        return ast.parse(re.sub("!(?!=)", "not ", matcher.replace("&&", "and").replace("||", "or")), mode="eval").body
    except SyntaxError:
        raise ValueError("the matcher is not a whole expression. End each line but its last with `&& \\`.") from None

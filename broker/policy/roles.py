"""Who holds which roles."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from casbin.rbac.default_role_manager import RoleManager

from broker.policy.patterns import matches

TEAM = "team:"
DATA = "data:"
MEMO_SIZE = 8192


class Actor(NamedTuple):
    """Who asks."""

    principal: str
    groups: tuple[str, ...] = ()
    team: str = ""
    """The team that the work belongs to. Without one, the allow rules of all the principal's teams apply."""
    on_behalf_of: str = ""
    person_groups: tuple[str, ...] = ()
    """The groups of the one on whose behalf it works."""


@dataclass(frozen=True, slots=True)
class Standing:
    """All that an actor's roles come to."""

    grants: frozenset[str]
    """The subjects whose allow rules and budgets apply."""
    binds: frozenset[str]
    """The subjects whose deny and ask rules apply: all of them."""
    teams: tuple[str, ...]
    """The teams that the principal can work for."""
    data: tuple[str, ...]
    """The data classes of all that the principal sends."""


class Roles(RoleManager):  # type: ignore[misc]
    """Casbin's role graph, with a walk of our own behind the matcher's `g()`.

    Casbin's walk stops at ten links without a word, and knows nothing of a token's groups or of teams. Its pattern
    matching changes the graph at each check, so that one user's check can change another's.
    """

    def __init__(self) -> None:
        super().__init__()
        self.members: dict[str, None] = {}
        self.names: set[str] = set()
        self._patterns: set[str] = set()
        self.standing = lru_cache(MEMO_SIZE)(self._standing)

    def add_link(self, member: str, role: str) -> None:
        super().add_link(member, role)
        self.members[member] = None
        self.names.add(role)
        if "*" in member:
            self._patterns.add(member)

    def has_link(self, who: Actor | str, subject: str, team: str = "") -> bool:
        """With a team, roles that come only through other teams do not count."""
        actor = Actor(who) if isinstance(who, str) else who
        held = self.standing(Actor(actor.principal, actor.groups, team)).grants if team else self.standing(actor).binds
        return any(matches(subject, name) for name in held) if "*" in subject else subject in held

    def _standing(self, actor: Actor) -> Standing:
        start = (actor.principal, *actor.groups)
        binds = frozenset(self._reach(start))
        nearest = frozenset(self._reach(start, through=lambda name: not name.startswith(TEAM)))
        teams = {name for name in nearest if name.startswith(TEAM)}
        grants = binds
        if actor.team:
            grants = (nearest - teams).union(self._reach(teams & {TEAM + actor.team}))
        return Standing(grants, binds, _named(TEAM, teams), _named(DATA, {name.lower() for name in binds}))

    def path(self, actor: Actor, subject: str, within: frozenset[str]) -> list[str]:
        """The shortest chain of roles from the principal to a rule's subject."""
        reached = self._reach((actor.principal, *actor.groups), through=within.__contains__)
        name = next((name for name in reached if name in within and matches(subject, name)), None)
        chain = []
        while name and name != actor.principal:
            chain.append(name)
            name = reached[name]
        return [actor.principal, *reversed(chain)]

    def _reach(self, start: Iterable[str], through: Callable[[str], bool] = lambda name: True) -> dict[str, str | None]:
        """Each name, with the member that led to it."""
        found: dict[str, str | None] = dict.fromkeys(start)
        pending = deque(found)
        while pending:
            if through(name := pending.popleft()):
                for role in self._above(name):
                    if role not in found:
                        found[role] = name
                        pending.append(role)
        return found

    def _above(self, name: str) -> list[str]:
        # `get_roles` would add a stranger's name to the graph for good.
        members = [name] * (name in self.members) + [pattern for pattern in self._patterns if matches(pattern, name)]
        roles = sorted(role for member in members for role in self.get_roles(member))
        # A data class keeps the spelling that a budget may name. Rules name it in lower case.
        return [*roles, name.lower()] if name.lower().startswith(DATA) else roles


def _named(prefix: str, subjects: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(name.removeprefix(prefix) for name in subjects if name.startswith(prefix)))

"""Who holds which roles, to any depth. Casbin's role manager stops at ten links without a word."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from broker.policy.patterns import matches

TEAM = "team:"
DATA = "data:"


class Actor(NamedTuple):
    principal: str
    groups: tuple[str, ...] = ()
    team: str = ""
    """The team that the work belongs to. Without one, the allow rules of all the principal's teams apply."""
    on_behalf_of: str = ""
    person_groups: tuple[str, ...] = ()
    """The groups of the one on whose behalf it works."""


@dataclass(frozen=True, slots=True)
class Standing:
    grants: frozenset[str]
    """The subjects whose allow rules and budgets apply."""
    binds: frozenset[str]
    """The subjects whose deny and ask rules apply: all of them."""
    teams: tuple[str, ...]
    """The teams that the principal can work for."""
    data: tuple[str, ...]
    """The data classes of all that the principal sends."""


class Roles:
    def __init__(self, links: Iterable[tuple[str, str]]) -> None:
        self.above: dict[str, list[str]] = {}
        for member, role in links:
            self.above.setdefault(member, []).append(role)
        self.names = {role for roles in self.above.values() for role in roles}
        self._patterns = [member for member in self.above if "*" in member]

    def standing(self, actor: Actor) -> Standing:
        start = (actor.principal, *actor.groups)
        binds = frozenset(self._reach(start))
        nearest = frozenset(self._reach(start, through=lambda name: not name.startswith(TEAM)))
        teams = {name for name in nearest if name.startswith(TEAM)}
        grants = binds
        if actor.team:
            grants = (nearest - teams).union(self._reach(teams & {TEAM + actor.team}))
        return Standing(grants, binds, _named(TEAM, teams), _named(DATA, binds))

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
                for member in (name, *(pattern for pattern in self._patterns if matches(pattern, name))):
                    for role in self.above.get(member, ()):
                        if role not in found:
                            found[role] = name
                            pending.append(role)
        return found


def _named(prefix: str, subjects: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(name.removeprefix(prefix) for name in subjects if name.startswith(prefix)))

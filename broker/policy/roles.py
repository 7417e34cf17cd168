"""Who holds which roles, to any depth. Casbin's role manager stops at ten links without a word."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

TEAM = "team:"


@dataclass(frozen=True, slots=True)
class Actor:
    principal: str
    groups: tuple[str, ...] = ()
    team: str = ""
    """The team that the work belongs to. Without one, the allow rules of all the principal's teams apply."""


@dataclass(frozen=True, slots=True)
class Standing:
    grants: frozenset[str]
    """The subjects whose allow rules and budgets apply."""
    binds: frozenset[str]
    """The subjects whose deny and ask rules apply: all of them."""
    teams: tuple[str, ...]
    """The teams that the principal can work for."""


class Roles:
    def __init__(self, links: Iterable[tuple[str, str]]) -> None:
        self.above: dict[str, list[str]] = {}
        for member, role in links:
            self.above.setdefault(member, []).append(role)

    def standing(self, actor: Actor) -> Standing:
        start = (actor.principal, *actor.groups)
        binds = self._reach(start, through=lambda name: True)
        nearest = self._reach(start, through=lambda name: not name.startswith(TEAM))
        teams = {name for name in nearest if name.startswith(TEAM)}
        grants = binds
        if actor.team:
            own = teams & {TEAM + actor.team}
            grants = (nearest - teams) | self._reach(own, through=lambda name: True)
        return Standing(grants, binds, tuple(sorted(team.removeprefix(TEAM) for team in teams)))

    def _reach(self, start: Iterable[str], through: Callable[[str], bool]) -> frozenset[str]:
        found, pending = set(), list(start)
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                if through(name):
                    pending += self.above.get(name, ())
        return frozenset(found)

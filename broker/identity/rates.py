"""Rate and concurrency limits. They are counted in the store, so they hold across nodes and restarts."""

from collections.abc import Iterable, Mapping
from math import ceil
from typing import NamedTuple

from broker.config.limits import RateLimitConfig
from broker.errors import BrokerError
from broker.journal import workload
from broker.store import Db
from broker.util import clock

MINUTE_US = 60_000_000
BUSY_RETRY_S = 2


class Party(NamedTuple):
    """Someone whose rate limits a piece of work counts against."""

    principal: str
    teams: tuple[str, ...]
    subjects: frozenset[str]


class Allowance(NamedTuple):
    """One setting of one rate limit, for one team or principal, or for all."""

    name: str
    setting: str
    member: str
    most: int

    @property
    def account(self) -> str:
        return f"{self.name}/{self.setting}/{self.member}"

    def refusal(self, code: str, retry_after_s: int) -> BrokerError:
        detail = (
            f"The limit {self.name!r} allows {self.most} {self.setting.replace('_', ' ')}. Try again in "
            f"{retry_after_s} s, or have an admin raise rate_limits.{self.name}.{self.setting}."
        )
        return BrokerError(429, code, detail, retry_after_s=retry_after_s, limit=self.name)


def covering(limits: Mapping[str, RateLimitConfig], setting: str, parties: Iterable[Party]) -> set[Allowance]:
    found = set()
    for party in parties:
        for name, limit in limits.items():
            if (most := getattr(limit, setting)) and (limit.subject == "*" or limit.subject in party.subjects):
                own = (party.principal,)
                members = {None: ("",), "principal": own, "team": [f"team:{team}" for team in party.teams] or own}
                found |= {Allowance(name, setting, member, most) for member in members[limit.each]}
    return found


def take(db: Db, allowances: Iterable[Allowance]) -> None:
    """A minute's worth may come at once, and the allowance then refills evenly."""
    now_us = clock.now_ms() * 1000
    for allowance in allowances:
        row = db.one("SELECT whole_us FROM rates WHERE account = ?", allowance.account)
        whole_us = max(row["whole_us"] if row else 0, now_us) + MINUTE_US // allowance.most
        if (early_us := whole_us - now_us - MINUTE_US) > 0:
            raise allowance.refusal("rate_limited", ceil(early_us / 1_000_000))
        db.run(
            "INSERT INTO rates (account, whole_us) VALUES (?, ?) "
            "ON CONFLICT (account) DO UPDATE SET whole_us = excluded.whole_us",
            *(allowance.account, whole_us),
        )


def occupy(db: Db, allowances: Iterable[Allowance], task_id: str) -> None:
    for allowance in allowances:
        if not workload.take_slot(db, allowance.account, task_id, allowance.most):
            raise allowance.refusal("too_many_tasks", BUSY_RETRY_S)

"""Which accounts pay for a piece of work. An account is a task's limit, or one window of a budget."""

from collections.abc import Iterable, Mapping
from datetime import UTC, date, datetime, time, timedelta
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

import orjson
from msgspec import Struct

from broker.config.limits import BudgetConfig, Period
from broker.util import clock
from broker.util.money import to_nano

FOREVER_MS = clock.to_ms(datetime(9999, 1, 1, tzinfo=UTC))
MINUTE_MS = 60_000


class Account(Struct, frozen=True):
    """A limit that money is held in and spent from."""

    key: str
    limit: int
    budget: str | None = None
    window_ms: int = 0
    member: str = ""
    source: "Budgets | None" = None


def task_account(task_id: str, limit: int) -> Account:
    return Account(task_id, limit)


def is_budget(account_key: str) -> bool:
    return "/" in account_key


class Coverage(NamedTuple):
    """The settings that decide which spending a budget counts."""

    subject: str
    per: Period
    each: str | None
    timezone: str


class Budgets:
    """One version of all the budgets."""

    def __init__(self, configs: Mapping[str, BudgetConfig]) -> None:
        self.configs = configs
        self.coverages = {name: Coverage(b.subject, b.per, b.each, b.timezone.key) for name, b in configs.items()}
        self.is_open = False
        """Whether the balances in the store are known to match these budgets."""
        self._in_minute = lru_cache(1024)(self._accounts)
        self._by_subject: dict[str, list[str]] = {}
        for name, budget in configs.items():
            self._by_subject.setdefault(budget.subject, []).append(name)

    def covering(self, principal: str, subjects: Iterable[str], labels: Mapping[str, str], at_ms: int) -> list[Account]:
        everything = ("*", *subjects, *(f"label:{key}={value}" for key, value in labels.items()))
        names = (name for subject in everything for name in self._by_subject.get(subject, ()))
        return [self.account(name, principal, at_ms) for name in names]

    def paid_by(self, payers: str, labels: str, at_ms: int) -> tuple[Account, ...]:
        """The accounts for these columns of a ledger row. One that is nobody's counts against no principal's share."""
        return self._in_minute(payers, labels, at_ms - at_ms % MINUTE_MS)

    def _accounts(self, payers: str, labels: str, at_ms: int) -> tuple[Account, ...]:
        found = {
            account.key: account
            for principal, subjects in orjson.loads(payers).items()
            for account in self.covering(principal, subjects, orjson.loads(labels), at_ms)
        }
        return tuple(a for a in found.values() if a.member or not self.configs[str(a.budget)].each)

    def account(self, name: str, principal: str, at_ms: int) -> Account:
        budget = self.configs[name]
        member = principal if budget.each else ""
        start_ms, _ = window(budget.per, budget.timezone, at_ms)
        return Account(f"{name}/{start_ms}/{member}", to_nano(budget.limit_usd), name, start_ms, member, self)


def window(per: Period, zone: ZoneInfo, at_ms: int) -> tuple[int, int]:
    """The start and end of the calendar period round a moment. Weeks start on Monday."""
    return (0, FOREVER_MS) if per == "total" else _window(per, zone, at_ms // MINUTE_MS)


@lru_cache(1024)
def _window(per: Period, zone: ZoneInfo, minute: int) -> tuple[int, int]:
    def midnight(day: date) -> int:
        return clock.to_ms(datetime.combine(day, time(), zone))

    today = clock.to_datetime(minute * MINUTE_MS).astimezone(zone).date()
    if per == "month":
        first = today.replace(day=1)
        return midnight(first), midnight((first + timedelta(days=32)).replace(day=1))
    first = today - timedelta(days=today.weekday()) if per == "week" else today
    return midnight(first), midnight(first + timedelta(days=7 if per == "week" else 1))

"""The stretch of days that a report covers, and the one that it is compared with."""

from calendar import monthrange
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from pydantic import BaseModel, Field

from broker.errors import BrokerError
from broker.util import clock

DAY = timedelta(1)
PRESETS = {"7d": "7 days", "30d": "30 days", "month": "This month", "last-month": "Last month", "12m": "12 months"}
MAX_DAYS = 3660
Day = Annotated[date, Field(ge=date(1990, 1, 1), le=date(2900, 1, 1))]


class _Days(BaseModel):
    first: Day | None = None
    last: Day | None = None


class _Asked(_Days):
    period: Literal["7d", "30d", "month", "last-month", "12m"] = "30d"
    tz: ZoneInfo = Field(default_factory=lambda: ZoneInfo("UTC"))


@dataclass(frozen=True)
class Period:
    first: date
    last: date
    zone: ZoneInfo
    preset: str | None = None

    @classmethod
    def asked(cls, query: Mapping[str, str]) -> "Period":
        asked = _Asked.model_validate(query)
        today = _today(asked.tz)
        if asked.first or asked.last:
            last = asked.last or today
            period = cls(asked.first or last - 29 * DAY, last, asked.tz)
            if not 0 < period.days <= MAX_DAYS:
                detail = f"The last day must be on or after the first, and within {MAX_DAYS:,} days of it."
                raise BrokerError(422, "invalid_request", detail)
            return period
        month = today.replace(day=1)
        spans = {
            "7d": (today - 6 * DAY, today),
            "30d": (today - 29 * DAY, today),
            "month": (month, today),
            "last-month": (_months_back(month, 1), month - DAY),
            "12m": (_months_back(month, 11), today),
        }
        return cls(*spans[asked.period], asked.tz, asked.period)

    @property
    def days(self) -> int:
        return (self.last - self.first).days + 1

    @property
    def days_so_far(self) -> int:
        """Days that are still to come have no spend, and would lower an average."""
        return max((min(self.last, _today(self.zone)) - self.first).days + 1, 1)

    @property
    def grain(self) -> str:
        return "day" if self.days <= 45 else "week" if self.days <= 80 else "month"

    @property
    def before(self) -> "Period":
        """Months are compared with months, and a month so far with the same days of the last."""
        is_whole = self.first.day == 1 and (self.last + DAY).day == 1 and self.preset not in ("7d", "30d")
        if not (is_whole or self.preset in ("month", "12m")):
            first = self.first - self.days * DAY
            return Period(first, first + (self.days_so_far - 1) * DAY, self.zone)
        months = (self.last.year - self.first.year) * 12 + self.last.month - self.first.month + 1
        reached = self.first + (self.days_so_far - 1) * DAY
        last = self.first - DAY if is_whole and reached == self.last else _months_back(reached, months)
        return Period(_months_back(self.first, months), last, self.zone)

    def bounds(self) -> dict[str, str]:
        """As the API takes them."""
        return {"from": str(self.first), "to": str(self.last + DAY)}

    def buckets(self) -> dict[str, str]:
        """The label of each day, week or month, by the name that reports give it."""
        days = [self.first + number * DAY for number in range(self.days)]
        if self.grain == "month":
            return {f"{day:%Y-%m}": f"{day:%b %Y}" for day in days}
        starts = days if self.grain == "day" else [day - day.weekday() * DAY for day in days]
        return {str(day): f"{day.day} {day:%b}" for day in starts}

    def __str__(self) -> str:
        first = f"{self.first.day} {self.first:%b}" + f" {self.first.year}" * (self.first.year != self.last.year)
        return f"{first} to {self.last.day} {self.last:%b %Y}"


def day_bounds(query: Mapping[str, str], zone: ZoneInfo) -> dict[str, datetime]:
    """`from` and `to` for a list, whose `first` and `last` day may each be left open."""
    days = _Days.model_validate(query)
    if days.first and days.last and days.last < days.first:
        raise BrokerError(422, "invalid_request", "The last day must be on or after the first.")
    bounds = {"from": days.first, "to": days.last and days.last + DAY}
    return {name: datetime.combine(day, time(), zone) for name, day in bounds.items() if day}


def _today(zone: ZoneInfo) -> date:
    return clock.to_datetime(clock.now_ms()).astimezone(zone).date()


def _months_back(day: date, months: int) -> date:
    year, month = divmod(day.year * 12 + day.month - 1 - months, 12)
    return date(year, month + 1, min(day.day, monthrange(year, month + 1)[1]))

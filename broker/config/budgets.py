"""`budgets:`."""

from typing import Literal
from zoneinfo import ZoneInfo

from pydantic import Field

from broker.config.base import Section
from broker.money import Usd

Period = Literal["day", "week", "month", "total"]


class BudgetConfig(Section):
    subject: str = Field(alias="for", min_length=1)
    """A principal, a role, `label:KEY=VALUE` or `*`."""
    limit_usd: Usd
    per: Period = "month"
    each: Literal["principal"] | None = None
    timezone: ZoneInfo = ZoneInfo("UTC")

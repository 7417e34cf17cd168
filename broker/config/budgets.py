"""`budgets:`."""

from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, Field

from broker.config.base import Section
from broker.money import Usd
from broker.shapes import ShortText

Period = Literal["day", "week", "month", "total"]
# A number is refused, since YAML would have read 0042 as 42.
CostCentre = Annotated[ShortText, AfterValidator(str.strip)]


class BudgetConfig(Section):
    subject: str = Field(alias="for", min_length=1)
    """A principal, a role, `label:KEY=VALUE` or `*`."""
    limit_usd: Usd
    per: Period = "month"
    each: Literal["principal"] | None = None
    timezone: ZoneInfo = ZoneInfo("UTC")

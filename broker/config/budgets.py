"""`budgets:`."""

import re
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from pydantic import BeforeValidator, Field, field_validator

from broker.config.base import Section
from broker.money import Usd
from broker.shapes import ShortText

Period = Literal["day", "week", "month", "total"]


def _as_written(code: object) -> str:
    if not isinstance(code, str):
        raise ValueError("put quotes round it, since YAML reads 0042 as 42")
    return code.strip()


CostCentre = Annotated[ShortText, BeforeValidator(_as_written)]


class BudgetConfig(Section):
    subject: str = Field(alias="for", min_length=1)
    """A principal, a role, `label:KEY=VALUE` or `*`."""
    limit_usd: Usd
    per: Period = "month"
    each: Literal["principal"] | None = None
    timezone: ZoneInfo = ZoneInfo("UTC")

    @field_validator("subject")
    @classmethod
    def _can_cover_something(cls, subject: str) -> str:
        if subject.startswith("label:"):
            if not re.fullmatch(r"label:[\w.-]+=.+", subject):
                raise ValueError("write a label as label:KEY=VALUE")
        elif "*" in subject and subject != "*":
            raise ValueError("a budget takes no pattern; name one principal or role, or write * alone")
        return subject

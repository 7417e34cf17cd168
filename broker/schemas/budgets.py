from decimal import Decimal
from typing import Literal

from pydantic import ConfigDict, Field

from broker.schemas import Incoming, Outgoing, Page, ShortText, UsdText


class WaitingTask(Outgoing):
    task_id: str
    principal: str
    team: str | None
    needed_usd: UsdText
    """What its next call may cost."""


class TopUpView(Outgoing):
    id: str
    at: str
    by: str
    amount_usd: UsdText
    reason: str
    undone_by: str | None


class BudgetRequestView(Outgoing):
    id: str
    at: str
    by: str
    amount_usd: UsdText
    reason: str
    status: Literal["open", "granted", "declined"]


class BudgetView(Outgoing):
    """The amounts are null in a shared budget whose spend you may not read."""

    model_config = ConfigDict(populate_by_name=True)

    name: str
    subject: str = Field(serialization_alias="for")
    principal: str | None
    """Whose share this is, in a budget with `each`."""
    each: str | None
    per: str
    timezone: str
    window_start: str | None
    window_end: str | None
    renews_on: str | None
    """The first day of the next window, in `timezone`."""
    status: Literal["on_track", "at_risk", "used_up", "has_room", "covers_nobody"]
    """`used_up` once it stops work, even with a little left. Without the amounts, it is that or `has_room`."""
    covers_you: bool = False
    version: str | None = None
    """Of its settings, for `base` when you change them."""
    warning: str | None = None
    limit_usd: UsdText | None = None
    """Includes the window's top-ups."""
    topped_up_usd: UsdText | None = None
    spent_usd: UsdText | None = None
    held_usd: UsdText | None = None
    remaining_usd: UsdText | None = None
    forecast_usd: UsdText | None = None
    """At the window's end, at the rate so far."""
    runs_out_at: str | None = None
    """Null if the forecast is within the limit, or it is used up."""
    needed_usd: UsdText | None = None
    """The least top-up with which the work that it has stopped could make its next call."""
    waiting_tasks: int = 0
    """Without the amounts, this and the lists below have only your own."""
    waiting: list[WaitingTask] = Field(default_factory=list)
    """The oldest 10."""
    top_ups: list[TopUpView] = Field(default_factory=list)
    requests: list[BudgetRequestView] = Field(default_factory=list)


class BudgetList(Page[BudgetView]):
    warnings: list[str]


class BudgetSettings(Incoming):
    model_config = ConfigDict(populate_by_name=True)

    subject: ShortText = Field(alias="for", min_length=1)
    """A principal, a role, `label:KEY=VALUE` or `*`."""
    limit_usd: Decimal = Field(ge=0, le=10**9, decimal_places=9)
    per: Literal["day", "week", "month", "total"] = "month"
    each: Literal["principal"] | None = None
    timezone: ShortText = "UTC"
    base: ShortText | None = None
    """The `version` that you read, or "" for a new budget. If it has changed since, nothing is saved."""


class Confirmable(Incoming):
    confirm: bool = False
    """Needed for a top-up that is over $100 and over the budget's own limit, or for a name that nobody has yet."""


class TopUpRequest(Confirmable):
    amount_usd: Decimal = Field(gt=0, le=10**7, decimal_places=9)
    principal: ShortText | None = None
    """Whose share, in a budget with `each`."""
    reason: ShortText = ""


class BudgetRequest(Incoming):
    amount_usd: Decimal = Field(gt=0, le=10**7, decimal_places=9)
    reason: ShortText = ""


class BudgetAnswer(Confirmable):
    decision: Literal["grant", "decline"]

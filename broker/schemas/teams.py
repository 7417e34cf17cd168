from decimal import Decimal

from pydantic import Field

from broker.schemas import Incoming, Name, Outgoing, ShortText
from broker.schemas.identity import MAX_LIFETIME_S, NewKey


class TeamRequest(Incoming):
    name: Name
    members: list[ShortText] = Field(default_factory=list, max_length=500)
    executors: list[Name] = Field(default_factory=list, max_length=100)
    """Those that it may run. One whose tools the broker cannot gate also gets `delegate`."""
    models: list[Name] = Field(default_factory=list, max_length=100)
    tools: list[Name] = Field(default_factory=list, max_length=100)
    limit_usd: Decimal | None = Field(default=None, ge=0, le=10**9, decimal_places=9)
    """Makes a monthly budget with the team's name."""
    timezone: ShortText = "UTC"
    key_for: ShortText | None = None
    """A new principal, which joins the team and gets its first key."""
    expires_in_s: int | None = Field(default=None, gt=0, le=MAX_LIFETIME_S)


class NewTeam(Outgoing):
    name: str
    rules: str
    """The lines that were added to the policy."""
    budget: str | None
    key: NewKey | None

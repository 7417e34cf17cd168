from typing import Literal

from pydantic import Field

from broker.schemas import Incoming, Outgoing, PageQuery, ShortText
from broker.schemas.policy import RuleView

MAX_LIFETIME_S = 100 * 365 * 86_400
DEFAULT_GRACE_S = 3600


class CallerView(Outgoing):
    principal: str
    teams: list[str]
    roles: list[str]
    key_id: str | None


class KeyRequest(Incoming):
    principal: ShortText
    expires_in_s: int | None = Field(default=None, gt=0, le=MAX_LIFETIME_S)
    """Default: it does not expire."""


class Rotation(Incoming):
    grace_s: int = Field(default=DEFAULT_GRACE_S, ge=0, le=MAX_LIFETIME_S)
    """How long the old key goes on working."""


class KeyQuery(PageQuery):
    principal: ShortText | None = None
    search: ShortText | None = None
    """A part of the principal or the id, in any letter case."""


class KeyView(Outgoing):
    id: str
    principal: str
    status: Literal["active", "expired", "revoked"]
    created_at: str
    expires_at: str | None
    last_used_at: str | None
    """To the minute."""
    revoked_at: str | None


class KeyDetail(KeyView):
    teams: list[str]
    roles: list[str]
    rules: list[RuleView]
    """Each rule of the policy that applies to its principal."""
    budgets: list[str]


class NewKey(KeyView):
    key: str
    """Shown only this once."""

from typing import Any

from pydantic import Field

from broker.schemas import NumberedPageQuery, Outgoing, PageQuery, ShortText, UsdText
from broker.schemas.policy import Effect


class SessionQuery(PageQuery):
    cursor: str | None = Field(default=None, pattern=r"^\d{1,15}:\w{1,40}$")
    principal: ShortText | None = None
    team: ShortText | None = None
    name: ShortText | None = None
    client: ShortText | None = None
    repo: ShortText | None = None


class SessionView(Outgoing):
    id: str
    name: str
    """What its agent calls it. Ledger rows have this as their `session`."""
    principal: str
    team: str | None
    client: str | None
    repo: str | None
    started_at: str
    last_call_at: str
    model_calls: int
    cost_usd: UsdText


class JudgedCallQuery(NumberedPageQuery):
    effect: Effect | None = None


class JudgedCall(Outgoing):
    seq: int
    """Its place in the audit log."""
    at: str
    tool: str
    args: dict[str, Any] | None
    """Null once they are erased."""
    effect: Effect
    rule: str | None
    approval_id: str | None
    approval_status: str | None

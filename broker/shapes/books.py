from datetime import datetime
from typing import Any

from pydantic import ConfigDict, Field

from broker.shapes import Incoming, NumberedPageQuery, Outgoing, ShortText, UsdText


class LedgerQuery(NumberedPageQuery):
    task: ShortText | None = None


class LedgerRowView(Outgoing):
    seq: int
    at: str
    type: str
    basis: str
    principal: str
    team: str | None
    labels: dict[str, str]
    trace_id: str | None
    task_id: str | None
    attempt: int
    kind: str | None
    executor: str | None
    model: str | None
    provider: str | None
    tool: str | None
    cost_usd: UsdText
    input_tokens: int
    """Includes cache reads and writes."""
    cache_read_tokens: int
    cache_write_tokens: int
    output_tokens: int
    """Includes reasoning."""
    reasoning_tokens: int
    request_id: str | None
    outcome: str | None
    stop_reason: str | None
    detail: dict[str, Any]


class SpendQuery(Incoming):
    by: ShortText = "team"
    """Dimensions, with commas between them."""
    start: datetime | None = Field(default=None, alias="from")
    end: datetime | None = Field(default=None, alias="to")


class SpendRow(Outgoing):
    """Also has a field for each dimension asked for."""

    model_config = ConfigDict(extra="allow")

    cost_usd: UsdText
    input_tokens: int
    output_tokens: int

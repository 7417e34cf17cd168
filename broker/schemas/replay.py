from typing import Any, Literal

from pydantic import Field

from broker.schemas import NumberedPageQuery, Outgoing, UsdText


class StepQuery(NumberedPageQuery):
    limit: int = Field(default=20, ge=1, le=100)
    """Each model step holds its whole conversation, so a page also ends after 8 MB."""


class Step(Outgoing):
    seq: int
    """The event that began it."""
    at: str
    type: Literal["model", "tool"]
    name: str
    request: dict[str, Any]
    """The model request as the executor made it, or the tool's arguments."""
    result: dict[str, Any] | None
    """Null if none was recorded."""
    error: str | None = None
    purpose: str | None = None
    output_cap: int | None = None
    """What the meter set in the request."""
    cost_usd: UsdText | None = None
    basis: str | None = None
    """How the cost is known, as in the ledger."""
    effect: str | None = None
    rule: str | None = None


class Difference(Outgoing):
    seq: int | None
    place: str
    recorded: Any
    now: Any


class Rerun(Outgoing):
    steps: int
    """How many model and tool calls went the same way."""
    difference: Difference | None

from typing import Any, Literal

from pydantic import Field

from broker.shapes import Incoming, Outgoing


class ApprovalView(Outgoing):
    id: str
    task_id: str
    principal: str
    team: str | None
    tool: str | None
    """Null when it is the submission itself that waits."""
    args: dict[str, Any]
    rule: str
    expires_at: str


class ApprovalAnswer(Incoming):
    decision: Literal["approve", "deny"]
    reason: str = Field(default="", max_length=4000, pattern=r"^[^\x00]*$")

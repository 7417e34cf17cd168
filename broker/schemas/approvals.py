from typing import Any, Literal

from pydantic import Field

from broker.schemas import Incoming, Outgoing


class MessageView(Outgoing):
    text: str
    by: str
    at: str


class ApprovalSession(Outgoing):
    id: str | None
    """Null, like `name`, where the caller has named no session."""
    name: str | None
    client: str | None
    repo: str | None


class ApprovalView(Outgoing):
    id: str
    status: Literal["pending", "approved", "denied", "expired", "withdrawn"]
    """It is withdrawn when its task ends first."""
    task_id: str | None
    """Null for a call of an agent that the broker did not start. So are `title` and `kind`."""
    title: str | None
    kind: str | None
    session: ApprovalSession | None = None
    principal: str
    on_behalf_of: str | None
    team: str | None
    tool: str | None
    """Null when it is the submission itself that waits."""
    args: dict[str, Any]
    """The exact call or, for a submission, the request with the limits that it would run under."""
    diff: str | None
    """For `edit_file`, and for a pending `write_file`."""
    messages: list[MessageView] = Field(default_factory=list)
    """All that people have said to the task, oldest first."""
    agent_reason: str | None = None
    """What the task's model wrote beside the call. Nothing has checked it."""
    rule: str
    requested_at: str
    expires_at: str
    decided_by: str | None
    reason: str | None


class DecisionView(Outgoing):
    """A decided approval, as a line of a list."""

    id: str
    status: Literal["approved", "denied"]
    tool: str | None
    args: dict[str, Any]
    principal: str
    requested_at: str
    decided_by: str
    reason: str


class ApprovalCount(Outgoing):
    pending: int


class ApprovalAnswer(Incoming):
    decision: Literal["approve", "deny"]
    reason: str = Field(default="", max_length=4000, pattern=r"^[^\x00]*$")
    messages_seen: int | None = Field(default=None, ge=0)
    """How many `messages` the approver has read. Default: those from before the request."""

from pydantic import Field

from broker.schemas import Incoming, Outgoing, ShortText


class PauseRequest(Incoming):
    subject: ShortText = Field(default="*", alias="for", min_length=1)
    """A principal, `team:NAME` or another role. `*` is everyone."""
    reason: ShortText = ""
    """Everyone who is refused sees it."""


class UnpauseRequest(Incoming):
    subject: ShortText = Field(default="*", alias="for", min_length=1)


class PauseView(Outgoing):
    subject: str = Field(serialization_alias="for")
    reason: str | None
    by: str
    at: str

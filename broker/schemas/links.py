from pydantic import Field

from broker.schemas import Incoming, Outgoing, ShortText


class LinkRequest(Incoming):
    name: str = Field(pattern=r"^@?[\w.-]{1,100}$")
    """Your account's name there. In Slack, your member ID."""
    team: ShortText | None = None
    """Which team pays, if you are in several."""


class LinkQuery(Incoming):
    principal: ShortText | None = None
    """Someone else, which needs `admin keys`."""


class LinkView(Outgoing):
    service: str
    name: str | None
    linked_at: str | None
    proof: str | None = None
    """What to post from that account within an hour. It is shown once."""

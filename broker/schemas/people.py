from broker.schemas import Incoming, Outgoing, PageQuery, ShortText


class SignInQuery(PageQuery):
    principal: ShortText | None = None
    """Default: you."""


class SignInView(Outgoing):
    id: str
    principal: str
    client: str
    """`console`, `link`, or what a device calls itself."""
    key_id: str | None
    """The key that opened it, and with which it ends."""
    created_at: str | None
    renewed_at: str | None
    expires_at: str
    is_current: bool
    """This request came through it."""


class PeopleQuery(PageQuery):
    search: ShortText = ""
    """Part of a principal, in any letter case."""


class PersonView(Outgoing):
    principal: str
    teams: list[str]
    roles: list[str]
    groups: list[str]
    """As the identity provider last gave them."""
    keys: int
    """How many are active."""
    last_seen_at: str | None
    sign_ins: list[SignInView]


class ConnectionQuery(Incoming):
    principal: ShortText | None = None
    """Default: you."""


class ConnectionView(Outgoing):
    connector: str
    principal: str
    connected_at: str | None
    """Null until the person has connected their account."""

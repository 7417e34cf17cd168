from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from broker.schemas import Incoming, JsonObject, NumberedPageQuery, Outgoing, ShortText
from broker.schemas.books import Moment

Effect = Literal["allow", "deny", "ask"]
Action = Literal["submit", "run", "delegate", "call", "connect", "approve", "read", "impersonate", "admin"]


class PolicyView(Outgoing):
    version: str
    loaded_at: str
    reload_error: str | None
    """Why the config and policy files, as they are now, are not in force."""
    rules: int
    warnings: list[str]
    files: dict[str, str]


class Question(Incoming):
    principal: ShortText | None = None
    """Default: you."""
    action: Action
    object: str = Field(min_length=1, max_length=500)
    team: ShortText | None = None
    groups: list[ShortText] = Field(default_factory=list, max_length=100)
    """Roles that an OIDC token would bring."""
    on_behalf_of: ShortText | None = None
    context: JsonObject = Field(default_factory=dict)
    """What conditions see, laid over what the config says: such as {"args": {"amount": 500}}."""


class RuleFinding(Outgoing):
    rule: str
    principal: str
    role_path: list[str]
    met: bool
    condition_error: str | None


class Explanation(Outgoing):
    effect: Effect
    reason: str
    rule: str | None
    role_path: list[str]
    """From the principal to the deciding rule's subject."""
    roles: list[str]
    considered: list[RuleFinding]
    """Every rule that matches but for its condition."""
    version: str


class Draft(Incoming):
    files: dict[ShortText, str] = Field(min_length=1, max_length=100)
    """The whole proposed policy: each file's text, by name. Without `model.conf`, the model in force stays."""
    start: datetime | None = Field(default=None, alias="from")
    """Default: a week before the end."""
    end: datetime | None = Field(default=None, alias="to")


class Change(Outgoing):
    change: Literal["gains", "loses"]
    principal: str
    team: str | None
    action: str
    object: str
    was: Effect
    becomes: Effect
    rule: str | None
    """The draft's deciding rule."""
    count: int
    last_task_id: str | None


class PolicyDiff(Outgoing):
    version: str
    judged: int
    changed: int
    skipped: int
    """Decisions that a condition would need to see, but whose facts have been erased."""
    changes: list[Change]
    """Losses first, and the commonest first; 1,000 at most."""
    warnings: list[str]


class AuditQuery(NumberedPageQuery):
    type: Literal["decision", "admin"] | None = None
    principal: ShortText | None = None
    task: ShortText | None = None
    action: ShortText | None = None
    effect: Effect | None = None
    start: Moment | None = Field(default=None, alias="from")
    """A month, a date or a time, in UTC unless it has an offset."""
    end: Moment | None = Field(default=None, alias="to")
    """Is not included."""
    after: int | None = Field(default=None, ge=0, le=2**62)
    """Reads onward from this `seq`, oldest first. 0 is the beginning."""
    facts: bool = False
    """Adds what was judged, such as a tool's arguments, for the teams whose tasks you may read."""


class AuditEntry(Outgoing):
    seq: int
    at: str
    type: str
    principal: str
    team: str | None
    task_id: str | None
    session: str | None = None
    """On the decisions about a session's tool calls."""
    action: str
    object: str
    effect: str | None
    rule: str | None
    policy: str | None
    detail: dict[str, Any]
    facts: dict[str, Any] | None = None

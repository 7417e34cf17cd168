from datetime import datetime
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo

from pydantic import Field

from broker.schemas import Incoming, JsonObject, NumberedPageQuery, Outgoing, ShortText
from broker.schemas.books import Moment

Effect = Literal["allow", "deny", "ask"]
Action = Literal[
    "submit",
    "run",
    "delegate",
    "call",
    "connect",
    "deliver",
    "approve",
    "read",
    "watch",
    "control",
    "impersonate",
    "admin",
]


class RuleView(Outgoing):
    subject: str
    action: str
    object: str
    effect: Effect
    condition: str | None
    place: str


class PolicyFiles(Outgoing):
    version: str
    files: dict[str, str]


class PolicyView(Outgoing):
    version: str
    loaded_at: str
    reload_error: str | None
    """Why the config and policy files, as they are now, are not in force."""
    rules: int
    warnings: list[str]
    files: dict[str, str]
    tests: PolicyFiles
    on_disk: PolicyFiles | None
    """The files as they are now, if those are not in force."""
    read_only: str | None
    """Why the broker cannot save them, if it cannot."""


class Question(Incoming):
    principal: ShortText | None = None
    """Default: you."""
    action: Action
    object: str = Field(min_length=1, max_length=500)
    team: ShortText | None = None
    groups: list[ShortText] = Field(default_factory=list, max_length=100)
    """Roles that an OIDC token would bring. Default: those that the person last signed in with."""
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
    groups: list[str]
    """The roles from single sign-on that were taken into account."""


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
    reason: str | None
    """Why the draft denies it."""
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


class CaseResult(Outgoing):
    place: str
    name: str
    expected: Effect | None = None
    got: Effect | None = None
    reason: str
    passed: bool


TestFiles = Annotated[dict[ShortText, str], Field(max_length=100)]
"""All files of test cases: one that is left out is deleted."""


class DraftWithTests(Draft):
    tests: TestFiles | None = None


class PolicyReview(PolicyDiff):
    diff: str
    """Of the text, against the policy in force."""
    tests: int
    failed_tests: list[CaseResult]
    locks_you_out: bool
    """It would take away your own `admin policy`, so you cannot save it."""


class Rollback(Incoming):
    base: ShortText
    """The `version` of the files on disk when you read them. If they have changed since, nothing is saved."""
    ignore_tests: bool = False


class PolicySave(Rollback):
    files: dict[ShortText, str] = Field(min_length=1, max_length=100)
    """The whole policy: a CSV file that is left out is deleted. Without `model.conf`, the model in force stays."""
    note: ShortText = ""
    tests: TestFiles | None = None
    tests_base: ShortText = ""
    """With `tests`, their `version` when you read them."""


class PolicyVersion(Outgoing):
    number: int
    version: str
    at: str
    author: str | None
    """Null for an edit on disk."""
    note: str


class VersionDetail(PolicyVersion):
    files: dict[str, str]
    diff: str
    """Against the version before it."""


class AuditFilters(Incoming):
    type: Literal["decision", "admin", "budget"] | None = None
    """`budget` is a refusal for lack of money."""
    principal: ShortText | None = None
    task: ShortText | None = None
    action: ShortText | None = None
    effect: Effect | None = None
    start: Moment | None = Field(default=None, alias="from")
    """A month, a date or a time, in UTC unless it has an offset."""
    end: Moment | None = Field(default=None, alias="to")
    """Is not included."""
    rights_checks: bool = True
    """False leaves out the allowed `admin` and `approve` decisions, which say only that someone had the right."""


class AuditQuery(NumberedPageQuery, AuditFilters):
    after: int | None = Field(default=None, ge=0, le=2**62)
    """Reads onward from this `seq`, oldest first. 0 is the beginning."""
    facts: bool = False
    """Adds what was judged, such as a tool's arguments, for the teams whose tasks you may read."""


class AuditExportQuery(AuditFilters):
    format: Literal["csv", "xlsx"] = "csv"
    tz: ZoneInfo = Field(default_factory=lambda: ZoneInfo("UTC"))
    """Of `from` and `to`, and of the times in the file."""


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
    summary: str
    """Who did or was refused what, and why, in plain words."""
    detail: dict[str, Any]
    facts: dict[str, Any] | None = None

import base64
from typing import Any, Literal

from pydantic import ConfigDict, Field

from broker.events import Event, parse_event
from broker.executor import StopReason, WaitingFor
from broker.schemas import Incoming, Name, Outgoing, PageQuery, ShortText, UsdText
from broker.schemas.books import Moment
from broker.schemas.checks import MAX_CHECKS, MAX_REPAIRS, Check, CheckResult, Mode, ToolLists
from broker.schemas.outcomes import FeedbackView, RouteStep
from broker.schemas.workspaces import GivenFile, WorkspaceRequest
from broker.util.money import Usd

Status = Literal["queued", "running", "waiting", "succeeded", "failed", "cancelled"]
Outcome = Literal["verified", "unverified", "rejected"]
ENDED = ("succeeded", "failed", "cancelled")

FieldValue = str | bool | int | float

MAX_INPUT_CHARS = 4_000_000
MAX_FILES = 2000
MAX_LABELS = 16
MAX_DATA_CLASSES = 32
MAX_WAIT_S = 3600
UNTRUSTED = "untrusted"
"""The data class of a task whose text anyone may have written."""


class TaskLimits(Incoming):
    """What is left out comes from the config's `limits`."""

    # A default that could change would be copied for every request.
    model_config = ConfigDict(frozen=True)

    max_cost_usd: Usd | None = None
    max_steps: int | None = Field(default=None, gt=0)
    """The most model calls."""
    timeout_s: float | None = Field(default=None, gt=0)
    """Time spent waiting is left out."""


class TaskRequest(Incoming):
    input: str = Field(default="", max_length=MAX_INPUT_CHARS)
    """What to do. It may be left out for a kind that has a playbook."""
    kind: Name = "general"
    fields: dict[Name, FieldValue] = Field(default_factory=dict, max_length=100)
    """The playbook's fields."""
    executor: Name | None = None
    """Default: the route for the kind."""
    team: ShortText | None = None
    """Needed only by a caller in several teams."""
    on_behalf_of: ShortText | None = None
    """A principal. The task gets only what both may do, and counts against both."""
    data: list[Name] = Field(default_factory=list, max_length=MAX_DATA_CLASSES)
    """The classes of data in the request, which policy sees in `task.data`."""
    webhook: str | None = Field(default=None, max_length=2000)
    """An address that is sent the task when it waits and when it ends."""
    files: dict[str, GivenFile] = Field(default_factory=dict, max_length=MAX_FILES)
    """Files for the workspace, by path: each a text, or `{"base64": …}`."""
    workspace: WorkspaceRequest | None = None
    labels: dict[Name, ShortText] = Field(default_factory=dict, max_length=MAX_LABELS)
    limits: TaskLimits = TaskLimits()
    checks: list[Check] = Field(default_factory=list, max_length=MAX_CHECKS)
    repairs: int | None = Field(default=None, ge=0, le=MAX_REPAIRS)
    """How often a failed check goes back to the agent before the next executor is tried."""
    model: Name | None = None
    """Default: the playbook's, or the executor's."""
    mode: Mode = "agent"
    """`read_only` allows only tools that change nothing, and `ask` no tools at all."""
    tools: ToolLists | None = None
    stream: bool = False
    """Have the loop write its text as `model.text` events while the model produces it."""
    follows: ShortText | None = None
    """An ended task of yours, whose conversation and workspace this one goes on with."""
    deliver: Literal["pull_request", "none"] | None = None
    """`pull_request` pushes the checked change, and opens one. Default: as the task that it follows did, or `none`."""

    def given_fields(self) -> dict[str, Any]:
        """Without the defaults, since an empty `checks` in a follow-up means more than none."""
        return {name: getattr(self, name) for name in self.model_fields_set & TaskRequest.model_fields.keys()}


def request_again(submitted: dict[str, Any], archive: bytes | None) -> dict[str, Any]:
    """The request behind a `task.submitted` event, with the archive that the event only stands in for.

    What admission added is left out, and so is the webhook, whose owner expects no second task.
    """
    request = {name: value for name, value in submitted.items() if name in TaskRequest.model_fields}
    request.pop("webhook", None)
    if "follows" in submitted and "inherited" not in submitted:
        request.setdefault("checks", [])  # It had dropped the earlier task's, and an empty list is not recorded.
    if archive:
        request["workspace"] = request["workspace"] | {"archive": base64.b64encode(archive).decode()}
    return request


class WaitQuery(Incoming):
    wait: float = Field(default=0, ge=0, le=MAX_WAIT_S)
    """Seconds to wait for the task to end, or to start waiting itself."""


class TaskQuery(PageQuery):
    status: Status | None = None
    outcome: Outcome | None = None
    q: ShortText | None = None
    """Words of the input, fields, output or error. Three letters or more also find the words that they begin."""
    start: Moment | None = Field(default=None, alias="from")
    """Of the submission: a month, a date or a time, in UTC unless it has an offset."""
    end: Moment | None = Field(default=None, alias="to")
    """Is not included."""
    kind: ShortText | None = None
    executor: ShortText | None = None
    principal: ShortText | None = None
    label: str | None = Field(default=None, max_length=400, pattern=r"^[\w.-]+=[^\x00-\x1f]*$")
    """`KEY=VALUE`."""
    parent: ShortText | None = None
    team: ShortText | None = None


class Message(Incoming):
    text: str = Field(min_length=1, max_length=MAX_INPUT_CHARS)


class AppliedLimits(Outgoing):
    max_cost_usd: UsdText
    max_steps: int
    timeout_s: float


class PullRequestView(Outgoing):
    url: str
    state: Literal["open", "merged", "closed"]


class TaskView(Outgoing):
    id: str
    status: Status
    waiting_for: WaitingFor | Literal["screen", "operator"] | None
    waiting: dict[str, Any] | None
    """What it waits for, such as the approval's id."""
    outcome: Outcome | None
    stop_reason: StopReason | None
    output: str | None = None
    error: str | None = None
    detail: dict[str, Any] = Field(default_factory=dict)
    """What the executor adds to its result."""
    parsed_output: Any = None
    """The output as JSON, if it passed a `json_schema` check."""
    checks: list[CheckResult] = Field(default_factory=list)
    changed_files: list[str] = Field(default_factory=list)
    unresolved_errors: list[dict[str, str]] = Field(default_factory=list)
    """Tool calls that failed and never succeeded afterwards."""
    next_steps: list[str] = Field(default_factory=list)
    pull_request: PullRequestView | None = None
    """The one that it, or a task of its thread, has opened."""
    feedback: FeedbackView | None
    route: list[RouteStep]
    model: str | None
    playbook_version: str | None
    parent_id: str | None
    cost_usd: UsdText
    """Includes its child tasks."""
    estimated_usd: UsdText = "0.00"
    """The part of the cost that is an estimate, because a reply was lost or had no usage."""
    steps: int
    executor: str
    attempt: int
    kind: str
    title: str
    principal: str
    on_behalf_of: str | None = None
    data: list[str] = Field(default_factory=list)
    team: str | None
    labels: dict[str, str]
    limits: AppliedLimits
    trace_id: str
    created_at: str
    ended_at: str | None
    erased: bool = False
    """Its payloads and files are gone."""


class EventView(Outgoing):
    seq: int
    at: str
    type: str
    data: dict[str, Any]

    def parsed(self) -> Event:
        """As one of the classes in `broker.events`."""
        return parse_event(self.type, self.data, self.seq)


class FileView(Outgoing):
    path: str

"""All that a task's journal can hold. The API shows an event as its `type`, with its fields as `data`."""

from collections.abc import Hashable, Sequence
from dataclasses import MISSING, dataclass, field, fields
from functools import cache
from typing import Any, ClassVar, Self, cast, get_args

__all__ = [
    "AgentEvent",
    "AnswerKept",
    "ApprovalDecided",
    "ApprovalRequested",
    "AttemptAnswered",
    "AttemptEnded",
    "AttemptResumed",
    "AttemptStarted",
    "CancelRequested",
    "Checkpoint",
    "ChildSpawned",
    "Delivered",
    "Event",
    "FeedbackGiven",
    "Image",
    "Json",
    "ModelFailed",
    "ModelReplied",
    "ModelRequested",
    "ModelText",
    "ScreenChanged",
    "TaskEnded",
    "TaskErased",
    "TaskFollowed",
    "TaskMessage",
    "TaskSubmitted",
    "TaskWaiting",
    "TodosSet",
    "ToolFinished",
    "ToolOutput",
    "ToolRequested",
    "ToolResult",
    "WorkChecked",
    "WorkspaceReady",
]

Json = dict[str, Any]


class BaseEvent:
    """An event that has been read from a journal also knows its number and its time."""

    type: ClassVar[str]
    seq = 0
    at_ms = 0

    def to_data(self) -> Json:
        """Leaves out the optional fields that are not set."""
        data = vars(self).copy()
        for name in _optional_fields(cast(Hashable, type(self))):
            if data[name] is None:
                del data[name]
        return data

    @classmethod
    def from_data(cls, data: Json) -> Self:
        return cls(**{name: value for name, value in data.items() if name in cls.__annotations__})


@cache
def _optional_fields(kind: Any) -> list[str]:
    return [each.name for each in fields(kind) if each.default is not MISSING]


@dataclass
class _Unstructured(BaseEvent):
    """An event whose whole content is somebody else's JSON."""

    data: Json

    def to_data(self) -> Json:
        return self.data

    @classmethod
    def from_data(cls, data: Json) -> Self:
        return cls(data)


class TaskSubmitted(_Unstructured):
    """The request, with its playbook as it was then. It is always the first event."""

    type = "task.submitted"


@dataclass
class WorkspaceReady(BaseEvent):
    """The repository or archive is in place."""

    type = "task.workspace_ready"
    commit: str | None = None
    left_out: list[str] | None = None
    """Submodules and LFS files that could not be fetched, each with the reason."""
    stated: Json | None = None
    """The repository's own setup and checks."""


@dataclass
class TaskWaiting(BaseEvent):
    """The task has stopped running until something happens."""

    type = "task.waiting"
    waiting_for: str
    detail: Json
    """Such as the `question`, or the `approval_id`."""

    def to_data(self) -> Json:
        return {"waiting_for": self.waiting_for, **self.detail}

    @classmethod
    def from_data(cls, data: Json) -> Self:
        return cls(data["waiting_for"], {name: value for name, value in data.items() if name != "waiting_for"})


@dataclass
class TaskMessage(BaseEvent):
    """Something that a person has said to the task or, with an `attempt`, the checks that this attempt failed."""

    type = "task.message"
    text: str
    by: str | None
    attempt: int | None = None
    key: str | None = None
    """A hash of its idempotency key."""
    unprompted: bool | None = None
    """It came while the task had no question open, so it is no answer."""


@dataclass
class TodosSet(BaseEvent):
    """The whole todo list, as the agent or a person (`by`) has left it."""

    type = "task.todos"
    todos: list[Json]
    by: str | None


@dataclass
class ChildSpawned(BaseEvent):
    """The task has started a child."""

    type = "task.spawned"
    task_id: str


@dataclass
class ScreenChanged(BaseEvent):
    """The task's screen has been `opened`, a person is `wanted` at it, or has `taken`, `returned` or `abandoned` it."""

    type = "task.screen"
    change: str
    text: str
    """The same as a sentence."""
    by: str | None = None


@dataclass
class TaskFollowed(BaseEvent):
    """Another task goes on from this one."""

    type = "task.followed"
    task_id: str


@dataclass
class FeedbackGiven(BaseEvent):
    """What a person thought of the result."""

    type = "task.feedback"
    accepted: bool
    label: str | None
    comment: str | None
    by: str


@dataclass
class CancelRequested(BaseEvent):
    """Someone has asked for the task to be stopped."""

    type = "task.cancel_requested"
    by: str


@dataclass
class TaskEnded(BaseEvent):
    """The result."""

    type = "task.ended"
    status: str
    stop_reason: str
    outcome: str | None
    output: str | None = None
    error: str | None = None
    detail: Json = field(default_factory=dict)
    checks: Sequence[Json] = ()
    parsed_output: Any = None
    changed_files: Sequence[str] = ()
    unresolved_errors: Sequence[Json] = ()
    next_steps: Sequence[str] = ()

    def to_data(self) -> Json:
        return vars(self)


@dataclass
class TaskErased(BaseEvent):
    """It stands in place of all other events."""

    type = "task.erased"
    by: str


@dataclass
class AttemptStarted(BaseEvent):
    """An executor begins its try at the task."""

    type = "attempt.started"
    attempt: int
    executor: str


@dataclass
class AttemptResumed(BaseEvent):
    """The executor goes on after a wait, a restart, a failed check or a late message."""

    type = "attempt.resumed"
    attempt: int
    executor: str


class Checkpoint(_Unstructured):
    """What the executor needs in order to resume."""

    type = "attempt.checkpoint"


@dataclass
class AttemptAnswered(BaseEvent):
    """The executor's answer, before the checks."""

    type = "attempt.answered"
    output: str
    detail: Json


@dataclass
class WorkChecked(BaseEvent):
    """The answer and the files have passed, and are still to be delivered."""

    type = "attempt.checked"
    output: str
    detail: Json
    checks: list[Json]
    changed_files: list[str]
    parsed_output: Any = None


@dataclass
class Delivered(BaseEvent):
    """The change is in a pull request. `commit` differs from `checked` if it was put on top of someone else's."""

    type = "task.delivered"
    url: str
    branch: str
    commit: str
    checked: str


@dataclass
class AnswerKept(BaseEvent):
    """An answer that a message overtook. It stays a part of the result, whatever the executor says next."""

    type = "attempt.answer_kept"
    output: str


@dataclass
class AttemptEnded(BaseEvent):
    """The attempt has failed, and another executor takes over."""

    type = "attempt.ended"
    output: str | None
    error: str | None
    detail: Json
    checks: Sequence[Json]
    stop_reason: str
    outcome: str | None
    next_executor: str


@dataclass
class ModelRequested(BaseEvent):
    """A model call that policy has allowed and that money is held for."""

    type = "model.requested"
    call_id: str
    effect: str
    rule: str
    model: str
    api: Any
    purpose: str
    output_cap: int
    held_usd: str
    request: Json
    """Only what it adds to an earlier request."""


@dataclass
class ModelText(BaseEvent):
    """A piece of a reply that is still being written."""

    type = "model.text"
    text: str


@dataclass
class ModelReplied(BaseEvent):
    """A whole reply, with what it cost."""

    type = "model.replied"
    call_id: str
    cost_usd: str
    basis: str
    input_tokens: int
    output_tokens: int
    reply: Json


@dataclass
class ModelFailed(BaseEvent):
    """It has a `basis`, tokens and a part of a reply if the provider may have billed the call."""

    type = "model.failed"
    call_id: str
    cost_usd: str
    error: str
    basis: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    reply: Json | None = None


@dataclass
class ToolRequested(BaseEvent):
    """A tool call, with the effect and the rule that decided it, unless it was refused before policy saw it."""

    type = "tool.requested"
    call_id: str
    tool: str
    args: Json
    effect: str | None
    rule: str | None


@dataclass
class ToolOutput(BaseEvent):
    """The latest output of a command that is still running."""

    type = "tool.output"
    text: str


@dataclass(frozen=True, slots=True)
class Image:
    """A picture in a tool's result."""

    media_type: str
    base64: str


@dataclass(frozen=True, slots=True)
class ToolResult:
    """What came of a tool call."""

    text: str
    is_error: bool = False
    changed: bool = False
    """The broker saw the call change something."""
    structured: Any = None
    images: Sequence[Image] = ()
    artifacts: Sequence[str] = ()
    """Paths in the workspace."""


@dataclass
class ToolFinished(BaseEvent):
    """The result of a tool call, or its refusal."""

    type = "tool.finished"
    call_id: str
    result: ToolResult

    @classmethod
    def from_data(cls, data: Json) -> Self:
        images = [Image(**image) for image in data["result"]["images"]]
        return cls(data["call_id"], ToolResult(**data["result"] | {"images": images}))


@dataclass
class ApprovalRequested(BaseEvent):
    """The exact call that waits for a person. With no `tool`, it is the submission."""

    type = "approval.requested"
    approval_id: str
    tool: str | None
    args: Json
    rule: str
    facts: Json


@dataclass
class ApprovalDecided(BaseEvent):
    """A person's answer to a request for approval."""

    type = "approval.decided"
    approval_id: str
    decision: str
    by: str
    reason: str


@dataclass
class AgentEvent(_Unstructured):
    """One that an adapter has emitted under a name of its own, such as `agent.text`."""

    name: str = ""


Event = (
    TaskSubmitted
    | WorkspaceReady
    | TaskWaiting
    | TaskMessage
    | TodosSet
    | ChildSpawned
    | ScreenChanged
    | TaskFollowed
    | FeedbackGiven
    | CancelRequested
    | TaskEnded
    | TaskErased
    | AttemptStarted
    | AttemptResumed
    | Checkpoint
    | AttemptAnswered
    | WorkChecked
    | Delivered
    | AnswerKept
    | AttemptEnded
    | ModelRequested
    | ModelText
    | ModelReplied
    | ModelFailed
    | ToolRequested
    | ToolOutput
    | ToolFinished
    | ApprovalRequested
    | ApprovalDecided
    | AgentEvent
)

_CLASSES: dict[str, type[Event]] = {kind.type: kind for kind in get_args(Event) if kind is not AgentEvent}
RESERVED_PREFIXES = tuple({name.partition(".")[0] + "." for name in _CLASSES})
"""An adapter may not write in these families, so that it cannot forge the broker's records."""


def type_of(event: Event) -> str:
    return event.name if isinstance(event, AgentEvent) else event.type


def parse_event(type: str, data: Json, seq: int = 0, at_ms: int = 0) -> Event:
    event = _CLASSES[type].from_data(data) if type in _CLASSES else AgentEvent(data, type)
    event.seq, event.at_ms = seq, at_ms
    return event

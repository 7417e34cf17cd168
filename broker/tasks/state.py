"""A task's state, and every way in which it can change. Nothing here reads or writes anything.

`apply` gives the state after one thing has happened during a run. `advance` says what follows when a run is over.
docs/architecture.md has the diagram.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from broker.events import (
    AnswerKept,
    AttemptAnswered,
    AttemptStarted,
    ChildSpawned,
    Event,
    ModelReplied,
    ModelRequested,
    ModelText,
    TaskEnded,
    TodosSet,
    ToolFinished,
    ToolRequested,
)
from broker.executor import Done, Failed, Json, Parked, StopReason
from broker.schemas.checks import CheckResult, Mode
from broker.schemas.tasks import Outcome

Phase = Literal["approval", "ready", "working", "checking", "delivering", "damaged"]
"""What the task's next run has to do first.

- approval: have the submission approved.
- ready: start an attempt.
- working: resume the attempt's executor.
- checking: check the answer that is on record, without the executor.
- delivering: make a pull request of the change, which has passed.
- damaged: fail, since what is stored of the task cannot be read.
"""

Move = Literal["wait", "repair", "recall", "deliver", "fall_back", "end"]
"""What follows a run.

- wait: the task is parked until something wakes it.
- repair: the failed checks go back to the executor.
- recall: the executor runs again, to read a message that came as it finished.
- deliver: the work has passed, and the next run delivers it.
- fall_back: the next executor on the route starts an attempt.
- end: the task has its result.
"""

FALLS_BACK: tuple[StopReason, ...] = ("error", "stuck", "check_failed", "interrupted")


@dataclass(slots=True)
class TaskSpec:
    """What admission settled, which never changes afterwards. It holds no payload."""

    groups: list[str]
    labels: dict[str, str]
    max_cost: int
    max_steps: int
    timeout_s: float
    executors: list[str] = field(default_factory=list)
    """The candidates, in order."""
    route: list[Json] = field(default_factory=list)
    """Why each was chosen or passed over."""
    trace: dict[str, str] = field(default_factory=dict)
    trace_id: str = ""
    mode: Mode = "agent"
    tool_lists: list[Json] = field(default_factory=list)
    """A tool must pass the `allow` and `deny` of each."""
    model: str | None = None
    model_is_required: bool = False
    repairs: int = 0
    playbook: str | None = None
    """Its version."""
    teaches_routing: bool = False
    ancestors: list[tuple[str, int]] = field(default_factory=list)
    """The id and cost limit of its parent, and of that one's parents."""
    on_behalf_of: str = ""
    person_groups: list[str] = field(default_factory=list)
    has_webhook: bool = False
    origin: str = ""
    """The outbox's target for the place where it was asked for, such as a forge."""
    delivers: bool = False
    tools_version: str = ""
    """In a cluster, that of the node which admitted it."""


class TaskState(Struct, frozen=True):
    """How far a task has got. Only `TaskWriter` replaces it, with what the functions below return."""

    phase: Phase = "ready"

    # Shared by all attempts.
    steps: int = 0
    active_ms: int = 0
    data: Sequence[str] = ()
    """The data classes that the task has touched."""
    limited_since_ms: int = 0
    """When a provider's rate limit first held it up, if it has had no answer since."""

    # The current attempt.
    attempt: int = 1
    attempt_seq: int = 0
    """The event that started it."""
    model: str = ""
    repairs: int = 0
    spent_before: int = 0
    estimated_before: int = 0
    active_before_ms: int = 0
    charged: bool = False
    """The executor's flat cost is paid."""
    may_deliver: bool = False

    # Messages, each by the number of its event.
    inbox_seq: int = 0
    """The last that the executor has taken from its inbox."""
    shown_seq: int = 0
    """The last that the gate has shown to an agent which reads its inbox only between turns."""
    recalled_at_seq: int = -1
    """What `inbox_seq` was at the last recall. An executor that has read nothing since is not recalled again."""
    kept_answers: int = 0
    """How many of the latest `AnswerKept` events belong in the result."""

    # What the attempt has done. Each saves a search or a comparison where it is false.
    touched_workspace: bool = False
    ran_processes: bool = False
    changed_outside: bool = False
    """It may have had an effect that another executor would repeat."""
    had_tool_errors: bool = False
    has_todos: bool = False
    snapshot: str = ""
    """Of the workspace, where workspaces are kept in a bucket."""


@dataclass(slots=True)
class Task:
    """One row of the tasks table, as the code that works on it sees it."""

    id: str
    principal: str
    team: str
    kind: str
    executor: str
    spec: TaskSpec
    state: TaskState
    epoch: int = 0
    """It rises with each change of owner."""

    @property
    def parent_id(self) -> str | None:
        return self.spec.ancestors[0][0] if self.spec.ancestors else None


# Things that change the state, and have no event in the journal.


class Approved(NamedTuple):
    """A person has approved the submission."""


class DeliveryCleared(NamedTuple):
    """Policy, and any approver that it called for, has let the change go."""


class ChoseModel(NamedTuple):
    """The model that this run will use."""

    name: str


class RunBegan(NamedTuple):
    """The task has been claimed and cleared, at this event."""

    seq: int
    is_gated: bool


class UsedStep(NamedTuple):
    """A provider has answered or refused a model call."""


class MetRateLimit(NamedTuple):
    """A provider's rate limit has held the task up since this time."""

    since_ms: int


class Waited(NamedTuple):
    """Time that comes off the task's clock."""

    ms: int


class Touched(NamedTuple):
    """What a tool or a process has done, or is about to."""

    workspace: bool = False
    processes: bool = False
    outside: bool = False
    data: Sequence[str] = ()


class NeverStarted(NamedTuple):
    """The work certainly did not reach the executor."""


class ReadInbox(NamedTuple):
    """The executor has taken the messages up to this event."""

    seq: int


class ShowedMessages(NamedTuple):
    """The gate has shown the agent the messages up to this event."""

    seq: int


class SavedSnapshot(NamedTuple):
    """The workspace is in the bucket under this name."""

    name: str


class FlatCost(NamedTuple):
    """Whether the next run finds the executor's `cost_usd` paid."""

    is_paid: bool


Change = (
    Approved
    | DeliveryCleared
    | ChoseModel
    | RunBegan
    | UsedStep
    | MetRateLimit
    | Waited
    | Touched
    | NeverStarted
    | ReadInbox
    | ShowedMessages
    | SavedSnapshot
    | FlatCost
)
# The commonest events are spared the search through the cases.
_CHANGE_NOTHING = {ModelRequested, ModelReplied, ToolRequested, ModelText, AttemptStarted, TaskEnded}


def worked(state: TaskState, ms: int) -> TaskState:
    return replace(state, active_ms=max(state.active_ms + ms, 0))


def apply(state: TaskState, happened: Change | Event) -> TaskState:
    if type(happened) in _CHANGE_NOTHING:
        return state
    match happened:
        case UsedStep():
            return replace(state, steps=state.steps + 1, limited_since_ms=0)
        case ToolFinished(result=result):
            return replace(state, had_tool_errors=True) if result.is_error else state
        case Waited(ms):
            return worked(state, -ms)
        case MetRateLimit(since_ms):
            return replace(state, limited_since_ms=since_ms)
        case Touched(workspace, processes, outside, data):
            return replace(
                state,
                touched_workspace=state.touched_workspace or workspace or processes,
                ran_processes=state.ran_processes or processes,
                changed_outside=state.changed_outside or outside,
                data=list(dict.fromkeys([*state.data, *data])),
            )
        case ChoseModel(name):
            return replace(state, model=name)
        case RunBegan(seq, is_gated):
            if state.phase == "ready":
                state = replace(state, phase="working", attempt_seq=seq)
            # Nobody sees what an executor without a gate does.
            return replace(state, changed_outside=state.changed_outside or not is_gated)
        case NeverStarted():
            return replace(state, changed_outside=False)
        case Approved():
            return replace(state, phase="ready")
        case DeliveryCleared():
            return replace(state, may_deliver=True)
        case AttemptAnswered():
            return replace(state, phase="checking")
        case AnswerKept():
            return replace(state, kept_answers=state.kept_answers + 1)
        case ChildSpawned():
            return replace(state, changed_outside=True)
        case TodosSet():
            return replace(state, has_todos=True)
        case ReadInbox(seq):
            return replace(state, inbox_seq=seq)
        case ShowedMessages(seq):
            return replace(state, shown_seq=seq)
        case SavedSnapshot(name):
            return replace(state, snapshot=name)
        case FlatCost(is_paid):
            return replace(state, charged=is_paid)
    return state


@dataclass(slots=True)
class Ending:
    """An executor's result, with what the broker's own checks made of it."""

    result: Done | Failed
    outcome: Outcome | None = None
    checks: Sequence[CheckResult] = ()
    output: str | None = None
    """Also for work that was rejected, so that a person can see it."""
    parsed: Any = None
    changed: Sequence[str] = ()
    planned_steps: Sequence[str] = ()
    is_final: bool = False
    """Another executor would fare no better."""
    can_go_on: bool = False
    """The executor keeps its conversation, so it could still take a message."""

    @property
    def stop_reason(self) -> StopReason:
        return "done" if isinstance(self.result, Done) else self.result.stop_reason


def advance(
    spec: TaskSpec, state: TaskState, result: Parked | Ending, *, has_unread: bool, spent: int, estimated: int = 0
) -> tuple[Move, TaskState]:
    """What follows a run that came to this result, and the state in which that begins."""
    if isinstance(result, Parked):
        return "wait", state
    if state.phase == "delivering":
        return "end", state
    # A change that policy forbade is no slip for the agent to put right.
    if result.outcome == "rejected" and state.repairs < spec.repairs and result.checks[0].kind != "policy":
        return "repair", replace(state, phase="working", repairs=state.repairs + 1)
    if result.stop_reason == "done" and has_unread and result.can_go_on and state.recalled_at_seq != state.inbox_seq:
        return "recall", replace(state, phase="working", recalled_at_seq=state.inbox_seq)
    if result.stop_reason == "done" and spec.delivers:
        return "deliver", replace(state, phase="delivering")
    is_safe_to_repeat = result.stop_reason in FALLS_BACK and not (result.is_final or state.changed_outside)
    if is_safe_to_repeat and state.attempt < len(spec.executors):
        return "fall_back", TaskState(
            # No other executor may start what has not been approved.
            phase="approval" if state.phase == "approval" else "ready",
            steps=state.steps,
            active_ms=state.active_ms,
            data=state.data,
            attempt=state.attempt + 1,
            spent_before=spent,
            estimated_before=estimated,
            active_before_ms=state.active_ms,
        )
    return "end", state

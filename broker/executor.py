"""All that an adapter sees. Limits, money, policy, records and traces are the broker's side of `Run`."""

from abc import abstractmethod
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo

# Adapters get the events from here, with the rest.
from broker.events import *  # noqa: F403
from broker.events import Event, Json, ToolResult
from broker.replies import Ending as Ending
from broker.replies import ending_of
from broker.util import apply_patch as apply_patch
from broker.util import linux_programs as linux_programs
from broker.util.stderr_log import StderrLog as StderrLog

E = TypeVar("E", bound=Event)
Api = Literal["openai-chat", "openai-responses", "anthropic", "gemini"]
Effect = Literal["reads", "changes", "irreversible"]
CONNECT_TOOL = "connect_account"
"""A connector's only tool, until the person has connected their own account there."""

WaitingFor = Literal["approval", "input", "budget", "tasks", "rate_limit", "pause", "connection", "forge"]
UNATTENDED_WAITS = ("tasks", "rate_limit", "forge")
"""These end with nobody acting."""
StopReason = Literal[
    "done",
    "check_failed",
    "max_cost",
    "max_steps",
    "timeout",
    "stuck",
    "denied",
    "expired",
    "interrupted",
    "cancelled",
    "error",
]

# Where a confined process finds things.
WORKSPACE = "/workspace"
HOME = "/home/agent"
ARTIFACTS = ".broker"
"""The folder in the workspace where the broker keeps long results and images."""


def _beside_config(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path())
    return (folder / path.expanduser()).resolve()


ConfigPath = Annotated[Path, AfterValidator(_beside_config)]
"""A path in the config file, relative to that file."""


@dataclass(frozen=True, slots=True)
class Done:
    """The executor's answer. The broker's checks come after it."""

    output: str
    detail: Json = field(default_factory=dict)
    """Shown with the result, such as an exit code."""
    reported_cost_usd: Decimal | None = None
    """What an agent on its own account says that it spent. It can raise the charge, never lower it."""


@dataclass(frozen=True, slots=True)
class Failed:
    """The attempt is over, with no answer."""

    error: str
    stop_reason: StopReason = "error"
    detail: Json = field(default_factory=dict)
    reported_cost_usd: Decimal | None = None
    never_started: bool = False
    """The work certainly did not reach the agent, so nothing is charged and nothing was changed."""


@dataclass(frozen=True, slots=True)
class Parked:
    """The task becomes rows only. `run` is called again, with `resumed` set, when the wait may be over."""

    waiting_for: WaitingFor
    detail: Json = field(default_factory=dict)


Result = Done | Failed | Parked


class Stop(Exception):
    """Raised by `Run` when the task has to end or wait. Let it pass: catching it does not change the result."""

    def __init__(self, result: Failed | Parked) -> None:
        super().__init__(result)
        self.result = result


class ModelError(Exception):
    """The provider refused the call, could not be reached, or lost the reply."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class ProcessError(Exception):
    """A confined process could not start, or broke one of the sandbox's limits."""


@dataclass(frozen=True, slots=True)
class Guarantees:
    """What an adapter promises. The conformance suite tries each claim."""

    metered: bool = False
    """Every model call passes the meter. Otherwise the executor needs a `cost_usd`."""
    gated: bool = False
    """Every tool call passes the gate. Otherwise callers need a `delegate` rule."""
    workspace: bool = False
    """It works on the task's files."""
    resumable: bool = False
    """`run` can be called again after a crash without repeating an effect."""
    sandboxed: bool = False
    """It starts confined processes, so it is unavailable without a sandbox."""
    continues_conversations: bool = False
    """It reads `Run.earlier` and `Run.inbox`. Any other gets earlier tasks and failed checks as a part of its input."""
    steerable: bool = False
    """It reads `Run.inbox` before each model call. Any other may not see a message until it has answered."""
    replayable: bool = False
    """It acts only through `model` and `call`, and does the same again on the same answers."""


@dataclass(frozen=True, slots=True)
class TaskInfo:
    """The task, as its executor is told of it."""

    id: str
    input: str
    kind: str
    instructions: str
    labels: Mapping[str, str]
    attempt: int
    resumed: bool
    """This attempt has run before: it waited, or the broker restarted."""
    executor: str = ""
    mode: str = "agent"
    """`read_only` and `ask` are enforced by the gate."""
    stream: bool = False
    """The caller wants text as it is written."""


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """One of the configured models."""

    name: str
    """The name in the broker's config."""
    provider_name: str
    """The name that the provider knows it by."""
    apis: Sequence[Api]
    context_tokens: int
    max_output_tokens: int


@dataclass(frozen=True, slots=True)
class Reply:
    """A model's answer to one call."""

    id: str
    """Unique to this call and stable across a resume, so that tool call ids can be made from it."""
    body: Json
    """The provider's reply. A stream is put together into the plain form."""
    output_cap: int | None = None
    """The most tokens that the call could write."""

    @property
    def ending(self) -> Ending:
        """Use the reply as an answer, or run its tool calls, only if this is `complete`."""
        return ending_of(self.body, self.output_cap)


@dataclass(frozen=True, slots=True)
class ToolSpec:
    """A tool, as a model is shown it."""

    name: str
    description: str
    parameters: Json
    effect: Effect
    category: str = "other"
    polling: bool = False
    """Calling it again and again with the same result is its proper use."""


@dataclass(frozen=True, slots=True)
class Earlier:
    """The ended task that this one follows."""

    executor: str
    gist: str
    """What was asked and answered, as text."""
    api: Api | None
    request: Json
    reply: Reply | None
    checkpoint: Json | None
    """Its executor's last."""
    model: str | None = None


@dataclass(frozen=True, slots=True)
class Child:
    """A child task, with its result once it has ended."""

    id: str
    status: str
    has_ended: bool
    output: str | None
    error: str | None


@dataclass(frozen=True, slots=True)
class Access:
    """How the adapter and its processes reach the meter and the gate. The token dies when the task stops running."""

    url: str
    token: str
    public_url: str | None = None
    """For an agent on another machine, if the config has one: `/llm` and `/agent/mcp` are under it."""


Hook = Callable[[Json], Coroutine[Any, Any, Json]]
"""Answers what a confined process posts to `/hook` with the task token."""


class Process(Protocol):
    """A process in the sandbox. Reading raises `ProcessError` past the sandbox's limits."""

    @property
    def errors(self) -> str:
        """The end of what it has written to stderr."""

    def send(self, data: bytes) -> None: ...

    def close_input(self) -> None: ...

    async def line(self) -> bytes:
        """The next line of stdout, or nothing at its end."""

    async def output(self, so_far: bytearray | None = None) -> bytes:
        """The rest of stdout. `so_far` grows as it arrives."""

    async def wait(self) -> int: ...


class Run(Protocol):
    """One task, up to its next wait or its end. Any coroutine may raise `Stop`. A cancel cancels `Adapter.run`."""

    @property
    def task(self) -> TaskInfo: ...

    @property
    def workspace(self) -> Path:
        """The task's files on this machine. Agents control its content: touch it only through tools and processes."""

    @property
    def access(self) -> Access: ...

    @property
    def trace_headers(self) -> Mapping[str, str]:
        """`traceparent`, to hand to a remote agent."""

    def model_info(self, name: str | None = None) -> ModelInfo:
        """The named model, or the executor's."""

    async def model(self, request: Json, purpose: str = "main", *, api: Api | None = None) -> Reply:
        """Makes a metered call, in `api` or the model's first format. Raises `ModelError`."""

    async def last_call(self, purpose: str = "main") -> tuple[Json, Reply | None] | None:
        """This attempt's latest model request, and its reply if one arrived."""

    async def earlier(self) -> Earlier | None: ...

    async def spawn(self, key: str, request: Json) -> str:
        """Submits a child task, once for each key, and returns its id. Park for `tasks` to wait for it."""

    async def children(self, ids: Sequence[str]) -> Sequence[Child]: ...

    async def tools(self) -> Sequence[ToolSpec]:
        """The tools that policy could allow."""

    async def call(self, call_id: str, tool: str, args: Json) -> ToolResult:
        """Runs a tool through the gate. A refusal is a result. An id seen before gets its recorded result."""

    async def authorize(self, call_id: str, tool: str, args: Json, *, again: bool = False) -> str | None:
        """Asks the gate about a tool that the agent runs itself. Returns the reason if it must not run.

        `again` is for a call that was allowed and has not run: it can still be denied, but needs no second approval.
        """

    async def report(self, call_id: str, result: ToolResult) -> None:
        """Records what came of an authorized call."""

    async def emit(self, type: str, data: Json) -> None:
        """Adds an event to the journal, such as `agent.text`. The broker's own types are refused."""

    async def events(self, *kinds: type[E]) -> Sequence[E]:
        """This attempt's past events of these classes. `AgentEvent` stands for those that begin with `agent.`."""

    async def last_event(self, kind: type[E]) -> E | None: ...

    async def checkpoint(self, state: Json) -> None:
        """Durably saves what a resume will need."""

    async def last_checkpoint(self) -> Json | None: ...

    async def inbox(self) -> Sequence[str]:
        """What people have said to the task since the last look. It counts as read with the next record."""

    async def keep_answer(self, output: str) -> None:
        """Call it before going on from an answer because of the inbox. The answer then stays a part of the result."""

    def waiting(self) -> AbstractAsyncContextManager[None]:
        """Stops the task's clock, for a wait that cannot be parked. It expires like any other."""

    def process(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        mounts: Sequence[Path] = (),
        files: Mapping[str, str] | None = None,
        masked: Sequence[str] = (),
        hook: Hook | None = None,
    ) -> AbstractAsyncContextManager[Process]:
        """Starts a confined process in the workspace. Leaving the block ends it and all that it started.

        `files` are texts that it finds read-only, by absolute path. `masked` paths in the workspace show as empty.
        """


@dataclass(frozen=True, slots=True)
class Program:
    """What an adapter starts in the sandbox, with the variables that it sets."""

    name: str
    env: Mapping[str, str]


class Adapter(BaseModel):
    """One kind of executor. Its fields are its settings under `executors:` in the config."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str | None = None
    cost_usd: Decimal | None = Field(default=None, ge=0, le=10**9)
    """The charge for each attempt, held before it starts."""
    mounts: Sequence[ConfigPath] = ()
    """Folders that the task's processes may read."""

    @property
    @abstractmethod
    def guarantees(self) -> Guarantees: ...

    @abstractmethod
    async def run(self, run: Run) -> Result: ...

    @property
    def apis(self) -> Sequence[Api] | None:
        """The wire formats that it can speak to its model, if it needs one."""
        return None

    @property
    def session_paths(self) -> Sequence[str]:
        """The folders in its processes' HOME that a follow-up task starts with."""
        return ()

    def problem(self) -> str | None:
        """Why it cannot take work on this machine, and the fix. Asked once, when the config is loaded."""
        return None

    @property
    def program(self) -> Program | None:
        """If the config names it, so that the broker can tell when it is missing."""
        return None

    async def probe(self) -> str | None:
        """Why it would fail now, if that is quick and free to find out. Any caller may read the answer."""
        return None

    async def abandon(self, checkpoint: Json) -> None:
        """Closes what a run left open, such as a remote task, when a task is cancelled or expires as it waits."""

    def rehearsal(self, tool: str, args: Json, offered: Sequence[str]) -> tuple[str, Json]:
        """For the conformance suite: how its model, offered these tools, would call one of the broker's."""
        return next((name for name in offered if name.endswith(f"_{tool}")), tool), args

    @classmethod
    def install(cls) -> str:
        """Fetches the programs that it drives, for `broker install`, and says what it did. Raises `ProcessError`."""
        return "needs nothing installed"

"""How a live agent reaches the meter and the gate, for as long as one run lasts."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import nullcontext, suppress
from typing import Any, Protocol, TypeVar

from broker.errors import BrokerError
from broker.executor import Failed, Guarantees, Hook, Json, Stop, ToolResult, ToolSpec
from broker.identity import digest, new_credential
from broker.identity.pauses import Paused
from broker.journal import tasks
from broker.meter import Answer, Meter
from broker.meter.errors import ProviderError
from broker.meter.send import Sink
from broker.providers.formats.base import OnText
from broker.providers.request import ModelRequest
from broker.sandbox.interface import ProtocolFactory
from broker.tasks import provider_limits
from broker.tasks.control import RunControl
from broker.tasks.state import MetRateLimit, UsedStep
from broker.tools.gate import ApprovalNeeded, Gate
from broker.tools.personal_connectors import ConnectionNeeded
from broker.tools.tool import ToolContext
from broker.util import clock, lanes
from broker.util.ids import new_id

T = TypeVar("T")

# A call that its agent has left behind gets this long to finish, so that it is metered and not estimated.
CALL_GRACE_S = 2
# Agents write their session a little behind.
FLUSH_S = 1
# A notice of an approval can be lost.
RECHECK_S = 60
PAUSE_POLL_S = 0.5
WORKSPACE_TOOLS = ("shell", "read_file", "write_file", "edit_file", "search_files", "screen_serve")
# An agent that cannot resume would start again from nothing after these.
WAITING_TOOLS = ("ask_user", "run_tasks")


class AgentChannel:
    """One run's calls to models, and the calls that its agent makes over HTTP with the task token."""

    def __init__(
        self, meter: Meter, gate: Gate, context: ToolContext, control: RunControl, guarantees: Guarantees
    ) -> None:
        self.scope, self.lane = context.scope, tasks.lane(context.writer.task)
        self.hook: Hook | None = None
        self._meter, self._gate, self._context, self._control = meter, gate, context, control
        self._writer, self._guarantees = context.writer, guarantees
        self._calls: set[asyncio.Task[Any]] = set()
        self._steps_in_flight = 0
        self._limited: provider_limits.RateLimited | None = None
        self._keeping: asyncio.Task[None] | None = None

    async def step(self, request: ModelRequest, sink: Sink | None = None, on_text: OnText | None = None) -> Answer:
        """A model call that counts against `max_steps`, once the provider has answered or refused it."""
        if self._limited:
            raise self._limited
        task = self._writer.task
        if task.state.steps + self._steps_in_flight >= task.spec.max_steps:
            detail = f"The task has made its {task.spec.max_steps} model calls. Raise limits.max_steps."
            raise BrokerError(402, "max_steps", detail)
        self._steps_in_flight += 1
        try:
            while True:
                try:
                    answer = await self._meter.call(self.scope, request, sink, on_text)
                    break
                except Paused:
                    if self._guarantees.resumable:
                        raise
                    await self.outwait_pause()
                except ProviderError as error:
                    if not (error.is_rate_limit and await self._outwait(error)):
                        self._writer.note(UsedStep())
                        raise
        finally:
            self._steps_in_flight -= 1
        self._writer.note(UsedStep())
        return answer

    async def _outwait(self, refusal: ProviderError) -> bool:
        """Raises `RateLimited` to park the task. An executor that cannot resume is kept alive, with its clock stopped.

        False if the task should not wait: another executor can take over, or the wait would be too long.
        """
        spec, state = self._writer.task.spec, self._writer.task.state
        if state.phase == "working" and state.attempt < len(spec.executors) and not state.changed_outside:
            return False
        since_ms = state.limited_since_ms or clock.now_ms()
        wait_s = provider_limits.next_wait_s(refusal, since_ms, self.scope.runtime.config.max_wait_s)
        if wait_s is None:
            return False
        self._writer.note(MetRateLimit(since_ms))
        if self._guarantees.resumable:
            self._limited = provider_limits.RateLimited(refusal, wait_s)
            raise self._limited
        with self._control.paused(self._writer.skip_time):
            await asyncio.sleep(wait_s)
        return True

    async def outwait_pause(self) -> None:
        """An executor that cannot resume is kept alive, with its clock stopped. Any other is refused, and parked."""
        while self._control.held:
            await self._control.held.wait()
        while not self._guarantees.resumable and self.scope.pause:
            with self._control.paused(self._writer.skip_time):
                await asyncio.sleep(PAUSE_POLL_S)

    async def serve_model(self, request: ModelRequest, sink: Sink | None) -> Answer:
        if self._context.workspace.keep and not self._keeping:
            self._keeping = asyncio.create_task(self._keep_session_soon())
        try:
            answer = await self._start(self.step(request, sink))
            # The agent may act on the reply without asking.
            await self._writer.flush()
        except BrokerError as error:
            self._control.stop_if_fatal(error)
            raise
        return answer

    async def served_tools(self, *, has_own_shell: bool = False) -> list[ToolSpec]:
        """Every model call pays for each tool, so an agent that may search with its own shell gets none for that."""
        served = {s.name: s for s in await self._gate.catalogue.offered(self.scope) if self._can_serve(s.name)}
        search: Json = {"tool": {"name": "shell", "effect": "changes"}, "args": {"command": "grep -rn text ."}}
        if has_own_shell and "shell" in served and self.scope.decide("call", "tool/shell", **search).allowed:
            served.pop("search_files", None)
        return list(served.values())

    async def serve_tool(self, tool: str, args: Json) -> ToolResult:
        if not self._can_serve(tool):
            return ToolResult(f"There is no tool {tool!r} for this executor.", is_error=True)
        call_id = new_id("call")
        try:
            return await self._serve(
                self.awaiting_approval(lambda: self._gate.call(self._context, call_id, tool, args))
            )
        except Stop as stop:
            # Answered, the agent would go on spending. Held for a moment, it writes its session.
            await asyncio.sleep(FLUSH_S)
            self._control.stop(stop.result)
            raise

    async def serve_hook(self, body: Json) -> Json:
        if self.hook is None:
            raise BrokerError(404, "no_hook", "This executor has no hook.")
        return await self._serve(self.hook(body))

    async def awaiting_approval(self, ask_gate: Callable[[], Awaitable[T]]) -> T:
        """Keeps a live agent waiting for an approval: a short while if it can resume, or else on the task's clock."""
        control, writer, resumable = self._control, self._writer, self._guarantees.resumable
        grace_s = max(self.scope.runtime.config.approval_grace_s, self._context.stays_for_s)
        deadline = time.monotonic() + (grace_s if resumable else math.inf)
        with control.guarding(), writer.store.watch(tasks.WOKEN, writer.task.id) as woken:
            while True:
                await self.outwait_pause()
                try:
                    return await ask_gate()
                except ApprovalNeeded:
                    if time.monotonic() >= deadline:
                        raise
                except ConnectionNeeded:
                    # Only an agent that starts again lists its tools again.
                    if resumable:
                        raise
                with control.paused(writer.skip_time) if resumable else nullcontext():
                    await woken.next(min(deadline - time.monotonic(), RECHECK_S))
                # An approval that is used now would be spent on an agent that is being stopped.
                if control.result:
                    raise Stop(control.result)

    async def keep_files(self) -> None:
        """In a cluster, saves the agent's workspace and session where another node can find them."""
        if keep := self._context.workspace.keep:
            with self._control.guarding():
                await keep()

    async def close(self) -> None:
        """Sees that every call made on it is settled."""
        if self._keeping:
            self._keeping.cancel()
        if self._calls and not isinstance(self._control.result, Failed):
            await asyncio.wait(self._calls, timeout=CALL_GRACE_S)
        for call in self._calls:
            call.cancel()
        if self._calls:
            await asyncio.wait(self._calls)

    async def _keep_session_soon(self) -> None:
        """An agent writes its session a moment after it has asked the model."""
        await asyncio.sleep(FLUSH_S)
        try:
            with suppress(Stop), self._control.guarding():
                await self.keep_files()
                await self._writer.write()
        finally:
            self._keeping = None

    def _can_serve(self, tool: str) -> bool:
        guarantees = self._guarantees
        return guarantees.workspace if tool in WORKSPACE_TOOLS else guarantees.resumable or tool not in WAITING_TOOLS

    def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        call = asyncio.create_task(work)
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        return call

    async def _serve(self, work: Coroutine[Any, Any, T]) -> T:
        """The work ends with the run, whatever becomes of its connection."""
        await asyncio.wait([call := self._start(work)])
        if call.cancelled():
            raise tasks.OwnershipLost
        return call.result()


class Listener(Protocol):
    """Where agents reach their channels over HTTP."""

    @property
    def port(self) -> int: ...

    @property
    def protocol(self) -> ProtocolFactory: ...


class TaskTokens:
    """The channel that each task token opens, on this node."""

    def __init__(self) -> None:
        self._channels: dict[str, AgentChannel] = {}

    def issue(self, channel: AgentChannel) -> str:
        token = new_credential("hbt")
        self._channels[digest(token)] = channel
        return token

    def revoke(self, token: str) -> None:
        self._channels.pop(digest(token), None)

    def channel_for(self, token: str) -> AgentChannel | None:
        """The request that has the token enters its task's lane."""
        if channel := self._channels.get(digest(token)):
            lanes.enter(channel.lane)
        return channel

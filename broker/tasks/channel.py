"""What an agent can do over HTTP with its task token, for as long as one stretch of work lasts."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from broker.errors import BrokerError
from broker.executor import Api, Failed, Guarantees, Hook, Json, Stop, ToolResult, ToolSpec
from broker.journal import tasks
from broker.meter import Answer, Meter
from broker.meter.send import Sink
from broker.providers.models import Model
from broker.tasks.guard import Guard
from broker.tools.gate import Gate
from broker.tools.tool import ToolContext
from broker.util.ids import new_id

T = TypeVar("T")

# A call that its agent has left behind gets this long to finish, so that it is metered and not estimated.
CALL_GRACE_S = 2
# Agents write their session a little behind.
FLUSH_S = 1
WORKSPACE_TOOLS = ("shell", "read_file", "write_file", "edit_file", "search_files")
# An agent that cannot resume would start again from nothing after these.
WAITING_TOOLS = ("ask_user", "run_tasks")


class AgentChannel:
    def __init__(self, meter: Meter, gate: Gate, context: ToolContext, guard: Guard, guarantees: Guarantees) -> None:
        self.scope = context.scope
        self.hook: Hook | None = None
        self._meter, self._gate, self._context, self._guard, self._guarantees = meter, gate, context, guard, guarantees
        self._calls: set[asyncio.Task[Any]] = set()
        self._keeping: asyncio.Task[None] | None = None

    def find_model(self, name: object) -> Model:
        """A model that is not ours means the task's."""
        return self._meter.find(name, self._context.task.state.model)

    async def serve_model(self, api: Api, request: Json, headers: Mapping[str, str], sink: Sink | None) -> Answer:
        model = self.find_model(request.get("model"))
        if self._context.workspace.keep and not self._keeping:
            self._keeping = asyncio.create_task(self._keep_session_soon())
        try:
            return await self._start(self._meter.call(self.scope, model, api, request, headers=headers, sink=sink))
        except BrokerError as error:
            self._guard.note(error)
            raise

    async def served_tools(self) -> list[ToolSpec]:
        return [spec for spec in await self._gate.catalogue.offered(self.scope) if self._can_serve(spec.name)]

    async def serve_tool(self, tool: str, args: Json) -> ToolResult:
        if not self._can_serve(tool):
            return ToolResult(f"There is no tool {tool!r} for this executor.", is_error=True)
        call_id = new_id("call")
        try:
            return await self._serve(self._guard.patiently(lambda: self._gate.call(self._context, call_id, tool, args)))
        except Stop as stop:
            # Answered, the agent would go on spending. Held for a moment, it writes its session.
            await asyncio.sleep(FLUSH_S)
            self._guard.control.pull(stop.result)
            raise

    async def serve_hook(self, body: Json) -> Json:
        if self.hook is None:
            raise BrokerError(404, "no_hook", "This executor has no hook.")
        return await self._serve(self.hook(body))

    @asynccontextmanager
    async def waiting(self) -> AsyncIterator[None]:
        control, expired = self._guard.control, Failed("The agent waited too long. Raise max_wait_s.", "expired")
        expiry = asyncio.get_running_loop().call_later(self.scope.live.config.max_wait_s, control.pull, expired)
        try:
            with control.paused(self._context.task.skip_time):
                yield
        finally:
            expiry.cancel()

    async def keep_files(self) -> None:
        """In a cluster, saves the agent's workspace and session where another node can find them."""
        if keep := self._context.workspace.keep:
            with self._guard.stopping():
                await keep()

    async def close(self) -> None:
        """Sees that every call made on it is settled."""
        if self._keeping:
            self._keeping.cancel()
        if self._calls and not isinstance(self._guard.control.result, Failed):
            await asyncio.wait(self._calls, timeout=CALL_GRACE_S)
        for call in self._calls:
            call.cancel()
        if self._calls:
            await asyncio.wait(self._calls)

    async def _keep_session_soon(self) -> None:
        """An agent writes its session a moment after it has asked the model."""
        await asyncio.sleep(FLUSH_S)
        try:
            with suppress(Stop), self._guard.stopping():
                await self.keep_files()
                await self._context.store.write(tasks.record, self._context.task)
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
        """The work ends with the stretch, whatever becomes of its connection."""
        await asyncio.wait([call := self._start(work)])
        if call.cancelled():
            raise tasks.OwnershipLost
        return call.result()

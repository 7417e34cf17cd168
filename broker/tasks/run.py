"""The broker's side of `Run`: what an adapter can do during one stretch of work on a task."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from broker.errors import BrokerError, describe
from broker.executor import (
    Access,
    Api,
    Child,
    Earlier,
    Event,
    Failed,
    Hook,
    Json,
    ModelError,
    ModelInfo,
    Parked,
    Process,
    Reply,
    Stop,
    TaskInfo,
    ToolResult,
    ToolSpec,
)
from broker.identity import Caller, digest, new_credential
from broker.ids import new_id
from broker.journal import events, tasks
from broker.journal.events import EventType
from broker.journal.tasks import Task
from broker.meter import Answer, Meter
from broker.meter.upstream import Sink
from broker.routing.executors import Executor
from broker.sandbox.process import Door
from broker.sandbox.workspace import Workspace
from broker.scope import Scope
from broker.shapes.tasks import TaskRequest
from broker.store import Store, StoreUnavailable
from broker.tasks import lineage, workspaces
from broker.tasks.admission import Admission
from broker.tasks.brake import Brake
from broker.tasks.live_text import LiveText
from broker.tasks.stops import stop_for
from broker.tasks.storage import Storage
from broker.telemetry import traces
from broker.tools.gate import ApprovalNeeded, Gate
from broker.tools.tool import Bench

T = TypeVar("T")

AGENT_PORT = 8080
# An agent that has been refused gets this long to save its session and exit.
EXIT_GRACE_S = 5
# A call that its agent has left behind gets this long to finish, so that it is metered and not estimated.
CALL_GRACE_S = 2
FLUSH_S = 1
# A notice of an approval can be lost.
RECHECK_S = 60
WORKSPACE_TOOLS = ("shell", "read_file", "write_file", "edit_file", "search_files")
# An agent that cannot resume would start again from nothing after these.
WAITING_TOOLS = ("ask_user", "run_tasks")


@dataclass
class Plant:
    """What all runs share."""

    store: Store
    meter: Meter
    gate: Gate
    admission: Admission
    agent_door: Callable[[], Door]
    """Serves the meter and the gate inside a sandbox."""
    storage: Storage
    by_token: dict[str, "TaskRun"] = field(default_factory=dict)

    def run_for(self, token: str) -> "TaskRun | None":
        return self.by_token.get(digest(token))


class TaskRun:
    def __init__(
        self,
        plant: Plant,
        scope: Scope,
        record: Task,
        executor: Executor,
        task: TaskInfo,
        brake: Brake,
        files: Workspace,
        follows: str | None,
    ) -> None:
        self.task = task
        self.scope = scope
        self.executor = executor
        self.outage: StoreUnavailable | None = None
        """Set if the store failed. The stretch is then given up like a crash, whatever the adapter made of it."""
        self._plant, self._store, self._record, self._brake = plant, plant.store, record, brake
        self._files, self._follows = files, follows
        self.bench = Bench(plant.store, scope, self._files, self._confine, self)
        self._access: Access | None = None
        self._results: dict[str, ToolResult | None] | None = None if task.resumed else {}
        self._calls: set[asyncio.Task[Any]] = set()
        self._keeping: asyncio.Task[None] | None = None
        self._hook: Hook | None = None
        self._exit = self.bench.resources
        self._woken = self._exit.enter_context(plant.store.watch(tasks.WOKEN, record.id))
        self._woken.set()

    @property
    def workspace(self) -> Path:
        return self._files.root

    @property
    def access(self) -> Access:
        if self._access is None:
            self._access = Access(
                f"http://127.0.0.1:{AGENT_PORT}", new_credential("hbt"), self.scope.live.config.url_for_agents
            )
            self._plant.by_token[digest(self._access.token)] = self
        return self._access

    @property
    def trace_headers(self) -> Mapping[str, str]:
        return traces.to_headers(self.scope.trace)

    def model_info(self, name: str | None = None) -> ModelInfo:
        return self._plant.meter.find(name or self._record.progress.model).info

    async def model(self, request: Json, purpose: str = "main", *, api: Api | None = None) -> Reply:
        text = LiveText(self._store, self._record)
        try:
            with self._stopping():
                model = self._plant.meter.find(request.get("model") or self._record.progress.model)
                api = api or model.info.apis[0]
                answer = await self._plant.meter.call(
                    self.scope, model, api, request, purpose=purpose, on_text=text.add
                )
        except BrokerError as error:
            raise ModelError(error.status, error.code, error.detail) from error
        finally:
            text.close()
        return Reply(answer.call_id, answer.body)

    async def serve_model(self, api: Api, request: Json, headers: Mapping[str, str], sink: Sink | None) -> Answer:
        """A call that the agent makes over HTTP with its task token. A model that is not ours means the executor's."""
        model = self._plant.meter.find(request.get("model"), self._record.progress.model)
        if self._files.keep and not self._keeping:
            self._keeping = asyncio.create_task(self._keep_session_soon())
        call = asyncio.create_task(self._plant.meter.call(self.scope, model, api, request, headers=headers, sink=sink))
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        try:
            return await call
        except BrokerError as error:
            self._note(error)
            raise

    async def last_call(self, purpose: str = "main") -> tuple[Json, Reply | None] | None:
        after = self._record.progress.attempt_seq
        last = await self._store.report(lineage.last_call, self.task.id, after, purpose) if self.task.resumed else None
        return last[1:] if last else None

    async def earlier(self) -> Earlier | None:
        return await self._store.report(lineage.earlier, self._follows) if self._follows else None

    async def spawn(self, key: str, request: Json) -> str:
        parent = self._record
        inherited: Json = {"team": parent.team or None, "labels": parent.terms.labels}
        inherited["on_behalf_of"] = parent.terms.on_behalf_of or None
        try:
            child = TaskRequest.model_validate(request | inherited)
        except ValidationError as error:
            raise BrokerError(422, "invalid_request", describe(error)) from None
        caller = Caller(parent.principal, tuple(parent.terms.groups))
        return await self._plant.admission.submit(
            caller, child, idempotency_key=f"{parent.id}/{key}", trace_headers=self.trace_headers, parent=parent
        )

    async def children(self, ids: Sequence[str]) -> Sequence[Child]:
        return await self._store.read(lineage.children, self.scope, ids)

    async def tools(self) -> Sequence[ToolSpec]:
        return await self._plant.gate.catalogue.offered(self.scope)

    async def call(self, call_id: str, tool: str, args: Json) -> ToolResult:
        results = await self._recorded_results()
        if result := results.get(call_id):
            return result
        with self._stopping():
            result = await self._plant.gate.call(self.bench, call_id, tool, args, interrupted=call_id in results)
        results[call_id] = result
        return result

    async def authorize(self, call_id: str, tool: str, args: Json, *, again: bool = False) -> str | None:
        return await self._patiently(lambda: self._plant.gate.authorize(self.bench, call_id, tool, args, again=again))

    async def served_tools(self) -> list[ToolSpec]:
        return [spec for spec in await self.tools() if self._can_serve(spec.name)]

    async def serve_tool(self, tool: str, args: Json) -> ToolResult:
        """A call that the agent makes over MCP with its task token."""
        if not self._can_serve(tool):
            return ToolResult(f"There is no tool {tool!r} for this executor.", is_error=True)
        call_id = new_id("call")
        try:
            return await self._serve(self._patiently(lambda: self._plant.gate.call(self.bench, call_id, tool, args)))
        except Stop as stop:
            # Answered, the agent would go on spending. Held for a moment, it writes its session.
            await asyncio.sleep(FLUSH_S)
            self._brake.pull(stop.result)
            raise

    def _can_serve(self, tool: str) -> bool:
        guarantees = self.executor.guarantees
        return guarantees.workspace if tool in WORKSPACE_TOOLS else guarantees.resumable or tool not in WAITING_TOOLS

    async def serve_hook(self, body: Json) -> Json:
        if self._hook is None:
            raise BrokerError(404, "no_hook", "This executor has no hook.")
        return await self._serve(self._hook(body))

    async def report(self, call_id: str, result: ToolResult) -> None:
        with self._stopping():
            await self._plant.gate.report(self.bench, call_id, result)

    async def emit(self, type: str, data: Json) -> None:
        if type.startswith(events.RESERVED) or not type.replace(".", "_").isidentifier():
            raise ValueError(f"An adapter cannot emit {type!r}. Use a type of its own, such as agent.progress.")
        await self._append(type, data)

    async def events(self, *types: str) -> Sequence[Event]:
        return await self._store.report(events.of_types, self.task.id, self._record.progress.attempt_seq, types)

    async def checkpoint(self, state: Json) -> None:
        if self._record.progress.ran_processes:
            await self._keep_files()
        await self._append(EventType.ATTEMPT_CHECKPOINT, state)

    async def last_event(self, type: str) -> Event | None:
        return await self._store.read(events.latest, self.task.id, self._record.progress.attempt_seq, type)

    async def last_checkpoint(self) -> Json | None:
        event = await self.last_event(EventType.ATTEMPT_CHECKPOINT)
        return event.data if event else None

    async def inbox(self) -> Sequence[str]:
        if not self._woken.is_set():
            return ()
        self._woken.clear()
        progress = self._record.progress
        messages = await self._store.read(events.of_types, self.task.id, progress.inbox_seq, [EventType.TASK_MESSAGE])
        if messages:
            progress.inbox_seq = messages[-1].seq
        return [message.data["text"] for message in messages if message.data.get("attempt") in (None, progress.attempt)]

    @asynccontextmanager
    async def process(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        mounts: Sequence[Path] = (),
        files: Mapping[str, str] | None = None,
        masked: Sequence[str] = (),
        hook: Hook | None = None,
    ) -> AsyncIterator[Process]:
        self._record.progress.touched_workspace = self._record.progress.ran_processes = True
        with self._stopping():
            await self._store.write(tasks.record, self._record, is_intent=True)
        self._files.home.mkdir(parents=True, exist_ok=True)
        tracing = {name.upper(): value for name, value in self.trace_headers.items()}
        self._hook = hook
        async with workspaces.confine_task(
            self._store,
            self.scope,
            self._files,
            argv,
            files=files,
            masked=masked,
            home=self._files.home,
            env={**tracing, **(env or {})},
            mounts=[*self.executor.adapter.mounts, *mounts],
            doors={AGENT_PORT: self._plant.agent_door()},
        ) as process:
            yield process

    async def close(self) -> None:
        """Kills the task token, and sees that every call made with it is settled."""
        if self._access:
            del self._plant.by_token[digest(self._access.token)]
        if self._keeping:
            self._keeping.cancel()
        if self._calls and not isinstance(self._brake.result, Failed):
            await asyncio.wait(self._calls, timeout=CALL_GRACE_S)
        for call in self._calls:
            call.cancel()
        if self._calls:
            await asyncio.wait(self._calls)
        await self._exit.aclose()

    def _confine(self, argv: Sequence[str]) -> AbstractAsyncContextManager[Process]:
        return workspaces.confine_task(self._store, self.scope, self._files, argv, mounts=self.executor.adapter.mounts)

    async def _serve(self, work: Coroutine[Any, Any, T]) -> T:
        """Work that came over HTTP must end with the stretch, whatever becomes of its connection."""
        call = asyncio.create_task(work)
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        await asyncio.wait([call])
        if call.cancelled():
            raise tasks.Deposed
        return call.result()

    async def _patiently(self, ask_gate: Callable[[], Awaitable[T]]) -> T:
        """Keeps a live agent waiting for an approval: a short while if it can resume, or else on the task's clock."""
        resumable = self.executor.guarantees.resumable
        deadline = time.monotonic() + (self.scope.live.config.approval_grace_s if resumable else math.inf)
        with self._stopping(), self._store.watch(tasks.WOKEN, self.task.id) as woken:
            while True:
                try:
                    return await ask_gate()
                except ApprovalNeeded:
                    if time.monotonic() >= deadline:
                        raise
                with self._brake.paused(self._record.skip_time) if resumable else nullcontext():
                    await woken.next(min(deadline - time.monotonic(), RECHECK_S))
                # An approval that is used now would be spent on an agent that is being stopped.
                if self._brake.result:
                    raise Stop(self._brake.result)

    async def _keep_files(self) -> None:
        if self._files.keep:
            with self._stopping():
                await self._files.keep()

    async def _keep_session_soon(self) -> None:
        """An agent writes its session a moment after it has asked the model."""
        await asyncio.sleep(FLUSH_S)
        try:
            with suppress(Stop), self._stopping():
                await self._keep_files()
                await self._store.write(tasks.record, self._record)
        finally:
            self._keeping = None

    async def _append(self, type: str, data: Json) -> None:
        with self._stopping():
            await self._store.write(tasks.record, self._record, events.new(type, data))

    async def _recorded_results(self) -> dict[str, ToolResult | None]:
        """None stands for a call that has an intent and no result."""
        if self._results is None:
            self._results = {
                event.data["call_id"]: ToolResult.from_json(event.data["result"]) if "result" in event.data else None
                for event in await self.events(EventType.TOOL_REQUESTED, EventType.TOOL_FINISHED)
            }
        return self._results

    @contextmanager
    def _stopping(self) -> Iterator[None]:
        """Turns a refusal that ends or parks the task into `Stop`."""
        if self._brake.result:
            raise Stop(self._brake.result)
        try:
            yield
        except Stop as stop:
            self._brake.pull(stop.result, EXIT_GRACE_S)
            raise
        except ApprovalNeeded as needed:
            parked = Parked("approval", {"approval_id": needed.approval_id})
            self._brake.pull(parked, EXIT_GRACE_S)
            raise Stop(parked) from None
        except BrokerError as error:
            if result := self._note(error):
                raise Stop(result) from None
            raise

    def _note(self, error: BrokerError) -> Failed | Parked | None:
        result = stop_for(error)
        if isinstance(error, StoreUnavailable):
            self.outage, result = error, Failed(error.detail, "interrupted")
        if result:
            self._brake.pull(result, EXIT_GRACE_S)
        return result

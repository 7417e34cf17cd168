"""The broker's side of `Run`: what an adapter can do during one stretch of work on a task."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from broker.errors import BrokerError, describe
from broker.executor import (
    Access,
    Api,
    Child,
    Earlier,
    Event,
    Hook,
    Json,
    ModelError,
    ModelInfo,
    Process,
    Reply,
    TaskInfo,
    ToolResult,
    ToolSpec,
)
from broker.identity import Caller, digest, new_credential
from broker.journal import events, tasks
from broker.journal.events import EventType
from broker.journal.tasks import Task
from broker.meter import Meter
from broker.routing.executors import Executor
from broker.sandbox.process import ProtocolFactory
from broker.schemas.tasks import TaskRequest
from broker.scope import CallScope
from broker.store import Store
from broker.tasks import lineage
from broker.tasks.admission import Admission
from broker.tasks.channel import AgentChannel
from broker.tasks.control import RunControl
from broker.tasks.guard import Guard
from broker.tasks.live_text import LiveText
from broker.telemetry import traces
from broker.tools.gate import Gate
from broker.tools.tool import ToolContext
from broker.workspaces import environments
from broker.workspaces.storage import Storage
from broker.workspaces.workspace import Workspace

AGENT_PORT = 8080


@dataclass
class Plant:
    """What all runs share."""

    store: Store
    meter: Meter
    gate: Gate
    admission: Admission
    agent_listener: Callable[[], ProtocolFactory]
    """Serves the meter and the gate inside a sandbox."""
    storage: Storage
    by_token: dict[str, AgentChannel] = field(default_factory=dict)

    def channel_for(self, token: str) -> AgentChannel | None:
        return self.by_token.get(digest(token))


class TaskRun:
    def __init__(
        self,
        plant: Plant,
        scope: CallScope,
        record: Task,
        executor: Executor,
        task: TaskInfo,
        control: RunControl,
        files: Workspace,
    ) -> None:
        self.task = task
        self.scope = scope
        self.executor = executor
        self._plant, self._store, self._record = plant, plant.store, record
        self._files = files
        self.context = ToolContext(plant.store, scope, self._files, self._confine, self)
        self.guard = Guard(self.context, control, resumable=executor.guarantees.resumable)
        self._channel = AgentChannel(plant.meter, plant.gate, self.context, self.guard, executor.guarantees)
        self._access: Access | None = None
        self._results: dict[str, ToolResult | None] | None = None if task.resumed else {}
        self._exit = self.context.resources
        self._woken = self._exit.enter_context(plant.store.watch(tasks.WOKEN, record.id))
        self._woken.set()

    @property
    def workspace(self) -> Path:
        self._files.write_out()
        return self._files.root

    @property
    def access(self) -> Access:
        if self._access is None:
            self._access = Access(
                f"http://127.0.0.1:{AGENT_PORT}", new_credential("hbt"), self.scope.live.config.url_for_agents
            )
            self._plant.by_token[digest(self._access.token)] = self._channel
        return self._access

    @property
    def trace_headers(self) -> Mapping[str, str]:
        return traces.to_headers(self.scope.trace)

    def model_info(self, name: str | None = None) -> ModelInfo:
        return self._plant.meter.find(name or self._record.state.model).info

    async def model(self, request: Json, purpose: str = "main", *, api: Api | None = None) -> Reply:
        text = LiveText(self._store, self._record)
        try:
            with self.guard.stopping():
                model = self._plant.meter.find(request.get("model") or self._record.state.model)
                api = api or model.info.apis[0]
                is_gated = self.executor.guarantees.gated
                answer = await self._plant.meter.call(
                    self.scope, model, api, request, purpose=purpose, on_text=text.add, settles_behind=is_gated
                )
        except BrokerError as error:
            raise ModelError(error.status, error.code, error.detail) from error
        finally:
            text.close()
        return Reply(answer.call_id, answer.body)

    async def last_call(self, purpose: str = "main") -> tuple[Json, Reply | None] | None:
        if not self.task.resumed:
            return None
        await self._catch_up()
        last = await self._store.report(lineage.last_call, self.task.id, self._record.state.attempt_seq, purpose)
        return last[1:] if last else None

    async def earlier(self) -> Earlier | None:
        return await self._store.report(lineage.earlier, self._files.follows) if self._files.follows else None

    async def spawn(self, key: str, request: Json) -> str:
        parent = self._record
        inherited: Json = {"team": parent.team or None, "labels": parent.spec.labels}
        inherited["on_behalf_of"] = parent.spec.on_behalf_of or None
        try:
            child = TaskRequest.model_validate(request | inherited)
        except ValidationError as error:
            raise BrokerError(422, "invalid_request", describe(error)) from None
        await self._catch_up()
        caller = Caller(parent.principal, tuple(parent.spec.groups))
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
        with self.guard.stopping():
            result = await self._plant.gate.call(self.context, call_id, tool, args, interrupted=call_id in results)
        results[call_id] = result
        return result

    async def authorize(self, call_id: str, tool: str, args: Json, *, again: bool = False) -> str | None:
        return await self.guard.patiently(
            lambda: self._plant.gate.authorize(self.context, call_id, tool, args, again=again)
        )

    async def report(self, call_id: str, result: ToolResult) -> None:
        with self.guard.stopping():
            await self._plant.gate.report(self.context, call_id, result)

    async def emit(self, type: str, data: Json) -> None:
        if type.startswith(events.RESERVED) or not type.replace(".", "_").isidentifier():
            raise ValueError(f"An adapter cannot emit {type!r}. Use a type of its own, such as agent.progress.")
        await self._append(type, data)

    async def events(self, *types: str) -> Sequence[Event]:
        await self._catch_up()
        return await self._store.report(events.of_types, self.task.id, self._record.state.attempt_seq, types)

    async def checkpoint(self, state: Json) -> None:
        if self._record.state.ran_processes:
            await self._channel.keep_files()
        await self._append(EventType.ATTEMPT_CHECKPOINT, state)

    async def last_event(self, type: str) -> Event | None:
        await self._catch_up()
        return await self._store.read(events.latest, self.task.id, self._record.state.attempt_seq, type)

    async def last_checkpoint(self) -> Json | None:
        event = await self.last_event(EventType.ATTEMPT_CHECKPOINT)
        return event.data if event else None

    async def inbox(self) -> Sequence[str]:
        if not self._woken.is_set():
            return ()
        self._woken.clear()
        state = self._record.state
        messages = await self._store.read(events.of_types, self.task.id, state.inbox_seq, [EventType.TASK_MESSAGE])
        if messages:
            # An earlier write must not save the new mark before the adapter has saved the messages.
            await self._catch_up()
            state.inbox_seq = messages[-1].seq
        return [message.data["text"] for message in messages if message.data.get("attempt") in (None, state.attempt)]

    def waiting(self) -> AbstractAsyncContextManager[None]:
        return self._channel.waiting()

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
        self._record.state.touched_workspace = self._record.state.ran_processes = True
        with self.guard.stopping():
            await self._store.write(tasks.record, self._record, is_intent=True)
        self._files.home.mkdir(parents=True, exist_ok=True)
        tracing = {name.upper(): value for name, value in self.trace_headers.items()}
        self._channel.hook = hook
        async with environments.confine_task(
            self._store,
            self.scope,
            self._files,
            argv,
            files=files,
            masked=masked,
            home=self._files.home,
            env={**tracing, **(env or {})},
            mounts=[*self.executor.adapter.mounts, *mounts],
            listeners={AGENT_PORT: self._plant.agent_listener()},
        ) as process:
            yield process

    async def close(self) -> None:
        """Kills the task token, and sees that every call made with it is settled."""
        if self._access:
            del self._plant.by_token[digest(self._access.token)]
        await self._channel.close()
        await self._exit.aclose()

    def _confine(self, argv: Sequence[str]) -> AbstractAsyncContextManager[Process]:
        return environments.confine_task(
            self._store, self.scope, self._files, argv, mounts=self.executor.adapter.mounts
        )

    async def _append(self, type: str, data: Json) -> None:
        with self.guard.stopping():
            await self._store.write(tasks.record, self._record, events.new(type, data))

    async def _catch_up(self) -> None:
        """Waits until all that the task has done so far is in its journal."""
        if (behind := self._record.behind) and (self._record.lost or not behind.done()):
            with self.guard.stopping():
                await self._store.write(tasks.record, self._record)

    async def _recorded_results(self) -> dict[str, ToolResult | None]:
        """None stands for a call that has an intent and no result."""
        if self._results is None:
            self._results = {
                event.data["call_id"]: ToolResult.from_json(event.data["result"]) if "result" in event.data else None
                for event in await self.events(EventType.TOOL_REQUESTED, EventType.TOOL_FINISHED)
            }
        return self._results

"""The broker's side of `Run`: what an adapter can do during one run of a task."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager
from functools import partial
from pathlib import Path

from broker.errors import BrokerError
from broker.events import (
    RESERVED_PREFIXES,
    AgentEvent,
    Checkpoint,
    Event,
    ModelText,
    TaskMessage,
    ToolFinished,
    ToolRequested,
)
from broker.executor import (
    Access,
    Api,
    Child,
    E,
    Earlier,
    Failed,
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
from broker.journal import conversation, events, tasks
from broker.journal.writer import TaskWriter
from broker.meter import Meter
from broker.providers.formats import FORMATS
from broker.providers.request import ModelRequest
from broker.routing.executors import Executor
from broker.sandbox.backends import Sandboxes
from broker.scope import CallScope
from broker.tasks import answers, children, follow_ups
from broker.tasks.admission import Admission
from broker.tasks.channel import AgentChannel, Listener, TaskTokens
from broker.tasks.control import RunControl
from broker.tasks.state import ReadInbox, Touched
from broker.telemetry import traces
from broker.tools.gate import Gate
from broker.tools.tool import ToolContext
from broker.workspaces import environments
from broker.workspaces.workspace import Workspace

TEXT_INTERVAL_S = 0.1


class TaskRun:
    """The `Run` that an adapter holds. `broker.executor` says what each of its methods promises."""

    def __init__(
        self,
        task: TaskInfo,
        scope: CallScope,
        executor: Executor,
        control: RunControl,
        workspace: Workspace,
        *,
        meter: Meter,
        gate: Gate,
        admission: Admission,
        tokens: TaskTokens,
        agent_listener: Listener,
    ) -> None:
        assert scope.writer
        self.task, self.scope, self.executor, self.control = task, scope, executor, control
        self._sandboxes = Sandboxes()
        confine = partial(
            environments.confine_task,
            scope.writer.store,
            scope,
            workspace,
            mounts=executor.adapter.mounts,
            sandboxes=self._sandboxes,
        )
        self.context = ToolContext(scope.writer.store, scope, workspace, confine, self)
        self._writer, self._store, self._workspace = scope.writer, scope.writer.store, workspace
        self._gate, self._admission, self._tokens, self._agent_listener = gate, admission, tokens, agent_listener
        self._channel = AgentChannel(meter, gate, self.context, control, executor.guarantees)
        self._access: Access | None = None
        self._results: dict[str, ToolResult | None] | None = None if task.resumed else {}
        self._woken = self.context.resources.enter_context(self._store.watch(tasks.WOKEN, task.id))

    @property
    def workspace(self) -> Path:
        self._workspace.write_out()
        return self._workspace.root

    @property
    def access(self) -> Access:
        if self._access is None:
            token = self._tokens.issue(self._channel)
            url = f"http://127.0.0.1:{self._agent_listener.port}"
            self._access = Access(url, token, self.scope.runtime.config.url_for_agents)
        return self._access

    @property
    def trace_headers(self) -> Mapping[str, str]:
        return traces.to_headers(self.scope.trace)

    @property
    def reads_inbox_between_calls(self) -> bool:
        """An agent in a process of its own can be given a message only when its turn is over."""
        return self.executor.guarantees.continues_conversations and not self.executor.guarantees.sandboxed

    def model_info(self, name: str | None = None) -> ModelInfo:
        return self.scope.runtime.models.find(name or self._writer.task.state.model).info

    async def model(self, request: Json, purpose: str = "main", *, api: Api | None = None) -> Reply:
        text = _StreamedText(self._writer)
        try:
            with self.control.guarding():
                apis = self.model_info(request.get("model")).apis
                asked = ModelRequest(FORMATS[api or apis[0]], request, purpose=purpose)
                answer = await self._channel.step(asked, on_text=text.add)
                if not self.executor.guarantees.gated:
                    # It may act on the reply without asking.
                    await self._writer.flush()
        except BrokerError as error:
            raise ModelError(error.status, error.code, error.detail) from error
        finally:
            text.close()
        return Reply(answer.call_id, answer.body, answer.output_cap)

    async def last_call(self, purpose: str = "main") -> tuple[Json, Reply | None] | None:
        if not self.task.resumed:
            return None
        await self._flush()
        last = await self._store.report(conversation.last_call, self.task.id, self._attempt_seq, purpose)
        return (last.request, last.reply) if last else None

    async def earlier(self) -> Earlier | None:
        follows = self._workspace.follows
        return await self._store.report(follow_ups.earlier, follows) if follows else None

    async def spawn(self, key: str, request: Json) -> str:
        await self._flush()
        return await self._admission.submit_child(self._writer, key, request, self.trace_headers)

    async def children(self, ids: Sequence[str]) -> Sequence[Child]:
        return await self._store.read(children.results, self.scope, ids)

    async def tools(self) -> Sequence[ToolSpec]:
        return await self._gate.catalogue.offered(self.scope)

    async def call(self, call_id: str, tool: str, args: Json) -> ToolResult:
        results = await self._recorded_results()
        if result := results.get(call_id):
            return result
        ask_gate = partial(self._gate.call, self.context, call_id, tool, args, interrupted=call_id in results)
        if self.context.stays_for_s:
            result = await self._channel.awaiting_approval(ask_gate)
        else:
            await self._channel.outwait_pause()
            with self.control.guarding():
                result = await ask_gate()
        results[call_id] = result
        return result

    async def authorize(self, call_id: str, tool: str, args: Json, *, again: bool = False) -> str | None:
        return await self._channel.awaiting_approval(
            lambda: self._gate.authorize(self.context, call_id, tool, args, again=again)
        )

    async def report(self, call_id: str, result: ToolResult) -> None:
        with self.control.guarding():
            await self._gate.report(self.context, call_id, result)

    async def emit(self, type: str, data: Json) -> None:
        if type.startswith(RESERVED_PREFIXES) or not type.replace(".", "_").isidentifier():
            raise ValueError(f"An adapter cannot emit {type!r}. Use a type of its own, such as agent.progress.")
        await self._append(AgentEvent(data, type))

    async def events(self, *kinds: type[E]) -> Sequence[E]:
        await self._flush()
        return await self._store.report(lambda db: events.of_kinds(db, self.task.id, self._attempt_seq, *kinds))

    async def last_event(self, kind: type[E]) -> E | None:
        await self._flush()
        return await self._store.read(lambda db: events.latest(db, self.task.id, self._attempt_seq, kind))

    async def checkpoint(self, state: Json) -> None:
        if self._writer.task.state.ran_processes:
            await self._channel.keep_files()
        await self._append(Checkpoint(state))

    async def last_checkpoint(self) -> Json | None:
        saved = await self.last_event(Checkpoint)
        return saved.data if saved else None

    async def inbox(self) -> Sequence[str]:
        return [message.text for message in await self._take(await self._unread())]

    async def answer_to_question(self) -> Sequence[TaskMessage]:
        """All that is in the inbox, once that has an answer in it."""
        unread = await self._unread()
        return await self._take(unread) if any(message.by and not message.unprompted for message in unread) else ()

    async def keep_answer(self, output: str) -> None:
        with self.control.guarding():
            await self._store.write(answers.keep, self._writer, output)

    @asynccontextmanager
    async def waiting(self) -> AsyncIterator[None]:
        expired = Failed("The agent waited too long. Raise max_wait_s.", "expired")
        expiry = asyncio.get_running_loop().call_later(self.scope.runtime.config.max_wait_s, self.control.stop, expired)
        try:
            with self.control.paused(self._writer.skip_time):
                yield
        finally:
            expiry.cancel()

    def holding(self) -> AbstractContextManager[None]:
        return self.control.holding(self._writer.skip_time)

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
        with self.control.guarding():
            await self._writer.write(Touched(processes=True), is_intent=True)
        self._workspace.home.mkdir(parents=True, exist_ok=True)
        tracing = {name.upper(): value for name, value in self.trace_headers.items()}
        self._channel.hook = hook
        async with environments.confine_task(
            self._store,
            self.scope,
            self._workspace,
            argv,
            files=files,
            masked=masked,
            home=self._workspace.home,
            env={**tracing, **(env or {})},
            mounts=[*self.executor.adapter.mounts, *mounts],
            listeners={self._agent_listener.port: self._agent_listener.protocol},
        ) as process:
            yield process

    async def close(self) -> None:
        """Kills the task token, and sees that every call made with it is settled."""
        if self._access:
            self._tokens.revoke(self._access.token)
        await self._channel.close()
        await self._sandboxes.aclose()
        await self.context.resources.aclose()
        # With this cycle, the conversation would stay in memory until the next collection.
        self.context.link = None

    @property
    def _attempt_seq(self) -> int:
        return self._writer.task.state.attempt_seq

    async def _append(self, event: Event) -> None:
        with self.control.guarding():
            await self._writer.write(event)

    async def _flush(self) -> None:
        if self._writer.is_behind:
            with self.control.guarding():
                await self._writer.flush()

    async def _unread(self) -> list[TaskMessage]:
        read_to = self._writer.task.state.inbox_seq
        if self._writer.message_seq <= read_to and not self._woken.is_set():
            return []
        self._woken.clear()
        return await self._store.read(lambda db: events.of_kinds(db, self.task.id, read_to, TaskMessage))

    async def _take(self, messages: Sequence[TaskMessage]) -> list[TaskMessage]:
        if messages:
            # An earlier write must not save the new mark before the adapter has saved the messages.
            await self._flush()
            self._writer.note(ReadInbox(messages[-1].seq))
        return [message for message in messages if message.attempt in (None, self.task.attempt)]

    async def _recorded_results(self) -> dict[str, ToolResult | None]:
        """None stands for a call that has an intent and no result."""
        if self._results is None:
            past: Sequence[ToolRequested | ToolFinished] = await self.events(ToolRequested, ToolFinished)
            self._results = {e.call_id: e.result if isinstance(e, ToolFinished) else None for e in past}
        return self._results


class _StreamedText:
    """Writes a streamed reply's text as `model.text` events, a few each second however fast it comes."""

    def __init__(self, writer: TaskWriter) -> None:
        self._writer = writer
        self._pending = ""
        self._timer: asyncio.TimerHandle | None = None

    def add(self, text: str) -> None:
        self._pending += text
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(TEXT_INTERVAL_S, self._write_whole_words)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._write(len(self._pending))

    def _write_whole_words(self) -> None:
        # A secret that was split between two events would not be masked.
        self._timer = None
        self._write(max(self._pending.rfind(" "), self._pending.rfind("\n")) + 1)

    def _write(self, length: int) -> None:
        text, self._pending = self._pending[:length], self._pending[length:]
        if text:
            self._writer.show(ModelText(text))

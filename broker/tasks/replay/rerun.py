"""Runs today's adapter and policy on a task's recorded replies. Nothing is spent, changed or written."""

import asyncio
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from broker.events import ModelReplied, ModelRequested, TaskMessage, TodosSet, ToolFinished, ToolRequested
from broker.executor import Api, E, Earlier, Json, ModelError, ModelInfo, Reply, TaskInfo, ToolResult, ToolSpec
from broker.providers.failures import is_overflow
from broker.schemas.replay import Difference
from broker.tasks.replay.records import Records
from broker.tasks.state import Touched, apply
from broker.tools.gate import Gate
from broker.tools.tool import ToolContext
from broker.util.jsontext import dumps, loads

CONTEXT_KINDS = (TaskMessage, TodosSet)


class Halt(Exception):
    """The rerun has found a difference, or has come to the end of the record."""

    def __init__(self, difference: Difference | None = None) -> None:
        self.difference = difference


class RecordedRun:
    """The part of `Run` that the built-in loop uses."""

    def __init__(
        self, gate: Gate, context: ToolContext, task: TaskInfo, records: Records, earlier: Earlier | None
    ) -> None:
        self.task = task
        self.steps = 0
        self._gate, self._context, self._records, self._earlier = gate, context, records, earlier
        self._calls = {e.call_id: e for e in records.begun if isinstance(e, ToolRequested)}
        self.remaining = self._answered_requests()
        self._heard_to = 0

    def _answered_requests(self) -> list[ModelRequested]:
        """A call that was lost, or that failed over to another model, was made again and counts once."""
        records = self._records
        own = [event for event in records.requests if event.purpose != "check"]
        return [
            event
            for event, following in zip_longest(own, own[1:])
            if (result := records.results.get(event.call_id))
            and (
                isinstance(result, ModelReplied)
                or (following and records.step(event).request != records.step(following).request)
            )
        ]

    def model_info(self, name: str | None = None) -> ModelInfo:
        return self._context.scope.runtime.models.find(name or self._context.task.state.model).info

    async def model(self, request: Json, purpose: str = "main", *, api: Api | None = None) -> Reply:
        if not self.remaining:
            raise Halt
        # Nothing here waits, so a long task would keep the event loop to itself.
        await asyncio.sleep(0)
        begun = self.remaining.pop(0)
        step = self._records.step(begun)
        model = self._context.scope.runtime.models.find(request.get("model"), begun.model)
        _compare(step.seq, "request", step.request, loads(dumps(request)))
        _, calling = self._context.scope.decide_model(model.info.name)
        _compare(step.seq, f"policy for model/{model.info.name}", "allow", calling.effect)
        self.steps += 1
        if step.error or step.result is None:
            error = step.error or ""
            raise ModelError(400, "context_overflow" if is_overflow(error) else "provider_error", error)
        return Reply(begun.call_id, step.result, begun.output_cap)

    async def call(self, call_id: str, tool: str, args: Json) -> ToolResult:
        begun, ended = self._calls.get(call_id), self._records.results.get(call_id)
        if begun is None or not isinstance(ended, ToolFinished):
            raise Halt(Difference(seq=None, place="tool call", recorded=None, now=tool) if self.remaining else None)
        call = await self._gate.judge(self._context, call_id, tool, args)
        effect = call.deciding.effect if call.deciding else None
        _compare(begun.seq, f"policy for tool/{tool}", begun.effect, effect)
        if call.tool and not call.refusal:
            task = self._context.task
            task.state = apply(task.state, Touched(data=call.tool.data))
        if tool == "ask_user":
            self._heard_to = ended.seq
        self.steps += 1
        return ended.result

    async def inbox(self) -> Sequence[str]:
        unheard = [event for event in await self.events(TaskMessage) if event.seq > self._heard_to]
        self._heard_to = unheard[-1].seq if unheard else self._heard_to
        return [event.text for event in unheard]

    async def events(self, *kinds: type[E]) -> Sequence[E]:
        now = self.remaining[0].seq if self.remaining else 0
        return [event for event in self._records.journal if isinstance(event, kinds) and event.seq < now]

    async def last_event(self, kind: type[E]) -> E | None:
        return next(reversed(await self.events(kind)), None)

    async def keep_answer(self, output: str) -> None:
        return None

    async def tools(self) -> Sequence[ToolSpec]:
        return await self._gate.catalogue.offered(self._context.scope)

    async def earlier(self) -> Earlier | None:
        return self._earlier

    async def last_call(self, purpose: str = "main") -> None:
        return None

    async def checkpoint(self, state: Json) -> None:
        return None

    async def emit(self, type: str, data: Json) -> None:
        return None


def _compare(seq: int, place: str, recorded: Any, now: Any) -> None:
    """Raises `Halt` at the innermost first place where the two differ."""
    if recorded == now:
        return
    if isinstance(recorded, dict) and isinstance(now, dict):
        for key in recorded | now:
            _compare(seq, f"{place}.{key}", recorded.get(key), now.get(key))
    elif isinstance(recorded, list) and isinstance(now, list):
        for index, pair in enumerate(zip_longest(recorded, now)):
            _compare(seq, f"{place}[{index}]", *pair)
    raise Halt(Difference(seq=seq, place=place, recorded=recorded, now=now))

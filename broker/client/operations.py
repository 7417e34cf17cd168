"""What apps do, typed. Each operation is written here once, and `blocking` runs the same code without an event loop."""

import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from pathlib import Path
from typing import Any
from urllib.parse import quote
from uuid import uuid4

import httpx2
from pydantic_core import to_jsonable_python

from broker.client.connection import Connection, Outage
from broker.errors import BrokerError
from broker.events import TaskEnded
from broker.executor import UNATTENDED_WAITS
from broker.schemas.approvals import ApprovalView
from broker.schemas.books import SpendReport
from broker.schemas.tasks import EventView, TaskRequest, TaskView
from broker.schemas.workspaces import as_given

# Under the idle limit of common load balancers.
POLL_S = 30
CHILDREN_POLL_S = 0.25


def segment(name: str) -> str:
    """An id stays one part of a path, whatever is in it."""
    return quote(name, safe="").replace(".", "%2E") or "%20"


def _task(task_id: str, *rest: str) -> str:
    return "/".join(("/v1/tasks", *map(segment, (task_id, *rest))))


class AsyncClient(Connection):
    async def submit(
        self,
        request: str | TaskRequest = "",
        /,
        *,
        wait_s: float = 0,
        idempotency_key: str | None = None,
        traceparent: str | None = None,
        **fields: Any,
    ) -> TaskView:
        """Takes an input with the other fields of a `TaskRequest` as keywords, or a whole one. `files` may be bytes."""
        if files := fields.get("files"):
            fields["files"] = {path: as_given(f) if isinstance(f, bytes) else f for path, f in files.items()}
        body = {"input": request} if isinstance(request, str) else request.model_dump(exclude_unset=True)
        headers = {"Idempotency-Key": idempotency_key or uuid4().hex}
        headers |= {"traceparent": traceparent} if traceparent else {}
        made = await self.request("POST", "/v1/tasks", to_jsonable_python(body | fields), headers, wait=wait_s or None)
        return TaskView.model_validate(made)

    async def run(self, request: str | TaskRequest = "", /, **options: Any) -> TaskView:
        """Submits, and waits as `wait` does."""
        task = await self.submit(request, wait_s=POLL_S, **options)
        return task if _is_settled(task) else await self.wait(task.id)

    async def task(self, task_id: str) -> TaskView:
        return TaskView.model_validate(await self.get(_task(task_id)))

    async def wait(self, task_id: str, timeout_s: float = float("inf")) -> TaskView:
        """Returns once the task has ended, or waits for an approval, an answer or a budget, or the time is up."""
        deadline = time.monotonic() + timeout_s
        while True:
            wait_s = max(min(deadline - time.monotonic(), POLL_S), 0)
            task = TaskView.model_validate(await self.get(_task(task_id), wait=round(wait_s, 3)))
            if _is_settled(task) or time.monotonic() >= deadline:
                return task
            if task.waiting_for:
                await self._pause(CHILDREN_POLL_S)

    async def stream(self, task_id: str, after: int = 0) -> AsyncGenerator[EventView]:
        """Each event once and in order, until the task has ended, across lost connections and restarts."""
        outage, has_ended = Outage(self), False
        while True:
            try:
                async with aclosing(self._events(_task(task_id, "events"), after)) as frames:
                    async for frame in frames:
                        event, outage = EventView.model_validate_json(frame), Outage(self)
                        after, has_ended = event.seq, has_ended or event.type == TaskEnded.type
                        yield event
                if has_ended:
                    return
                # A stream also closes when the broker shuts down, and then the task may end before it is read again.
                has_ended, outage = (await self.task(task_id)).ended_at is not None, Outage(self)
                await self._pause(0 if has_ended else CHILDREN_POLL_S)
            except httpx2.TransportError as error:
                await outage.bear(error)
            except BrokerError as refusal:
                await outage.sit_out(refusal)

    async def tasks(
        self, /, *, start: str | None = None, end: str | None = None, **filters: str
    ) -> AsyncGenerator[TaskView]:
        """Newest first. The filters are those of `GET /v1/tasks`, such as `q`, `status` and `label`."""
        async for item in self.items("/v1/tasks", **{"from": start, "to": end}, **filters):
            yield TaskView.model_validate(item)

    async def cancel(self, task_id: str) -> TaskView:
        return TaskView.model_validate(await self.post(_task(task_id, "cancel")))

    async def tell(self, task_id: str, text: str) -> TaskView:
        """Answers or steers a task that has not ended."""
        once = {"Idempotency-Key": uuid4().hex}
        return TaskView.model_validate(await self.request("POST", _task(task_id, "messages"), {"text": text}, once))

    async def feedback(self, task_id: str, accepted: bool, *, label: str | None = None, comment: str = "") -> TaskView:
        body = {"accepted": accepted, "label": label, "comment": comment}
        return TaskView.model_validate(await self.post(_task(task_id, "feedback"), body))

    async def approvals(self) -> AsyncGenerator[ApprovalView]:
        """Those that wait for the caller, oldest first."""
        async for item in self.items("/v1/approvals"):
            yield ApprovalView.model_validate(item)

    async def approve(self, approval_id: str, reason: str = "", messages_seen: int | None = None) -> ApprovalView:
        """`messages_seen` is needed once someone has written to the task after the request."""
        return await self._decide(approval_id, "approve", reason, messages_seen)

    async def deny(self, approval_id: str, reason: str = "") -> ApprovalView:
        return await self._decide(approval_id, "deny", reason)

    async def files(self, task_id: str) -> list[str]:
        return [item["path"] async for item in self.items(_task(task_id, "files"), limit=1000)]

    async def download(self, task_id: str, path: str) -> bytes:
        return b"".join([chunk async for chunk in self.chunks(_task(task_id, "files", path))])

    async def patch(self, task_id: str, since: str = "task") -> bytes:
        """The task's changes, for `git apply`."""
        return b"".join([chunk async for chunk in self.chunks(_task(task_id, "patch"), since=since)])

    async def save(self, route: str, to: Path, /, **query: Any) -> None:
        """Writes a download to a file. One that breaks off never passes for a whole one, or replaces one."""

        async def write(path: Path) -> None:
            with path.open("wb") as file:
                async for chunk in self.chunks(route, **query):
                    file.write(chunk)

        # A pipe or a device, such as /dev/stdout, must not be replaced.
        if to.exists() and not to.is_file():
            await write(to)
            return
        to = to.resolve()
        partial = to.with_name(f"{to.name}.{uuid4().hex[:8]}.partial")
        try:
            await write(partial)
            partial.replace(to)
        finally:
            partial.unlink(missing_ok=True)

    async def spend(
        self, /, by: str = "team", *, start: str | None = None, end: str | None = None, **filters: str
    ) -> SpendReport:
        period: Mapping[str, str | None] = {"from": start, "to": end}
        return SpendReport.model_validate(await self.get("/v1/spend", by=by, **period, **filters))

    async def _decide(self, approval_id: str, decision: str, reason: str, seen: int | None = None) -> ApprovalView:
        answer = {"decision": decision, "reason": reason, "messages_seen": seen}
        return ApprovalView.model_validate(await self.post(f"/v1/approvals/{segment(approval_id)}", answer))


def _is_settled(task: TaskView) -> bool:
    return task.ended_at is not None or task.waiting_for not in (None, *UNATTENDED_WAITS)

"""Delivers what is in the outbox, at least once."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping

from broker import outbound
from broker.errors import BrokerError
from broker.executor import Json
from broker.journal import outbox, tasks
from broker.notifications import mail, messages
from broker.runtime import RuntimeRef
from broker.scope import CallScope
from broker.store import Db, Row, Store
from broker.tasks.state import Task
from broker.telemetry import metrics
from broker.util import lanes
from broker.util.jsontext import loads

log = logging.getLogger(__name__)

MAX_IN_FLIGHT = 128
RECHECK_S = 1.0
TIMEOUT_S = 15.0
MAX_REPLY_BYTES = 100

DescribeTask = Callable[[str, str], Awaitable[Json]]
"""A task as its principal sees it, by principal and id."""
Handler = Callable[[str, str, Json], Awaitable[None]]
"""Acts on a message for a target `KIND:NAME`, given the name, the topic and the data. A 5xx refusal is tried again."""


class WebhookSender:
    """Delivers the outbox's messages, and tries again those that fail."""

    def __init__(
        self, store: Store, runtime_ref: RuntimeRef, describe_task: DescribeTask, handlers: Mapping[str, Handler]
    ) -> None:
        self._store, self._runtime_ref, self._describe_task = store, runtime_ref, describe_task
        self._handlers = handlers
        self._sending = Counter[str]()

    async def keep_delivering(self) -> None:
        lanes.enter("sending notifications")
        with self._store.watch(outbox.POSTED) as posted:
            async with asyncio.TaskGroup() as deliveries:
                while True:
                    for message in await self._claim():
                        self._sending[message["target"]] += 1
                        deliveries.create_task(self._deliver(message)).add_done_callback(lambda _: posted.set())
                    await posted.next(RECHECK_S)

    async def _claim(self) -> list[Row]:
        room, sending = MAX_IN_FLIGHT - self._sending.total(), dict(self._sending)
        try:
            due = await self._store.read(outbox.due, sending, 1)
            if room and due:
                return await self._store.write(outbox.claim, sending, room)
        except Exception:
            log.exception("the outbox cannot be read")
        return []

    async def _deliver(self, message: Row) -> None:
        try:
            error, for_good = await self._attempt(message)
            for_good |= error is not None and outbox.is_last_try(message)
            metrics.notifications.labels("given_up" if for_good else "failed" if error else "delivered").inc()
            if error is None:
                await self._store.write(outbox.delivered, message["id"])
            else:
                log.warning(
                    "a notification failed", extra={"id": message["id"], "to": message["target"], "error": error}
                )
                await self._store.write(outbox.failed, message, error, for_good=for_good)
        except Exception:
            log.exception("a notification will be sent again", extra={"id": message["id"]})
        finally:
            self._sending -= Counter([message["target"]])

    async def _attempt(self, message: Row) -> tuple[str | None, bool]:
        """Returns what went wrong, and whether trying again is of no use."""
        name, data, scope = message["target"], loads(message["data"]), None
        secret: str | None
        target = None
        kind, colon, own_name = name.partition(":")
        try:
            if handle := self._handlers.get(kind + colon):
                await handle(own_name, message["topic"], data)
                return None, False
            if name.startswith(outbox.TASK_TARGET):
                task, url, secret = await self._store.write(_task_address, data["id"])
                format, scope = "webhook", CallScope.of_task(self._runtime_ref, task)
                data = await self._describe_task(task.principal, task.id)
            elif target := self._runtime_ref.current.config.notifications.get(name):
                format, url = target.format, target.url.get_secret_value()
                secret = target.secret.get_secret_value() if target.secret else None
            else:
                return "The target is no longer in the config.", True
            public_url = self._runtime_ref.current.config.public_url
            if public_url and (path := messages.console_path(message["topic"], data)):
                data["url"] = public_url + path
            if target and format == "email":
                text = messages.sentence(message["topic"], data)
                return await asyncio.to_thread(mail.send, target, message["id"], text, TIMEOUT_S)
            body = messages.body(format, message["topic"], message["created_ms"], data)
            headers = messages.headers(message["id"], secret, body)
            max_bytes = MAX_REPLY_BYTES if format == "slack" else 0
            reply = await outbound.request(
                self._store, scope, "POST", url, headers=headers, body=body, max_bytes=max_bytes, timeout_s=TIMEOUT_S
            )
        except BrokerError as error:
            return error.detail, error.status < 500
        if 200 <= reply.status < 300:
            return None, False
        return messages.failure(format, reply.status, reply.body)


def _task_address(db: Db, task_id: str) -> tuple[Task, str, str]:
    row = tasks.find(db, task_id)
    if row is None or not (url := tasks.submitted(db, task_id).get("webhook")):
        raise BrokerError(404, "task_not_found", "The task's request has been erased.")
    return tasks.from_row(row), url, outbox.secret_of(db, row["principal"])

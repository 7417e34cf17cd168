"""Carries notices between nodes by LISTEN and NOTIFY, on a connection that also marks the node as present."""

import asyncio
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import orjson
import psycopg
from psycopg.pq import Escaping

from broker.errors import SetupError
from broker.store.db import Listener, Notice, StoreUnavailable

log = logging.getLogger(__name__)

CHANNEL = "broker"
PRESENCE_LOCK = 0x62726F6B6573
# PostgreSQL takes 8,000 bytes in one notification.
MAX_BYTES = 7900
RECONNECT_S = 0.5


def statements(connection: psycopg.Connection[Any], node: str, notices: Sequence[Notice]) -> Iterator[str]:
    unique = list(dict.fromkeys(notices))
    payload = orjson.dumps([node, unique])
    if unique and len(payload) <= MAX_BYTES:
        yield f"NOTIFY {CHANNEL}, {Escaping(connection.pgconn).escape_literal(payload).decode()}"
    elif len(unique) > 1:
        yield from statements(connection, node, unique[: len(unique) // 2])
        yield from statements(connection, node, unique[len(unique) // 2 :])


@dataclass
class Line:
    url: str
    options: Mapping[str, Any]
    node: str
    alone: bool

    async def connect(self) -> psycopg.AsyncConnection[Any]:
        lock = "pg_advisory_lock" if self.alone else "pg_advisory_lock_shared"
        try:
            connection = await psycopg.AsyncConnection.connect(self.url, **self.options)
        except psycopg.OperationalError as error:
            raise StoreUnavailable(error) from error
        try:
            # The server probes, so that a machine that has vanished does not count as present for hours.
            await connection.execute(
                "SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 2; SET tcp_keepalives_count = 3; "
                f"SET lock_timeout = '2s'; SELECT {lock}({PRESENCE_LOCK}); LISTEN {CHANNEL}"
            )
        except psycopg.OperationalError as error:
            await connection.close()
            if isinstance(error, psycopg.errors.LockNotAvailable):
                advice = "Stop it first. Nodes can share a database only if all of them have `cluster` in the config."
                raise SetupError(f"Another broker is serving this database. {advice}") from None
            raise StoreUnavailable(error) from error
        return connection

    async def keep_listening(self, connection: psycopg.AsyncConnection[Any], listener: Listener) -> None:
        while True:
            try:
                async for notification in connection.notifies():
                    node, notices = orjson.loads(notification.payload)
                    for topic, key in notices if node != self.node else ():
                        listener.hear((topic, key))
            except Exception as error:
                log.warning("notices from other nodes are cut off", extra={"error": str(error)})
            finally:
                await connection.close()
            connection = await self._reconnect()
            listener.wake_all()

    async def _reconnect(self) -> psycopg.AsyncConnection[Any]:
        while True:
            await asyncio.sleep(RECONNECT_S)
            try:
                return await self.connect()
            except SetupError as error:
                log.error("the database is contested", extra={"error": str(error)})
            except StoreUnavailable:
                pass

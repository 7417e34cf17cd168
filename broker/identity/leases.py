"""A lock that holds across nodes, such as for renewing a token: a provider that sees one twice may revoke the grant."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from broker.store import Db, Store
from broker.util import clock

# Longer than the calls that are made under one can take.
LEASE_MS = 30_000
POLL_S = 0.1


@asynccontextmanager
async def held(store: Store, name: str) -> AsyncIterator[None]:
    while not (until_ms := await store.write(_take, name)):
        await asyncio.sleep(POLL_S)
    try:
        yield
    finally:
        store.write_behind(lambda db: db.run("DELETE FROM leases WHERE name = ? AND until_ms = ?", name, until_ms))


def _take(db: Db, name: str) -> int | None:
    now = clock.now_ms()
    db.run("DELETE FROM leases WHERE until_ms <= ?", now)
    taken = db.run("INSERT INTO leases (name, until_ms) VALUES (?, ?) ON CONFLICT DO NOTHING", name, now + LEASE_MS)
    return now + LEASE_MS if taken else None

"""2,000 reference tasks at once on a slow provider, each followed by a live stream."""

import asyncio
from collections.abc import Iterator

import aiohttp
import uvloop

from benchmarks import stage
from benchmarks.figures import Figure
from benchmarks.load import resident_mb
from broker.server import allow_many_connections

TASKS = 2000
PROVIDER_DELAY_S = 8


def measure() -> Iterator[Figure]:
    allow_many_connections()
    with stage.provider(PROVIDER_DELAY_S) as provider, stage.broker(provider) as broker:
        peak_mb, most_streams, finished = uvloop.run(_load(broker.url, broker.key("app"), broker.process.pid))
    yield Figure(
        f"Peak memory with {most_streams:,} tasks in flight, each with a live stream", peak_mb, "MB", at_most=400
    )
    yield Figure("Errors among them", TASKS - finished, "tasks", at_most=0)


async def _load(url: str, key: str, pid: int) -> tuple[float, int, int]:
    streams, peak_mb, most_streams = 0, 0.0, 0

    async def follow(session: aiohttp.ClientSession) -> bool:
        nonlocal streams
        async with session.post("/v1/tasks", json=stage.REFERENCE_TASK) as reply:
            task = await reply.json()
        async with session.get(f"/v1/tasks/{task['id']}/events", headers={"Accept": "text/event-stream"}) as stream:
            streams += 1
            events = await stream.read()
            streams -= 1
        return b'"status":"succeeded"' in events

    connector, headers = aiohttp.TCPConnector(limit=0), {"Authorization": f"Bearer {key}"}
    async with aiohttp.ClientSession(url, connector=connector, headers=headers) as session:
        following = asyncio.gather(*(follow(session) for _ in range(TASKS)), return_exceptions=True)
        while not following.done():
            peak_mb, most_streams = max(peak_mb, resident_mb(pid)), max(most_streams, streams)
            await asyncio.sleep(0.1)
    return peak_mb, most_streams, following.result().count(True)

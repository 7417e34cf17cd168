"""Sends requests to a server, and measures what they cost it."""

import asyncio
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

import aiohttp
import orjson
import psutil
import uvloop

CONCURRENCY = 64
ROUNDS = 5
UNIQUE = "{unique}"
"""In a body, it stands for another value each time."""


@dataclass(frozen=True)
class Target:
    url: str
    pid: int
    body: Any
    expected: bytes
    """Every reply must hold this, so that a quick failure cannot pass for speed."""
    headers: Mapping[str, str] = field(default_factory=dict)
    helper_pids: Sequence[int] = ()
    """Other processes whose CPU counts, such as its database."""


def cpu_seconds(pid: int) -> float:
    """User and system time of a process, its threads and its children."""
    root = psutil.Process(pid)
    return sum(sum(process.cpu_times()[:4]) for process in (root, *root.children(recursive=True)))


def resident_mb(pid: int) -> float:
    return psutil.Process(pid).memory_info().rss / 2**20


def cpu_ms_each(target: Target, count: int, concurrency: int = CONCURRENCY) -> float:
    send(target, max(count // 5, concurrency), concurrency)
    pids = (target.pid, *target.helper_pids)
    before = sum(map(cpu_seconds, pids))
    send(target, count, concurrency)
    return (sum(map(cpu_seconds, pids)) - before) / count * 1000


def median_ms(target: Target, count: int) -> float:
    return statistics.median(send(target, count, 1)) * 1000


def in_turns(*measures: Callable[[], float]) -> list[float]:
    """The median of each. Taking turns spreads the machine's noise over them all."""
    rounds = [[measure() for measure in measures] for _ in range(ROUNDS)]
    return [statistics.median(results) for results in zip(*rounds, strict=True)]


def send(target: Target, count: int, concurrency: int) -> list[float]:
    """Returns each request's duration."""
    parts, remaining, durations = orjson.dumps(target.body).split(UNIQUE.encode()), iter(range(count)), []
    headers = {"Content-Type": "application/json", **target.headers}

    async def worker(session: aiohttp.ClientSession) -> None:
        for _ in remaining:
            data, started = uuid4().hex.encode().join(parts), time.perf_counter()
            async with session.post(target.url, data=data, headers=headers) as response:
                reply = await response.read()
            durations.append(time.perf_counter() - started)
            if target.expected not in reply:
                raise RuntimeError(f"{target.url} answered {response.status}: {reply[:500]!r}")

    async def run() -> None:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(worker(session) for _ in range(concurrency)))

    uvloop.run(run())
    return durations

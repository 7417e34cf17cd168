"""A quiet team's small task, and a policy edit, timed while another team does its worst."""

import asyncio
import base64
import io
import os
import statistics
import time
import zipfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

import aiohttp
import orjson
import uvloop

from benchmarks import stage
from benchmarks.figures import Figure
from benchmarks.load import resident_mb
from broker.testing import Asked, LocalBroker, ScriptedProvider, Turn, calls, says

CALM_S, SHORTEST_S, LONGEST_S = 1.5, 3, 12
PHOTOS, PHOTO_BYTES = 5, 3 * 2**20
POLICY = """\
p, team:quiet, *, *, allow
p, team:noisy, *, *, allow
g, quiet, team:quiet
g, noisy, team:noisy
"""
SETTINGS = {
    "models": {
        "fast": {"provider": "mock", "name": "gpt-5-mini"},
        "dear": {"provider": "mock", "name": "dear-1", "price": {"input": 100, "output": 100}},
    },
    "executors": {
        "loop": {"adapter": "loop", "model": "fast"},
        "narrow": {"adapter": "loop", "model": "fast", "max_running": 16},
    },
    "budgets": {"company": {"for": "*", "limit_usd": 50}},
}
QUIET_TASK = {"input": "Write.", "executor": "loop", "files": {"a.txt": "alpha"}}
Noise = Callable[[], Awaitable[object]]


@dataclass
class Team:
    """A caller. Its bodies are encoded beforehand, so that it does not slow the timing."""

    session: aiohttp.ClientSession
    stack: AsyncExitStack

    async def post(self, path: str, body: bytes, expected: bytes) -> Any:
        async with self.session.post(path, data=io.BytesIO(body)) as response:
            return _checked(await response.read(), expected)

    async def get(self, path: str, expected: bytes) -> Any:
        async with self.session.get(path) as response:
            return _checked(await response.read(), expected)

    async def finish(self, task: dict[str, Any]) -> str:
        return (await self.post("/v1/tasks?wait=300", orjson.dumps(task), b'"status":"succeeded"'))["id"]

    async def submit(self, task: bytes, count: int, at_once: int) -> None:
        remaining = iter(range(count))

        async def sender() -> None:
            for _ in remaining:
                await self.post("/v1/tasks", task, b'"status":"')

        await asyncio.gather(*(sender() for _ in range(at_once)))


async def queued_tasks(team: Team) -> Noise:
    async def queue() -> None:
        await team.submit(orjson.dumps({"input": "Hang.", "executor": "narrow"}), 4200, 4)
        await asyncio.sleep(SHORTEST_S)

    return queue


async def waiting_holds(team: Team) -> Noise:
    # Each holds about $3, so 16 of them get a hold on the company's $50, and room is left for small calls.
    unanswered = []
    for number in range(40):
        messages = [{"role": "user", "content": f"{number} Hang. {os.urandom(15_000).hex()}"}]
        call = {"model": "dear", "max_tokens": 100, "messages": messages}
        unanswered.append(asyncio.ensure_future(team.session.post("/llm/v1/chat/completions", json=call)))
        team.stack.callback(unanswered[-1].cancel)
    for answered in (await asyncio.wait(unanswered, timeout=1))[0]:
        raise RuntimeError(f"A call did not wait: {await answered.result().text()}")
    [budget] = (await team.get("/v1/budgets", b'"items"'))["items"]
    if float(budget["held_usd"]) < 45:
        raise RuntimeError(f"The calls do not fill the budget: {budget}")
    return lambda: asyncio.sleep(0)


async def changes(team: Team) -> Noise:
    archive = _zipped({f"src/{number // 100}/{number}.txt": b"text" for number in range(20_000)})
    task_id = await team.finish({"input": "Answer.", "executor": "loop", "workspace": {"archive": archive}})
    return lambda: asyncio.gather(*(team.get(f"/v1/tasks/{task_id}/changes", b'"items"') for _ in range(12)))


async def schemas(team: Team) -> Noise:
    def task(name: str) -> bytes:
        schema = {"properties": {f"{name}{number}": {"type": "string"} for number in range(3700)}}
        return orjson.dumps({"input": "Hang.", "executor": "narrow", "checks": [{"json_schema": schema}]})

    return lambda: asyncio.gather(*(team.submit(task(name), 1, 1) for name in "abcde"))


async def archives(team: Team) -> Noise:
    archive = _zipped({"data.bin": os.urandom(20 * 2**20)})
    task = orjson.dumps({"input": "Hang.", "executor": "narrow", "workspace": {"archive": archive}})
    return lambda: team.submit(task, 20, 4)


async def stalled_streams(team: Team) -> Noise:
    photos = {f"{number}.png": b"\x89PNG" + os.urandom(PHOTO_BYTES) for number in range(PHOTOS)}
    task = {"input": "Look.", "executor": "loop", "workspace": {"archive": _zipped(photos)}}
    path = f"/v1/tasks/{await team.finish(task | {'limits': {'max_cost_usd': 20}})}/events"

    async def stall() -> None:
        await team.stack.enter_async_context(team.session.get(path, headers={"Accept": "text/event-stream"}))

    return lambda: asyncio.gather(*(stall() for _ in range(12)))


# What the noisy team does, how it prepares for that, and the memory that it may add.
ROWS: list[tuple[str, Callable[[Team], Awaitable[Noise]], int]] = [
    ("4,200 tasks queued for 16 slots", queued_tasks, 50),
    ("24 calls waiting for a hold on the company budget", waiting_holds, 50),
    ("12 readers of a 20,000-file task's changes", changes, 50),
    ("five schemas of 96 KB", schemas, 50),
    ("20 tasks with 20 MB archives", archives, 250),
    ("12 stalled streams of a task that read photos", stalled_streams, 100),
]


def measure() -> Iterator[Figure]:
    for name, prepare, most_mb in ROWS:
        with (
            ScriptedProvider(_script, strict=False, keep_records=False) as provider,
            stage.broker(f"{provider.url}/v1", POLICY, **SETTINGS) as broker,
        ):
            calm_ms, noisy_ms, edit_s, added_mb = uvloop.run(_compare(broker, prepare))
        alone = ("alone", calm_ms)
        yield Figure(f"A quiet team's p99 beside {name}", noisy_ms, "ms", alone, at_most=round(calm_ms) + 100)
        yield Figure("A policy edit meanwhile", edit_s, "s", at_most=2)
        yield Figure("Memory added meanwhile, at its peak", added_mb, "MB", at_most=most_mb)


def _script(asked: Asked) -> Turn:
    if "Hang." in asked.prompt:
        return says("Done.", delay_s=600)
    if "Write." in asked.prompt and asked.step == 0:
        return calls("write_file", {"path": "b.txt", "content": "beta"})
    if "Look." in asked.prompt and asked.step < PHOTOS:
        return calls("read_file", {"path": f"{asked.step}.png"})
    return says("Done.")


async def _compare(broker: LocalBroker, prepare: Callable[[Team], Awaitable[Noise]]) -> tuple[float, ...]:
    async with AsyncExitStack() as stack:
        quiet, noisy = [await _team(broker, name, stack) for name in ("quiet", "noisy")]
        await quiet.finish(QUIET_TASK)
        calm_ms = await _p99_ms(quiet, asyncio.ensure_future(asyncio.sleep(CALM_S)))
        noise = await prepare(noisy)
        memory_mb = [resident_mb(broker.process.pid)]
        stack.callback(asyncio.ensure_future(_sample_memory(broker.process.pid, memory_mb)).cancel)
        making_noise = asyncio.gather(noise(), asyncio.sleep(SHORTEST_S))
        editing = asyncio.ensure_future(_edit_policy(broker, quiet))
        noisy_ms = await _p99_ms(quiet, making_noise)
        edit_s = await editing
        # A noisy team that was refused has made no noise, so its error is raised.
        if not making_noise.cancel():
            making_noise.result()
        await asyncio.gather(making_noise, return_exceptions=True)
        return calm_ms, noisy_ms, edit_s, max(memory_mb) - memory_mb[0]


async def _team(broker: LocalBroker, name: str, stack: AsyncExitStack) -> Team:
    headers = {"Authorization": f"Bearer {broker.key(name)}", "Content-Type": "application/json"}
    session = aiohttp.ClientSession(broker.url, headers=headers, connector=aiohttp.TCPConnector(limit=0))
    return Team(await stack.enter_async_context(session), stack)


async def _p99_ms(team: Team, until: asyncio.Future[Any]) -> float:
    """A task that does not finish in time counts with the time that it has had."""
    durations, deadline = list[float](), time.perf_counter() + LONGEST_S
    while not until.done() and (started := time.perf_counter()) < deadline:
        task = asyncio.ensure_future(team.finish(QUIET_TASK))
        await asyncio.wait([task], timeout=LONGEST_S)
        durations.append((time.perf_counter() - started) * 1000)
        if not task.cancel():
            task.result()
    return statistics.quantiles(durations, n=100, method="inclusive")[-1] if durations[1:] else durations[0]


async def _edit_policy(broker: LocalBroker, team: Team) -> float:
    """Seconds from saving a new deny rule until it refuses a task."""
    await asyncio.sleep(0.2)
    broker.policy_path.write_text(f"{POLICY}p, *, submit, kind/probe, deny\n")
    started = time.perf_counter()
    while True:
        async with team.session.post("/v1/tasks", json=QUIET_TASK | {"kind": "probe"}) as response:
            if response.status == 403:
                return time.perf_counter() - started
        await asyncio.sleep(0.05)


async def _sample_memory(pid: int, samples_mb: list[float]) -> None:
    while True:
        samples_mb.append(resident_mb(pid))
        await asyncio.sleep(0.02)


def _zipped(files: dict[str, bytes]) -> str:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for path, content in files.items():
            archive.writestr(path, content)
    return base64.b64encode(packed.getvalue()).decode()


def _checked(reply: bytes, expected: bytes) -> Any:
    if expected not in reply:
        raise RuntimeError(f"The broker answered: {reply[:500]!r}")
    return orjson.loads(reply)

"""Agents' model calls beside Anthropic's own gateway. Both keep a budget, and the broker also has tool rules."""

import asyncio
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import get_args

import aiohttp
import orjson
import uvloop

from benchmarks import agent_traffic, stage
from benchmarks.agent_traffic import MODEL
from benchmarks.figures import Figure
from benchmarks.load import Target, cpu_ms_each, in_turns, resident_mb
from benchmarks.peers import anthropic_gateway
from broker.executor import Api
from broker.server import allow_many_connections
from broker.testing import LocalBroker

POLICY = stage.POLICY + "p, *, call, tool/shell, deny, args.command.contains('rm -rf')\n"
CLIENTS, STREAMS_AT_ONCE = 16, 1000
MODES = {"plain": (False, False), "streamed in one write": (True, False), "paced": (True, True)}
# Calls in a round, by their kilobytes.
COUNTS = {2: 600, 200: 250, 1000: 80}
OTHER_FORMATS = [api for api in get_args(Api) if api != "anthropic"]


def measure() -> Iterator[Figure]:
    allow_many_connections()
    with canned_provider() as provider, broker_on(provider) as broker, anthropic_gateway.running(provider) as gateway:
        ours = partial(target, f"{broker.url}/llm", broker.process.pid, broker.key("app"))
        theirs = partial(target, gateway.url, gateway.pid, gateway.token, helper_pids=(gateway.database_pid,))
        for kilobytes, count in COUNTS.items():
            for mode in MODES:
                pair = (partial(cpu_ms_each, side(kilobytes, mode), count, CLIENTS) for side in (ours, theirs))
                cpu, their_cpu = in_turns(*pair)
                work = f"Agent's call, {kilobytes:,} KB, {mode}, CPU"
                yield Figure(work, cpu, "ms", ("Anthropic's gateway", their_cpu), times_less=2)
        for api in OTHER_FORMATS:
            pair = (partial(cpu_ms_each, ours(200, "paced", each), 150, CLIENTS) for each in (api, "anthropic"))
            cpu, own_cpu = in_turns(*pair)
            yield Figure(f"The same at 200 KB, paced, in `{api}`", cpu, "ms", ("`anthropic`", own_cpu), times_less=1)
        sides = (target(provider, 0, "", 200, "paced"), ours(200, "paced"), theirs(200, "paced"))
        direct, through_us, through_them = uvloop.run(_arrivals_ms(sides))
        added, their_added = through_us[0] - direct[0], through_them[0] - direct[0]
        work = "Time added before the first token, 200 KB"
        yield Figure(work, added, "ms", ("Anthropic's gateway", their_added), times_less=1)
        latest = max(late - on_time for late, on_time in zip(through_us, direct, strict=True))
        yield Figure("The longest delay of any later text", latest, "ms", at_most=25)
        broker.stop()
        started = time.perf_counter()
        broker.start()
        yield Figure("Ready to serve", time.perf_counter() - started, "s", ("Anthropic's gateway", gateway.ready_s))
        crowd = target(f"{broker.url}/llm", broker.process.pid, broker.key("app"), 200, "paced")
        work = f"{STREAMS_AT_ONCE:,} paced streams of 200 KB at once, peak memory"
        yield Figure(work, uvloop.run(_peak_mb(crowd)), "MB", at_most=400)


@contextmanager
def canned_provider() -> Iterator[str]:
    command = [sys.executable, "-m", "benchmarks.peers.canned_provider", "{port}"]
    with stage.peer(command, {"PYTHONPATH": str(stage.HERE.parent)}) as (url, _):
        yield url


@contextmanager
def broker_on(provider: str) -> Iterator[LocalBroker]:
    addresses = {api: provider + "/v1" * api.startswith("openai") for api in get_args(Api)}
    providers = {
        api: {"api": api, "base_url": url, "api_key": "made-up-provider-key"} for api, url in addresses.items()
    }
    price = {"input": 3, "output": 15}
    models = {_model(api): {"provider": api, "price": price, "context_tokens": 10**6} for api in providers}
    executors = {"loop": {"adapter": "loop", "model": MODEL}}
    with stage.broker(provider, POLICY, providers=providers, models=models, executors=executors) as broker:
        yield broker


def _model(api: Api) -> str:
    return MODEL if api == "anthropic" else f"model-in-{api}"


def target(url: str, pid: int, key: str, kilobytes: int, mode: str, api: Api = "anthropic", **more: object) -> Target:
    is_streamed, is_paced = MODES[mode]
    body = agent_traffic.request(api, _model(api), kilobytes, is_streamed=is_streamed, is_paced=is_paced)
    headers = {"Authorization": f"Bearer {key}", "anthropic-version": "2023-06-01", "Broker-Session": "benchmark"}
    ending = {
        "anthropic": b"end_turn",
        "openai-chat": b'"stop"',
        "openai-responses": b"output_tokens",
        "gemini": b"STOP",
    }
    path = agent_traffic.path(api, _model(api), is_streamed=is_streamed)
    return Target(url + path, pid, body, ending[api], headers, **more)


async def _words_ms(session: aiohttp.ClientSession, side: Target, body: bytes) -> list[float]:
    """When each word of one reply arrived."""
    times, reply, started = list[float](), b"", time.perf_counter()
    async with session.post(side.url, data=body, headers={"Content-Type": "application/json", **side.headers}) as got:
        async for chunk in got.content.iter_any():
            reply += chunk
            times += [(time.perf_counter() - started) * 1000] * (reply.count(b"word") - len(times))
    if side.expected not in reply:
        raise RuntimeError(f"{side.url} answered {got.status}: {reply[:500]!r}")
    return times


async def _arrivals_ms(sides: tuple[Target, ...]) -> list[list[float]]:
    """For each side, the median time of each word, one call at a time."""
    body = orjson.dumps(sides[0].body)
    async with aiohttp.ClientSession() as session:
        rounds = [[await _words_ms(session, side, body) for side in sides] for _ in range(25)]
    return [[*map(statistics.median, zip(*calls, strict=True))] for calls in zip(*rounds, strict=True)]


async def _peak_mb(side: Target) -> float:
    body, peak = orjson.dumps(side.body), 0.0
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        calls = asyncio.gather(*(_words_ms(session, side, body) for _ in range(STREAMS_AT_ONCE)))
        while not calls.done():
            peak = max(peak, resident_mb(side.pid))
            await asyncio.sleep(0.02)
        await calls
    return peak

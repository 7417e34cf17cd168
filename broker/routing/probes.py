"""Finds an executor that is dead without giving it a task. Routing does not go by this: people do."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from broker.config import Config
from broker.routing.executors import Executor
from broker.sandbox import backends
from broker.util import clock

TIMEOUT_S = 3
FRESH_MS = 5000


class Probe(NamedTuple):
    at_ms: int
    fault: str | None


async def probe(config: Config, executor: Executor) -> str | None:
    """Why an attempt would fail now. None is no proof that one would work."""
    adapter = executor.adapter
    # An environment's image could have any program.
    if (program := adapter.program) and not any(each.image for each in config.environments.values()):
        envs = [program.env, *({**each.env, **program.env} for each in config.environments.values())]
        if all(backends.choose(config).lacks(program.name, env) for env in envs):
            return f"Its program {program.name.rpartition('/')[2]!r} is missing. Install it, or correct `command`."
    with suppress(TimeoutError):
        async with asyncio.timeout(TIMEOUT_S):
            return await adapter.probe()
    return None


class Probes:
    """Keeps each answer for a few seconds, so that many readers do not add up to a flood for the agent."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[Executor, int, asyncio.Task[str | None]]] = {}

    async def of(self, config: Config, executor: Executor) -> Probe:
        latest, now = self._latest.get(executor.name), clock.now_ms()
        if latest is None or latest[0] is not executor or now - latest[1] > FRESH_MS:
            latest = self._latest[executor.name] = executor, now, asyncio.create_task(probe(config, executor))
        return Probe(latest[1], await asyncio.shield(latest[2]))

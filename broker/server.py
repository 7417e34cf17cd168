"""The server process."""

import asyncio
import gc
import logging
import resource
import signal
import socket
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from types import FrameType

import uvicorn
import uvloop

from broker.app import running, web_app
from broker.errors import SetupError, suggest
from broker.identity import Caller
from broker.ops import first_admin
from broker.ops.reload import load_runtime
from broker.runtime import Runtime
from broker.services import Services
from broker.telemetry.logs import start_logging

log = logging.getLogger(__name__)

SHUTDOWN_GRACE_S = 3
# Longer than the idle limit of common load balancers, which would otherwise reuse a closed connection.
KEEP_ALIVE_S = 75
BACKLOG = 4096
DESCRIPTORS = 65_536
# After each statement and socket call, the event loop waits this long for a busy thread. Python's default is 5 ms.
SWITCH_INTERVAL_S = 0.0001


def serve(
    config_path: Path,
    host: str,
    port: int,
    log_level: str,
    *,
    executors: Collection[str] | None = None,
    needs_cluster: bool = False,
) -> None:
    start_logging(log_level)
    runtime = load_runtime(config_path)
    if needs_cluster and runtime.config.cluster is None:
        raise SetupError(f"Separate workers need `cluster` in {config_path}. On one machine, run `broker serve`.")
    if runtime.config.database and (left := runtime.config.data_dir / "broker.db").exists():
        raise SetupError(f"`database` would leave {left} behind. Run `broker move-to-postgres`, or remove that file.")
    for name in set(executors or ()) - runtime.executors.keys():
        raise SetupError(f"--executors: {name!r} is not defined. {suggest(name, runtime.executors)}")
    allow_many_connections()
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise SetupError(f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --port.") from None
    uvloop.run(_serve(runtime, listener, executors))


async def _serve(runtime: Runtime, listener: socket.socket, executors: Collection[str] | None) -> None:
    async with running(runtime, executors) as services:
        for executor in runtime.executors.values():
            if executor.problem:
                log.warning("executor unavailable", extra={"executor": executor.name, "reason": executor.problem})
        # What start-up made lives for good, so the collector need not walk it again.
        gc.freeze()
        gc.enable()
        gc.set_threshold(50_000, 20, 100)
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        server = http_server(services)
        # uvicorn listens for signals only while it serves.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        log.info("serving", extra={"url": url})
        await _show_the_way_in(services, runtime.config.public_url or url)
        await server.serve([listener])


async def _show_the_way_in(services: Services, url: str) -> None:
    """On a first run. A link is a credential, so it goes only to a terminal, and never to a log."""
    config, admin = services.runtime.config, Caller(first_admin.ADMIN)
    if config.cluster or config.oidc or not services.authority.decide(admin, "admin", "keys").allowed:
        return
    if not await services.store.read(first_admin.is_awaited):
        return
    if sys.stderr.isatty():
        link = await services.store.write(first_admin.sign_in_link, url, admin.principal, "local:serve")
        print(
            f"\nOpen the console as admin. This link works once; `broker console` prints another.\n  {link}\n",
            file=sys.stderr,
        )
    else:
        log.info("run `broker console` beside the config for a link that signs you in as admin")


class _DrainingServer(uvicorn.Server):
    """SIGTERM lets running tasks finish, and their callers hear of it. SIGINT, or a second signal, does not wait."""

    def __init__(self, config: uvicorn.Config, services: Services) -> None:
        super().__init__(config)
        self._services, self._loop = services, asyncio.get_running_loop()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        intake = self._services.admission.intake
        if sig == signal.SIGTERM and not intake.draining:
            intake.draining = True
            self._draining = asyncio.run_coroutine_threadsafe(self._drain(), self._loop)
        else:
            self.should_exit = True

    async def _drain(self) -> None:
        log.info("draining")
        with suppress(TimeoutError):
            async with asyncio.timeout(self._services.runtime.config.drain_s):
                await self._services.dispatcher.drain()
        self.should_exit = True


def http_server(services: Services) -> uvicorn.Server:
    config = uvicorn.Config(
        web_app(services),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=SHUTDOWN_GRACE_S,
    )
    return _DrainingServer(config, services)


def allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        ceiling = DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, DESCRIPTORS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, ceiling), hard))

"""The server process."""

import gc
import logging
import resource
import signal
import socket
from contextlib import suppress
from pathlib import Path

import uvicorn
import uvloop

from broker.app import Setup, running, web_app
from broker.errors import SetupError
from broker.services import Services
from broker.telemetry.logs import start_logging

log = logging.getLogger(__name__)

SHUTDOWN_GRACE_S = 3
# Longer than the idle limit of common load balancers, which would otherwise reuse a closed connection.
KEEP_ALIVE_S = 75
BACKLOG = 4096
DESCRIPTORS = 65_536


def serve(config_path: Path, host: str, port: int, log_level: str) -> None:
    start_logging(log_level)
    setup = Setup.load(config_path)
    allow_many_connections()
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise SetupError(f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --port.") from None
    uvloop.run(_serve(setup, listener))


async def _serve(setup: Setup, listener: socket.socket) -> None:
    async with running(setup) as services:
        for executor in setup.executors.values():
            if executor.problem:
                log.warning("executor unavailable", extra={"executor": executor.name, "reason": executor.problem})
        # What start-up made lives for good, so the collector need not walk it again.
        gc.freeze()
        gc.set_threshold(20_000, 20, 100)
        server = http_server(services)
        # uvicorn listens for signals only while it serves, and raises them again afterwards.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        host, port = listener.getsockname()[:2]
        log.info("serving", extra={"url": f"http://{f'[{host}]' if ':' in host else host}:{port}"})
        await server.serve([listener])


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
    return uvicorn.Server(config)


def allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        ceiling = DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, DESCRIPTORS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, ceiling), hard))

"""Wires the broker together. No other module knows all the parts."""

import asyncio
import fcntl
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from broker.config import Config
from broker.config.load import load_config
from broker.doors import agent, health, llm, rest
from broker.doors.http import problem
from broker.errors import BrokerError, SetupError
from broker.ledger.queue import HoldQueue
from broker.live import Live
from broker.meter import Meter
from broker.meter.models import Model, load_models
from broker.policy import Policy
from broker.policy.load import load_policy
from broker.routing.executors import Executor, load_executors
from broker.routing.router import Router
from broker.services import Services
from broker.services.approvals import Approvals
from broker.services.authority import Authority
from broker.services.books import Books
from broker.services.tasks import Tasks
from broker.store import open_store
from broker.tasks.admission import Admission
from broker.tasks.dispatch import EmbeddedDispatcher
from broker.tasks.run import Plant
from broker.tasks.runner import Runner
from broker.tasks.sweeper import keep_sweeping
from broker.telemetry import traces
from broker.tools.catalogue import Catalogue
from broker.tools.gate import Gate


@dataclass(frozen=True)
class Setup:
    """All that comes from the files, checked."""

    path: Path
    config: Config
    policy: Policy
    models: Mapping[str, Model]
    executors: Mapping[str, Executor]

    @classmethod
    def load(cls, path: Path) -> "Setup":
        config = load_config(path)
        return cls(path, config, load_policy(config.policies), load_models(config), load_executors(config))


@asynccontextmanager
async def running(setup: Setup) -> AsyncIterator[Services]:
    """A broker that works on tasks for as long as the block lasts."""
    async with AsyncExitStack() as stack:
        stack.enter_context(_sole_server(setup.config.data_dir))
        stack.enter_context(traces.exporting())
        store = await open_store(setup.config)
        stack.push_async_callback(store.close)
        live = Live(setup.config, setup.policy)
        queue = HoldQueue(store)
        meter = Meter(store, queue, setup.models)
        stack.push_async_callback(meter.close)
        router = Router(meter, setup.executors)
        plant = Plant(store, meter, Gate(store, Catalogue()), cache(lambda: agent.agent_door(services)))
        authority = Authority(store, live)
        services: Services = Services(
            store=store,
            live=live,
            meter=meter,
            router=router,
            plant=plant,
            admission=Admission(store, live, router),
            authority=authority,
            tasks=Tasks(store, live, authority),
            approvals=Approvals(store, authority),
            books=Books(store, live, authority),
        )

        dispatcher = EmbeddedDispatcher(store, live, Runner(plant, live, router, queue).work)
        stack.push_async_callback(dispatcher.stop)
        await dispatcher.start()
        for chore in (keep_sweeping(store, live),):
            stack.callback(asyncio.create_task(chore).cancel)
        yield services


def web_app(services: Services) -> Starlette:
    routes = [
        *llm.routes(services, accept_keys=True),
        *rest.routes(services),
        *agent.routes(services),
        *health.routes(services),
    ]
    return Starlette(routes=routes, exception_handlers=dict.fromkeys((HTTPException, BrokerError, 500), _as_problem))


def _as_problem(request: Request, error: Exception) -> Response:
    if isinstance(error, BrokerError):
        return problem(error)
    if isinstance(error, HTTPException):
        detail = f"There is no route {request.method} {request.url.path[:200]}. /openapi.json lists the routes."
        response = problem(BrokerError(error.status_code, "no_such_route", detail))
        response.headers.update(error.headers or {})
        return response
    return problem(BrokerError(500, "internal_error", "The broker failed. Its log has the details."))


@contextmanager
def _sole_server(data_dir: Path) -> Iterator[None]:
    """A second server would take the first one's running tasks for those of a crashed one."""
    data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(data_dir / "server.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"Another broker is serving {data_dir}. Stop it, or use another data_dir.") from None
        yield

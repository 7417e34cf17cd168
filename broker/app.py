"""Wires the broker together. No other module knows all the parts."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from broker import console
from broker.api import a2a, agent, health, llm, mcp, openai, rest
from broker.api.http import problem
from broker.config import Config, watch
from broker.config.load import load_config
from broker.errors import BrokerError, needs_extra
from broker.executor import Json
from broker.identity import Caller
from broker.journal.index import keep_indexing
from broker.ledger.queue import HoldQueue
from broker.live import Live
from broker.meter import Meter
from broker.notifications import budgets as budget_alerts
from broker.notifications.sender import WebhookSender
from broker.ops.reload import Reloader
from broker.ops.retention import keep_pruning
from broker.policy import Policy
from broker.policy.load import load_policy
from broker.providers.models import Model, load_models
from broker.routing.executors import Executor, load_executors
from broker.routing.router import Router
from broker.schemas.playbooks import PlaybookView
from broker.services import Services
from broker.services.approvals import Approvals
from broker.services.authority import Authority
from broker.services.books import Books
from broker.services.keys import Keys
from broker.services.notes import Notes
from broker.services.notifications import Notifications
from broker.services.outcomes import Outcomes
from broker.services.policies import Policies
from broker.services.replays import Replays
from broker.services.sessions import Sessions
from broker.services.tasks import Tasks
from broker.store import open_store
from broker.tasks.admission import Admission
from broker.tasks.dispatch import Dispatcher, EmbeddedDispatcher
from broker.tasks.playbooks import load_playbooks
from broker.tasks.run import Plant
from broker.tasks.runner import Runner
from broker.tasks.schedules import keep_ticking
from broker.tasks.sweeper import keep_sweeping
from broker.telemetry import traces
from broker.tools.catalogue import Catalogue
from broker.tools.gate import Gate
from broker.tools.skills import Skill, load_skills
from broker.workspaces.storage import Storage


@dataclass(frozen=True)
class Setup:
    """All that comes from the files, checked."""

    path: Path
    files: watch.Snapshot
    config: Config
    policy: Policy
    models: Mapping[str, Model]
    executors: Mapping[str, Executor]
    playbooks: Mapping[str, PlaybookView]
    skills: Mapping[str, Skill]

    @classmethod
    def load(cls, path: Path) -> "Setup":
        config = load_config(path)
        files = watch.snapshot(path, config)
        policy, models, executors = load_policy(config.policies), load_models(config), load_executors(config)
        return cls(
            path,
            files,
            config,
            policy,
            models,
            executors,
            load_playbooks(config),
            load_skills(config.folder / "skills"),
        )


def put_in_force(setup: Setup, services: Services) -> None:
    """A reload, as one step that never awaits, so that no request sees half of it. All of `Setup` is assigned here."""
    services.live.replace(setup.config, setup.policy)
    services.meter.models = setup.models
    services.router.executors = setup.executors
    services.admission.playbooks = setup.playbooks
    services.plant.gate.catalogue.configure(setup.config, setup.skills)


@asynccontextmanager
async def running(setup: Setup, executors: Collection[str] | None = None) -> AsyncIterator[Services]:
    """A broker that works on tasks for as long as the block lasts. In a cluster, it may keep to some executors."""
    async with AsyncExitStack() as stack:
        stack.enter_context(traces.exporting())
        store = await open_store(setup.config)
        stack.push_async_callback(store.close)
        # Outside a cluster, a second server would take the first one's running tasks for those of a crashed one.
        await store.join(alone=setup.config.cluster is None)
        storage = Storage(setup.config)
        live = Live(setup.config, setup.policy)
        queue = HoldQueue(store)
        meter = Meter(store, queue, setup.models)
        stack.push_async_callback(meter.close)
        router = Router(store, meter, setup.executors)
        admission, catalogue = Admission(store, live, router), Catalogue()
        stack.push_async_callback(catalogue.close)
        plant = Plant(
            store,
            meter,
            Gate(store, queue, catalogue),
            admission,
            cache(lambda: agent.agent_listener(services)),
            storage,
        )
        authority = Authority(store, live)
        tasks = Tasks(store, live, authority, storage)
        dispatcher = _dispatcher(plant, live, router, Runner(plant, live, router, queue), executors)
        services: Services = Services(
            store=store,
            live=live,
            meter=meter,
            router=router,
            plant=plant,
            admission=admission,
            authority=authority,
            tasks=tasks,
            outcomes=Outcomes(store, live, router, admission, authority, tasks),
            replays=Replays(plant, live, router, tasks),
            notes=Notes(store, live, authority, tasks),
            approvals=Approvals(store, live, storage),
            dispatcher=dispatcher,
            keys=Keys(store, authority),
            sessions=Sessions(store, authority),
            policies=Policies(store, live, router, authority),
            notifications=Notifications(store, authority),
            books=Books(store, live, authority),
        )
        put_in_force(setup, services)

        stack.push_async_callback(dispatcher.stop)
        await dispatcher.start()
        for chore in (
            keep_sweeping(store, live),
            keep_pruning(store, live, storage),
            keep_ticking(store, live, admission),
            keep_indexing(store),
            Reloader(store, live, setup.path, setup.files, partial(_prepare_reload, setup, services)).keep_current(),
            WebhookSender(store, live, partial(_describe_task, services)).keep_delivering(),
            budget_alerts.keep_watching(store, live),
        ):
            stack.callback(asyncio.create_task(chore).cancel)
        yield services


def _dispatcher(plant: Plant, live: Live, router: Router, runner: Runner, only: Collection[str] | None) -> Dispatcher:
    if live.config.cluster is None:
        embedded = EmbeddedDispatcher(plant.store, live, runner.work)
        plant.admission.head_start = embedded.start_at_once
        return embedded
    with needs_extra("cluster", "`cluster`"):
        from broker.tasks.dispatch.temporal import TemporalDispatcher
    return TemporalDispatcher(plant.store, live, router, runner.work, live.config.cluster, only)


def _prepare_reload(first: Setup, services: Services) -> Callable[[], None]:
    setup = Setup.load(first.path)
    watch.check_reloadable(first.config, setup.config)
    return partial(put_in_force, setup, services)


async def _describe_task(services: Services, principal: str, task_id: str) -> Json:
    return (await services.tasks.get(Caller(principal), task_id)).model_dump(mode="json")


def web_app(services: Services) -> Starlette:
    routes = [
        *llm.routes(services, accept_keys=True),
        *rest.routes(services),
        *openai.routes(services),
        *mcp.routes(services),
        *a2a.routes(services),
        *agent.routes(services),
        *health.routes(services),
        *console.routes(services),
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

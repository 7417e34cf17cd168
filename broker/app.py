"""Wires the broker together. No other module knows all the parts."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from broker import console
from broker.api import a2a, agent, gateway, health, llm, llm_hooks, mcp, oauth, openai, rest
from broker.api.http import problem
from broker.api.router import IndexedRouter
from broker.errors import BrokerError, needs_extra
from broker.executor import Json
from broker.identity import Caller, pauses
from broker.integrations import forge_polling, hooks
from broker.journal.index import keep_indexing
from broker.ledger.queue import HoldQueue
from broker.meter import Meter
from broker.notifications import budgets as budget_alerts
from broker.notifications.sender import WebhookSender
from broker.notifications.spend import keep_reporting
from broker.ops.audit_export import keep_exporting
from broker.ops.reload import Reloader
from broker.ops.retention import keep_pruning
from broker.routing.nodes import Nodes
from broker.routing.router import Router
from broker.runtime import Runtime, RuntimeRef
from broker.services import Services
from broker.services.approvals import Approvals
from broker.services.audit import Audit
from broker.services.authority import Authority
from broker.services.books import Books
from broker.services.budgets import Budgets
from broker.services.connections import Connections
from broker.services.conversations import Conversations
from broker.services.devices import Devices
from broker.services.keys import Keys
from broker.services.links import Links
from broker.services.notes import Notes
from broker.services.notifications import Notifications
from broker.services.outcomes import Outcomes
from broker.services.pauses import Pauses
from broker.services.people import People
from broker.services.policies import Policies
from broker.services.policy_edits import PolicyEdits
from broker.services.replays import Replays
from broker.services.sessions import Sessions
from broker.services.sign_ins import SignIns
from broker.services.tasks import Tasks
from broker.services.teams import Teams
from broker.store import Store, StoreUnavailable, open_store
from broker.tasks.admission import Admission
from broker.tasks.channel import TaskTokens
from broker.tasks.dispatch import Dispatcher
from broker.tasks.dispatch.embedded import EmbeddedDispatcher
from broker.tasks.runner import Runner
from broker.tasks.schedules import keep_ticking
from broker.tasks.sweeper import keep_sweeping
from broker.telemetry import traces
from broker.tools.catalogue import Catalogue
from broker.tools.gate import Gate
from broker.util.lanes import FairPool
from broker.workspaces.storage import Storage

ANSWERED_ERRORS = (HTTPException, BrokerError, MemoryError, 500)


@asynccontextmanager
async def running(runtime: Runtime, executors: Collection[str] | None = None) -> AsyncIterator[Services]:
    """A broker that works on tasks for as long as the block lasts. In a cluster, it may keep to some executors."""
    async with AsyncExitStack() as stack:
        asyncio.get_running_loop().set_default_executor(FairPool())
        stack.enter_context(traces.exporting())
        store = await open_store(runtime.config)
        stack.push_async_callback(store.close)
        # Outside a cluster, a second server would take the first one's running tasks for those of a crashed one.
        await store.join(alone=runtime.config.cluster is None)
        runtime_ref, storage, holds = RuntimeRef(runtime), Storage(runtime.config), HoldQueue(store)
        await pauses.refresh(store, runtime_ref.pauses)
        nodes = Nodes(store, runtime_ref, executors)
        if nodes.is_cluster:
            await nodes.join()
            stack.push_async_callback(nodes.leave)
            stack.callback(asyncio.create_task(nodes.keep_beating()).cancel)
        meter, catalogue, tokens, router = Meter(store, holds), Catalogue(), TaskTokens(), Router(store, nodes)
        stack.push_async_callback(meter.close)
        stack.push_async_callback(catalogue.close)
        configure_tools = partial(catalogue.configure, store)
        configure_tools(runtime)
        gate = Gate(store, holds, catalogue)
        dispatcher = _dispatcher(store, runtime_ref, router)
        admission = Admission(store, runtime_ref, router, dispatcher)
        listener = agent.AgentListener(meter, tokens)
        stack.push_async_callback(listener.close)
        runner = Runner(store, runtime_ref, router, admission, meter, gate, holds, storage, tokens, listener)
        authority = Authority(store, runtime_ref)
        tasks = Tasks(store, runtime_ref, authority, storage)
        stack.push_async_callback(dispatcher.stop)
        stack.callback(store.stop_waiting)
        reloader = Reloader(store, runtime_ref, [nodes.configure, configure_tools, dispatcher.configure])
        with suppress(StoreUnavailable):  # The reloader tries again.
            await reloader.note_version()
        await dispatcher.start(runner)
        for chore in (
            keep_sweeping(store, runtime_ref),
            keep_pruning(store, runtime_ref, storage),
            keep_ticking(store, runtime_ref, admission),
            keep_indexing(store),
            keep_exporting(store),
            pauses.keep_current(store, runtime_ref.pauses),
            reloader.keep_current(),
            budget_alerts.keep_watching(store, runtime_ref),
            keep_reporting(store, runtime_ref),
        ):
            stack.callback(asyncio.create_task(chore).cancel)
        keys, policy_edits = Keys(store, runtime_ref, authority), PolicyEdits(store, runtime_ref, authority, reloader)
        services = Services(
            store=store,
            runtime_ref=runtime_ref,
            storage=storage,
            meter=meter,
            gate=gate,
            tokens=tokens,
            router=router,
            admission=admission,
            dispatcher=dispatcher,
            authority=authority,
            tasks=tasks,
            conversations=Conversations(store, tasks, admission),
            outcomes=Outcomes(store, runtime_ref, router, admission, authority, tasks),
            replays=Replays(store, runtime_ref, gate, tasks),
            notes=Notes(store, runtime_ref, authority, tasks),
            approvals=Approvals(store, runtime_ref, storage),
            keys=keys,
            sign_ins=SignIns(store, runtime_ref, authority),
            connections=Connections(store, runtime_ref, authority),
            devices=Devices(store, runtime_ref, authority),
            people=People(store, runtime_ref, authority),
            sessions=Sessions(store, authority),
            pauses=Pauses(store, runtime_ref, authority),
            policies=Policies(store, runtime_ref, authority),
            audit=Audit(store, authority),
            policy_edits=policy_edits,
            teams=Teams(store, authority, reloader, policy_edits, keys),
            notifications=Notifications(store, authority),
            budgets=Budgets(store, runtime_ref, authority, reloader),
            books=Books(store, runtime_ref, authority),
            links=Links(store, runtime_ref, authority),
        )
        sender = WebhookSender(store, runtime_ref, partial(_describe_task, tasks), hooks.handlers(services))
        for chore in (sender.keep_delivering(), forge_polling.keep_asking(services)):
            stack.callback(asyncio.create_task(chore).cancel)
        yield services


def _dispatcher(store: Store, runtime_ref: RuntimeRef, router: Router) -> Dispatcher:
    if (cluster := runtime_ref.current.config.cluster) is None:
        return EmbeddedDispatcher(store, runtime_ref, router.capacity)
    with needs_extra("cluster", "`cluster`"):
        from broker.tasks.dispatch.temporal import TemporalDispatcher
    return TemporalDispatcher(store, runtime_ref, router, cluster)


async def _describe_task(tasks: Tasks, principal: str, task_id: str) -> Json:
    return (await tasks.get(Caller(principal), task_id)).model_dump(mode="json")


def web_app(services: Services) -> Starlette:
    llm_routes = llm.routes(services.meter, services.tokens, services.authority)
    routes = [
        *llm_hooks.routes(services),
        *llm_routes,
        *rest.routes(services),
        *openai.routes(services),
        *mcp.routes(services),
        *a2a.routes(services),
        *agent.routes(services.tokens),
        *gateway.routes(services, llm_routes),
        *oauth.routes(services),
        *hooks.routes(services),
        *health.routes(services),
        *console.routes(services),
    ]
    app = Starlette(exception_handlers=dict.fromkeys(ANSWERED_ERRORS, partial(_refuse, services)))
    app.router = IndexedRouter(routes)
    return app


async def _refuse(services: Services, request: Request, error: Exception) -> Response:
    is_browsing = request.method == "GET" and request.headers.get("accept", "").startswith("text/html")
    if is_browsing and isinstance(error, HTTPException):
        return await console.not_found(services, request)
    return _as_problem(request, error)


def _as_problem(request: Request, error: Exception) -> Response:
    if isinstance(error, BrokerError):
        return problem(error)
    if isinstance(error, MemoryError):
        return problem(BrokerError(503, "out_of_memory", "The broker is out of memory. Try again.", retry_after_s=5))
    if isinstance(error, HTTPException):
        detail = f"There is no route {request.method} {request.url.path[:200]}. /openapi.json lists the routes."
        response = problem(BrokerError(error.status_code, "no_such_route", detail))
        response.headers.update(error.headers or {})
        return response
    return problem(BrokerError(500, "internal_error", "The broker failed. Its log has the details."))

"""`/llm/hooks/AGENT`: the gate, for the pre-tool hook of an agent that the broker did not start."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from broker.api.http import read_agent_json
from broker.api.llm_callers import caller_scope, hang_up, patience_s, stated_wait_s
from broker.errors import BrokerError, suggest
from broker.ledger.sessions import Session
from broker.services import Services
from broker.sessions import gate
from broker.sessions.hooks import HOOKS, Hook
from broker.sessions.known_tools import as_shared
from broker.util.jsontext import encode


def routes(services: Services) -> list[Route]:
    return [Route("/llm/hooks/{agent}", partial(_answer, services), methods=["POST"])]


async def _answer(services: Services, request: Request) -> Response:
    """Agents run the tool when their hook gets an error, so every fault but a bad credential is a refusal."""
    agent = request.path_params["agent"]
    if (hook := HOOKS.get(agent)) is None:
        raise BrokerError(404, "no_such_route", f"There is no hook for {agent[:100]!r}. {suggest(agent, HOOKS)}")
    try:
        refusal = await _refusal(services, hook, request)
    except BrokerError as error:
        if error.status == 401:
            raise
        refusal = error.detail
    return Response(encode(hook.answer(refusal)), media_type="application/json")


async def _refusal(services: Services, hook: Hook, request: Request) -> str | None:
    store, scope = services.store, await caller_scope(services.authority, request)
    asked, named = hook.read(await read_agent_json(request)), scope.session or Session()
    scope.session = Session(named.name or asked.session, named.client or hook.client, named.repo, hooked=True)
    scope.check_pause()
    calls = as_shared(asked.tool, asked.args, is_hooked=True)
    judge = partial(gate.judge, scope, calls, lambda: asked.folder)
    await scope.read_budget(store)
    if not (judged := judge()):
        return None
    if not gate.needs_approval(judged):
        return (await store.write(gate.clear, scope, judged, "hook")).reason or None
    wait_s = patience_s(stated_wait_s(request.headers), services.runtime.config.session_wait_s, {})
    verdict = await gate.until_decided(
        store, scope, lambda db: gate.clear(db, scope, judge(), "hook"), wait_s, partial(hang_up, request.receive)
    )
    return verdict.reason or None

"""Walks every route of the app as each kind of caller."""

import re

import httpx2
import pytest
from starlette.routing import Mount

from broker.app import web_app
from broker.console.context import PageRoute
from broker.testing import calls, says
from tests.api.route_access import ACCESS, EVERYONE, KEYS
from tests.support import eventually, file_of, items, need_sandbox, new_session, submit
from tests.support.agents import shell_agent

RULES = "p, *, submit, kind/held, ask\np, *, call, tool/write_file, ask\n"
REFUSALS = (401, 403, 404)
FIRST_TURNS = {
    "Write.": calls("write_file", {"path": "a.txt", "content": ""}),
    "Remember.": calls("remember", {"text": "It is red.", "reason": "It was asked."}),
}


def routes_of(routes, prefix=""):
    for route in routes:
        if isinstance(route, Mount) and route.routes:
            yield from routes_of(route.routes, prefix + route.path)
        elif not isinstance(route, PageRoute):  # Pages take a cookie, and test_console.py walks them.
            methods = set(getattr(route, "methods", None) or ("GET", "POST")) - {"HEAD"}
            yield from (f"{method} {prefix}{route.path}" for method in methods)


@pytest.fixture
def broker(start, provider):
    def script(asked):
        wanted = (turn for word, turn in FIRST_TURNS.items() if word in asked.prompt and not asked.step)
        return next(wanted, says("ok"))

    provider.script = script
    providers = {api: provider.config(api) for api in ("anthropic", "gemini")}
    providers["fast"] = provider.config("openai-chat") | {"api": ["openai-chat", "openai-responses"]}
    agent = shell_agent("echo -n $BROKER_TOKEN | tail -c 48 > t; mv t token; sleep 600", model="fast")
    return start(
        RULES,
        providers=providers,
        models={name: {"provider": name, "price": {"input": 0, "output": 0}} for name in providers},
        executors={"loop": {"adapter": "loop", "model": "fast"}, "agent": agent},
        routes=[{"executors": ["loop"]}],
        budgets={"all": {"for": "*", "limit_usd": 100}},
    )


def new_key(broker):
    return broker.client("admin").post("/v1/keys", json={"principal": "app"}).json()


def filled(broker, path, access):
    """With things of its own for each request, since a request may use them up."""
    values = {"path": "a.txt", "model": "fast" if path == "/llm/v1/models/{model:path}" else "gemini", "name": "all"}
    values["agent"] = "claude"
    values["number"] = "1"
    if path.startswith("/openai/"):
        values["model"] = "loop"
    if path.startswith("/v1/keys/"):
        values["id"] = new_key(broker)["id"]
    elif path.startswith("/v1/sign-ins/"):
        httpx2.post(f"{broker.url}/sign-in", data={"key": broker.key("app")}, trust_env=False)
        values["id"] = items(broker.client("app"), "/v1/sign-ins")[0]["id"]
    elif path.startswith("/v1/sessions/"):
        values["id"] = new_session(broker)
    elif path.startswith("/v1/memories/"):
        submit(broker, "Remember.")
        values["id"] = items(broker.client("app"), "/v1/memories")[0]["id"]
    elif path.startswith(("/v1/top-ups/", "/v1/budget-requests/")):
        kind = "top-ups" if "top-ups" in path else "requests"
        budget = broker.client("admin").post(f"/v1/budgets/all/{kind}", json={"amount_usd": 1}).json()
        values["id"] = budget[kind.replace("-", "_")][-1]["id"]
    elif "{id}" in path:
        task = submit(broker, "Answer." if access.ended else "Write.", files={"a.txt": "a"})
        values["id"] = task["waiting"]["approval_id"] if "/approvals/" in path else task["id"]
    return re.sub(r"\{(\w+)(:\w+)?\}", lambda parameter: (values | {"service": "code"})[parameter[1]], path)


def test_every_route_has_an_entry(broker):
    assert set(routes_of(web_app(broker.services).routes)) == set(ACCESS), "Bring route_access.py up to date."


def test_each_route_lets_through_only_its_callers(broker):
    need_sandbox()
    running, revoked = submit(broker, executor="agent", wait=0), new_key(broker)
    broker.client("admin").post(f"/v1/keys/{revoked['id']}/revoke")
    credentials = {name: broker.key(name) for name in KEYS} | {
        "nobody": None,
        "made-up key": "hbk_" + "0" * 48,
        "revoked key": revoked["key"],
        "task token": "hbt_" + eventually(lambda: file_of(broker, running, "token")),
    }
    assert set(credentials) == EVERYONE

    wrong = []
    with httpx2.Client(base_url=broker.url, trust_env=False, timeout=60) as client:
        for route, access in ACCESS.items():
            method, pattern = route.split()
            path = filled(broker, pattern, access)
            for caller, credential in credentials.items():
                headers = {"Authorization": f"Bearer {credential}"} if credential else {}
                reply = client.request(method, f"{path}?{access.query}", json=access.body, headers=headers)
                passed = reply.status_code == access.answers if access.answers else reply.is_success
                if not (passed if caller in access.callers else reply.status_code in REFUSALS):
                    wrong.append(f"{route} as {caller}: {reply.status_code} {reply.text[:150]}")
                if passed and method != "GET":
                    path = filled(broker, pattern, access)
    assert not wrong, "\n".join(wrong)

"""No API decides anything, so all of them refuse alike."""

import json

import httpx2
import openai
import pytest
from a2a import types
from a2a.client.errors import A2AClientError
from a2a.utils.errors import A2AError, TaskNotFoundError
from mcp import MCPError

from broker.client import BrokerError, Client
from tests.api.clients import a2a_client, a2a_send, bearer, key_of, mcp_client, openai_client
from tests.cli.test_cli import broker_command
from tests.support import ended, eventually, items, ledger, refresh, submit

POOR = "g, poor, team:support\n"
TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"


def outcome_of(attempt, errors):
    """What a refusal says, or None."""
    try:
        attempt()
    except errors as error:
        return str(error)
    return None


async def rest(broker, by, act, id):
    method, path = {"run": ("POST", "?wait=60"), "get": ("GET", f"/{id}"), "cancel": ("POST", f"/{id}/cancel")}[act]
    reply = httpx2.request(method, f"{broker.url}/v1/tasks{path}", json={"input": "x"}, headers=bearer(broker, by))
    return reply.json()["detail"] if reply.is_error else None


async def python(broker, by, act, id):
    with Client(broker.url, key_of(broker, by)) as client:
        return outcome_of(
            lambda: {"run": client.run, "get": client.task, "cancel": client.cancel}[act](id), BrokerError
        )


async def cli(broker, by, act, id):
    command = {"run": ["run"], "get": ["tasks", "show"], "cancel": ["tasks", "cancel"]}[act]
    done = broker_command(*command, id, env={"BROKER_URL": broker.url, "BROKER_KEY": key_of(broker, by)})
    return done.stderr if done.returncode else None


async def responses(broker, by, act, id):
    api = openai_client(broker, by).responses
    calls = {"run": lambda _: api.create(model="auto", input="x"), "get": api.retrieve, "cancel": api.cancel}
    return outcome_of(lambda: calls[act](id), openai.APIStatusError)


async def chat(broker, by, act, id):
    if act != "run":
        return await responses(broker, by, act, id)
    create, messages = openai_client(broker, by).chat.completions.create, [{"role": "user", "content": "x"}]
    return outcome_of(lambda: list(create(model="auto", messages=messages, stream=True)), openai.APIStatusError)


async def mcp(broker, by, act, id):
    refusal = None
    try:
        async with mcp_client(broker, by) as client:
            result = await client.call_tool(f"{act}_task", {"input": "x"} if act == "run" else {"task_id": id})
            refusal = result.content[0].text if result.is_error else None
    except* MCPError as errors:
        refusal = repr(errors)
    return refusal


async def a2a(broker, by, act, id):
    try:
        async with a2a_client(broker, by) as client:
            if act == "run":
                await a2a_send(client, "x")
            elif act == "get":
                assert id not in [task.id for task in (await client.list_tasks(types.ListTasksRequest())).tasks]
                await client.get_task(types.GetTaskRequest(id=id))
            else:
                await client.cancel_task(types.CancelTaskRequest(id=id))
    except A2AClientError as error:
        return error.__cause__.response.text
    except A2AError as error:
        assert isinstance(error, TaskNotFoundError) == (act != "run")
        return str(error)
    return None


@pytest.mark.parametrize("api", [rest, python, cli, responses, chat, mcp, a2a])
async def test_every_api_refuses_the_same_callers_and_hides_anothers_task(open_broker, provider, api):
    broker = open_broker(POOR, budgets={"none": {"for": "poor", "limit_usd": "0.000001"}})
    for by, reason in {"unknown": "valid key", "finance": "kind/general", "poor": "Budget 'none'"}.items():
        assert reason in await api(broker, by, "run", "x")
    assert (provider.served, items(broker.client("admin"), "/v1/tasks")) == ([], [])
    assert await api(broker, "app", "run", "x") is None

    task = submit(broker, kind="held")
    for act in ("get", "cancel"):
        assert "There is no task" in await api(broker, "other", act, task["id"])
    assert refresh(broker, task)["status"] == "waiting"


@pytest.mark.parametrize("protocol", ["mcp", "a2a"])
def test_one_broker_is_anothers_executor_in_one_trace(broker, start, protocol):
    settings = {
        "mcp": {"url": f"{broker.url}/mcp", "tool": "run_task", "argument": "input"},
        "a2a": {"url": broker.url},
    }
    inner = {"adapter": protocol, "headers": bearer(broker, "app"), "cost_usd": "0.01", **settings[protocol]}
    outer = start(executors={"inner": inner})
    headers = {"traceparent": f"00-{TRACE_ID}-00f067aa0ba902b7-01"}
    task = outer.client("app").post("/v1/tasks?wait=60", json={"input": "Write it."}, headers=headers).json()
    assert (task["output"], task["trace_id"]) == ("It is red.", TRACE_ID)
    assert {row["trace_id"] for row in ledger(broker)} == {TRACE_ID}

    asking = submit(outer, "Ask me.")
    assert "Colour?" in json.dumps(asking["waiting"])
    outer.client("app").post(f"/v1/tasks/{asking['id']}/messages", json={"text": "blue"})
    assert ended(outer, asking)["output"] == "Painted blue."

    hanging = submit(outer, "Hang.", wait=0)
    [handed] = eventually(lambda: items(broker.client("app"), "/v1/tasks", status="running"))
    eventually(lambda: "agent.progress" in outer.client("app").get(f"/v1/tasks/{hanging['id']}/events").text)
    outer.client("app").post(f"/v1/tasks/{hanging['id']}/cancel")
    assert ended(broker, handed)["status"] == "cancelled"


@pytest.mark.parametrize("path", ["/mcp", "/a2a", "/openai/v1/responses", "/openai/v1/chat/completions"])
def test_a_bad_body_is_refused_in_the_doors_own_format(broker, path):
    headers = {"Content-Type": "application/json"}
    for body in (b"{", b"[]", b"[" * 10**5, b'{"input": "\\ud800"}', b'{"input": [{"role": []}]}', b" " * (2**25 + 1)):
        reply = broker.client("app").post(path, content=body, headers=headers)
        assert (reply.status_code < 500, bool(reply.json()["error"]["message"])) == (True, True), body[:30]
        assert ("jsonrpc" in reply.json()) == ("openai" not in path)

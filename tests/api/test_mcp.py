import asyncio
import json
import re
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx2
import pytest
import uvicorn
from mcp import types

from broker.app import web_app
from broker.sandbox import bubblewrap
from broker.testing import calls, says
from broker_adapters.cli.claude_code import ClaudeCode
from tests.api.clients import bearer, mcp_client, run_node
from tests.support import SUPPORT, ended, eventually, items, ledger, need, need_sandbox

SHOP = {"command": [sys.executable, str(SUPPORT / "shop_server.py")]}
SCENARIOS = {
    "2025-11-25": ("server-initialize", "ping", "tools-list", "dns-rebinding-protection"),
    "2026-07-28": (
        "tools-list",
        "dns-rebinding-protection",
        "http-header-validation",
        "server-sse-multiple-streams",
        "server-stateless",
        "caching",
    ),
}
both_revisions = pytest.mark.parametrize("mode", ["auto", "legacy"])


def tasks_of(broker):
    return items(broker.client("app"), "/v1/tasks")


@both_revisions
async def test_a_task_runs_with_progress_and_is_cancelled_behind_a_real_host_name(broker, provider, mode):
    lines = []

    async def note(progress, total, message):
        lines.append(message)

    async with mcp_client(broker, mode=mode, headers={"Host": "broker.example.com"}) as client:
        assert client.session.protocol_version == {"auto": "2026-07-28", "legacy": "2025-11-25"}[mode]
        ran = await client.call_tool("run_task", {"input": "Write it."}, progress_callback=note)
        assert (ran.content[0].text, ran.is_error, ran.structured_content["status"]) == (
            "It is red.",
            False,
            "succeeded",
        )
        assert any(line.startswith("write_file") for line in lines)

        await client.call_tool("playbook_order", {"order": "4417"})
        assert "4417" in provider.served[-1].asked.prompt
        assert "fields.order is required" in (await client.call_tool("playbook_order", {})).content[0].text
        assert "limit: unknown key" in (await client.call_tool("run_task", {"limit": 1})).content[0].text

        started = await client.call_tool("run_task", {"input": "Hang.", "wait_s": 0})
        which = {"task_id": started.structured_content["id"]}
        assert not (await client.call_tool("cancel_task", which)).is_error
        assert (await client.call_tool("get_task", which)).structured_content["status"] == "cancelled"


@both_revisions
async def test_giving_up_on_a_call_cancels_its_task(broker, mode):
    async with mcp_client(broker, mode=mode) as client:
        call = asyncio.create_task(client.call_tool("run_task", {"input": "Hang."}))
        [task] = await asyncio.to_thread(eventually, lambda: tasks_of(broker))
        call.cancel()
        with suppress(asyncio.CancelledError):
            await call
    assert ended(broker, task)["status"] == "cancelled"


@both_revisions
async def test_a_restart_under_a_call_does_not_cancel_its_task(broker, release, mode):
    async def call():
        with suppress(Exception):
            async with mcp_client(broker, mode=mode) as client:
                await client.call_tool("run_task", {"input": "Hang."})

    calling = asyncio.create_task(call())
    [task] = await asyncio.to_thread(eventually, lambda: tasks_of(broker))
    await asyncio.to_thread(broker.stop)
    release.set()
    broker.start()
    calling.cancel()
    assert ended(broker, task)["status"] == "succeeded"


async def test_a_question_reaches_the_user_and_a_wait_is_no_answer(broker):
    async def answer(context, params):
        return types.ElicitResult(action="accept", content={"answer": f"blue, for {params.message}"})

    async with mcp_client(broker, elicitation_callback=answer) as client:
        assert (await client.call_tool("run_task", {"input": "Ask me."})).content[
            0
        ].text == "Painted blue, for Colour?."
        held = await client.call_tool("run_task", {"input": "x", "kind": "held"})
        assert (held.is_error, f"{broker.url}/approvals/" in held.content[0].text) == (True, True)
    async with mcp_client(broker, mode="legacy", elicitation_callback=answer) as client:
        asking = await client.call_tool("run_task", {"input": "Ask me."})
        done = await client.call_tool("answer_task", {"task_id": asking.structured_content["id"], "text": "green"})
        assert ("Colour?" in asking.content[0].text, done.content[0].text) == (True, "Painted green.")


async def test_connector_tools_pass_the_gate_and_the_ledger_whether_listed_or_not(open_broker):
    rules = "p, *, call, tool/shop.refund, deny\n"
    broker = open_broker(rules, connectors={"shop": SHOP}, tool_prices={"shop.*": "0.01"})
    async with mcp_client(broker) as client:
        names = {tool.name for tool in (await client.list_tools()).tools}
        assert {"run_task", "playbook_order", "shop.find"} <= names
        assert not names & {"shop.refund", "shell", "read_file"}
        assert "Order 7 has left." in (await client.call_tool("shop.find", {"order": 7})).content[0].text
        for name in ("shop.refund", "shell", "read_file"):
            assert (await client.call_tool(name, {"order": 7})).is_error
    async with mcp_client(broker, "finance") as client:
        assert (await client.call_tool("shop.find", {"order": 7})).is_error
        assert (await client.call_tool("playbook_order", {"order": "7"})).is_error
    assert [(row["tool"], row["team"], row["cost_usd"]) for row in ledger(broker)] == [("shop.find", "support", "0.01")]


def test_a_page_on_another_site_is_refused(open_broker):
    client, ping = (
        open_broker(public_url="https://b.example.com").client("app"),
        {"jsonrpc": "2.0", "id": 1, "method": "ping"},
    )
    origins = {
        "https://b.example.com": 200,
        "http://localhost:6274": 200,
        "http://localhost.example.com": 403,
        "null": 403,
    }
    assert {o: client.post("/mcp", json=ping, headers={"Origin": o}).status_code for o in origins} == origins


def test_a_client_with_no_key_is_pointed_to_the_identity_provider(open_broker, provider):
    broker = open_broker(oidc={"issuer": provider.url, "audience": "broker"})
    challenge = httpx2.post(f"{broker.url}/mcp").headers["www-authenticate"]
    described = httpx2.get(re.fullmatch('Bearer resource_metadata="(.*)"', challenge)[1]).json()
    assert described == {"resource": f"{broker.url}/mcp", "authorization_servers": [provider.url]}


@contextmanager
def also_serving(broker, listener, *added_headers):
    app = web_app(broker.services)

    async def with_headers(scope, receive, send):
        await app(scope | {"headers": [*scope["headers"], *added_headers]}, receive, send)

    async def begin():
        return asyncio.create_task(server.serve([listener]))

    server = uvicorn.Server(uvicorn.Config(with_headers, lifespan="off", log_config=None))
    serving = broker.run(begin())
    try:
        yield
    finally:
        server.should_exit = True
        broker.run(asyncio.wait([serving]))


@pytest.fixture
def keyless_url(broker):
    """The conformance runner cannot send a key, so a second listener adds one."""
    listener = socket.create_server(("127.0.0.1", 0))
    with also_serving(broker, listener, (b"authorization", f"Bearer {broker.key('app')}".encode())):
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"


@pytest.mark.parametrize("revision", SCENARIOS)
def test_the_conformance_scenarios_pass(keyless_url, revision):
    for scenario in SCENARIOS[revision]:
        options = ("--url", keyless_url, "--scenario", scenario, "--spec-version", revision)
        done = run_node("node_modules/.bin/conformance", "server", *options, "--expected-failures", "inapplicable.yaml")
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr
        assert re.search("Passed: [1-9]", done.stdout)


def test_the_real_claude_code_hands_over_a_task(start, provider, tmp_path):
    """It runs in a sandbox whose one socket leads to the broker's main listener, as an outside client."""
    need_sandbox()
    need(ClaudeCode.package.problem())
    tool = "mcp__broker__run_task"

    def script(asked):
        if tool not in asked.tools:
            return says("It is red.")
        return says(f"They say: {asked.tool_results[-1]}") if asked.tool_results else calls(tool, {"input": "Colour?"})

    provider.script = script
    broker = start(api="anthropic")
    port, config = 8080, broker.services.runtime.config
    url, (ours, theirs) = f"http://127.0.0.1:{port}", socket.socketpair()
    servers = {"mcpServers": {"broker": {"type": "http", "url": f"{url}/mcp", "headers": bearer(broker, "app")}}}
    env = bubblewrap.ENVIRONMENT | {"ANTHROPIC_BASE_URL": f"{url}/llm", "ANTHROPIC_AUTH_TOKEN": broker.key("app")}
    env |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_AUTOUPDATER": "1"}
    claude = [*ClaudeCode.package.command, "-p", "Hand it over.", "--model", "fast", "--tools", ""]
    claude += ["--mcp-config", json.dumps(servers), "--strict-mcp-config", "--allowedTools", tool]
    (workspace := tmp_path / "workspace").mkdir()
    command = bubblewrap.arguments(config, workspace, None, ClaudeCode.package.mounts, [])
    command += bubblewrap.launch(config, theirs.fileno(), [port], claude)
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with ours, theirs, subprocess.Popen(command, env=env, pass_fds=[theirs.fileno()], text=True, **pipes) as process:
        try:
            _, [descriptor], _, _ = socket.recv_fds(ours, 1, 1)
            with also_serving(broker, socket.socket(fileno=descriptor)):
                printed, _ = process.communicate(timeout=120)
        finally:
            process.kill()
    assert "It is red." in printed.partition("They say:")[2], printed
    assert [(task["title"], task["status"]) for task in tasks_of(broker)] == [("Colour?", "succeeded")]

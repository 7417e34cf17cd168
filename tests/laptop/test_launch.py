"""`broker launch`, with the real agents."""

import asyncio
import json
import subprocess
import sys

import pytest

from broker.api.mcp.tools import Toolset
from broker.testing import calls, says
from tests.laptop.agents import CONNECTOR, HEADLESS, HIDDEN_COMMANDS, break_hook, made, runs
from tests.support import SUPPORT, eventually, items, sql

# What a developer has set for themselves: another model, their own key, and hooks switched off.
OWN_FILES = {
    "claude": (
        ".claude/settings.json",
        '{"model": "my-own", "disableAllHooks": true, "env": {"ANTHROPIC_API_KEY": "sk-ant-own"}}',
    ),
    "codex": (".codex/config.toml", 'model = "gpt-5.4"\n[projects."/home/dev/project"]\ntrust_level = "trusted"\n'),
    "gemini": (
        ".gemini/settings.json",
        '{ // Mine.\n"security": {"auth": {"selectedType": "oauth-personal"}}, "model": {"name": "gemini-2.5-pro"}}',
    ),
    "opencode": (".config/opencode/opencode.json", '{"$schema": "x", "model": "anthropic/claude-opus-4-1"}'),
    "pi": (".pi/agent/models.json", '{"providers": {}}'),
}


@pytest.mark.parametrize("agent", HEADLESS)
def test_it_runs_under_the_brokers_rules_and_changes_no_settings(start_for, provider, laptop_of, agent, monkeypatch):
    shop = {"shop": {"command": [sys.executable, str(SUPPORT / "shop_server.py")]}}
    broker = start_for(agent, "p, *, call, tool/client.*, deny\n", connectors=shop, devices={"token_s": 3})
    laptop = laptop_of(broker, agent)
    # The relay is the same for all, so one of them outlasts its token.
    wait = "sleep 3" if agent == "pi" else "true"
    provider.script = runs(CONNECTOR, "touch unasked", wait, "touch fine", "touch forbidden")
    break_hook(monkeypatch)
    listing = Toolset.listing

    async def slow_listing(self):
        await asyncio.sleep(1.5 if agent == "codex" else 0)
        return await listing(self)

    monkeypatch.setattr(Toolset, "listing", slow_listing)
    laptop.write(*OWN_FILES[agent])
    origin = "https://dev:password@git.example/shop.git"
    for command in (["init", "-q"], ["remote", "add", "origin", origin]):
        subprocess.run(["git", *command], cwd=laptop.project, check=True)

    done = laptop.run("broker", "launch", agent, "--", *HEADLESS[agent])

    assert (done.returncode, "Policy does not allow" in done.stdout) == (0, True), done.stdout + done.stderr
    assert made(laptop) == {"fine"}
    last = max(provider.asked, key=lambda asked: len(asked.tool_results))
    assert "Order 7 is refunded." in last.tool_results[0]
    assert (laptop.home / OWN_FILES[agent][0]).read_text() == OWN_FILES[agent][1]
    denials = items(broker.client("admin"), "/v1/audit", effect="deny")
    assert [(entry["principal"], entry["object"]) for entry in denials] == [("app", "tool/shell")]
    assert {row["repo"] for row in sql(broker, "SELECT repo FROM ledger")} == {"https://git.example/shop.git"}


@pytest.mark.parametrize(("flags", "is_served"), [([], True), (["--safe-mode"], False)])
def test_a_hook_that_is_switched_off_is_not_claimed(start_for, provider, laptop_of, flags, is_served):
    laptop = laptop_of(
        start_for("claude", "p, *, call, model/*, deny, session.client != '' && !session.hooked\n"), "claude"
    )
    provider.script = runs()
    done = laptop.run("broker", "launch", "claude", "--", *flags, *HEADLESS["claude"])
    assert ("All finished." in done.stdout, "Policy does not allow" in done.stdout) == (is_served, not is_served)


def test_the_hook_sees_inside_the_scripts_of_codexs_default_model(start_for, provider, laptop_of):
    laptop = laptop_of(start_for("codex", name="gpt-6.3-astra"), "codex")
    provider.script = [calls("exec", {"input": HIDDEN_COMMANDS}), says("All finished.")]
    done = laptop.run("broker", "launch", "codex", "--", *HEADLESS["codex"])
    assert made(laptop) == {"fine"}, done.stderr


READY = {
    "claude": (["--permission-mode", "manual", "--allowedTools=Bash"], "for shortcuts"),
    "codex": (["--dangerously-bypass-approvals-and-sandbox"], "scripted-1"),
    "gemini": (["--yolo", "--skip-trust"], "Type your message"),
    "opencode": ([], "Ask anything"),
    "pi": ([], "fast"),
}


@pytest.mark.parametrize("agent", READY)
def test_in_a_terminal_a_call_waits_for_its_approval(start_for, provider, laptop_of, agent):
    broker = start_for(agent)
    laptop, provider.script = laptop_of(broker, agent), runs("touch risky")
    trusted = {"/home/dev/project": {"hasTrustDialogAccepted": True}}
    laptop.write(".claude.json", json.dumps({"hasCompletedOnboarding": True, "projects": trusted}))
    laptop.write(*OWN_FILES[agent])
    with laptop.terminal("broker", "launch", agent, "--", *READY[agent][0]) as terminal:
        terminal.answer(READY[agent][1])
        terminal.enter("Do it.")
        [approval] = eventually(lambda: items(broker.client("lead"), "/v1/approvals"))
        assert made(laptop) == set()
        broker.client("lead").post(f"/v1/approvals/{approval['id']}", json={"decision": "approve"}).raise_for_status()
        assert eventually(lambda: made(laptop)) == {"risky"}
        terminal.shows("All finished.")


def test_gemini_works_resumes_and_compresses_with_a_model_of_another_format(start, provider, laptop_of):
    laptop, provider.script = laptop_of(start(api="openai-chat"), "gemini"), runs("touch fine")
    done = laptop.run("broker", "launch", "gemini", "--", *HEADLESS["gemini"])
    assert (made(laptop), "All finished." in done.stdout) == ({"fine"}, True), done.stdout + done.stderr
    with laptop.terminal("broker", "launch", "gemini", "--", "--skip-trust", "--resume", "latest") as terminal:
        terminal.shows("All finished.")
        terminal.answer("Type your message")
        terminal.enter("And again.")
        eventually(lambda: len(provider.asked) == 3)
        terminal.answer("Type your message")
        terminal.enter("/compress")
        eventually(lambda: any("state_snapshot" in json.dumps(asked.body) for asked in provider.asked))


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_it_works_with_a_model_of_another_format(start, provider, laptop_of, agent):
    laptop, provider.script = laptop_of(start(api="openai-chat"), agent), runs("touch fine")
    done = laptop.run("broker", "launch", agent, "--", *HEADLESS[agent])
    assert (made(laptop), "All finished." in done.stdout) == ({"fine"}, True), done.stdout + done.stderr

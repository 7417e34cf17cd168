"""`broker launch`, with the real agents."""

import json
import subprocess
import sys

import pytest

from broker.testing import calls, says
from tests.support import PRICE, SUPPORT, items, sql

RULES = """\
p, *, call, tool/shell, deny, args.command.contains("forbidden")
p, *, call, tool/shell, ask, args.command.contains("risky")
"""
HEADLESS = {
    "claude": ["--permission-mode", "manual", "--allowedTools=Bash,mcp__broker", "-p", "Do it."],
    "codex": ["exec", "-c", "model_verbosity=low", "--dangerously-bypass-approvals-and-sandbox", "Do it."],
    "gemini": ["--yolo", "--skip-trust", "-p", "Do it."],
    "opencode": ["run", "Do it."],
    "pi": ["-p", "Do it."],
}
APIS = {"claude": "anthropic", "codex": "openai-responses", "gemini": "gemini", "opencode": "anthropic"}
SHELLS = {"Bash": "command", "exec_command": "cmd", "run_shell_command": "command", "bash": "command"}
# What a developer has set for themselves: another model, their own key, and hooks switched off.
OWN_FILES = {
    "claude": (
        ".claude/settings.json",
        '{"model": "claude-opus-4-1", "disableAllHooks": true, "env": {"ANTHROPIC_API_KEY": "sk-ant-own"}}',
    ),
    "codex": (".codex/config.toml", 'model = "gpt-5.4"\n[projects."/home/dev/project"]\ntrust_level = "trusted"\n'),
    "gemini": (
        ".gemini/settings.json",
        '{ // Mine.\n"security": {"auth": {"selectedType": "oauth-personal"}}, "model": {"name": "gemini-2.5-pro"}}',
    ),
    "opencode": (".config/opencode/opencode.json", '{"$schema": "x", "model": "anthropic/claude-opus-4-1"}'),
    "pi": (".pi/agent/models.json", '{"providers": {}}'),
}


def runs(*commands):
    """A model that runs these, one to a turn, with whichever shell the agent has."""

    def script(asked):
        shell = next((name for name in asked.tools if name in SHELLS), None)
        if shell is None or len(asked.tool_results) >= len(commands):
            return says("All finished.")
        return calls(shell, {SHELLS[shell]: commands[len(asked.tool_results)], "description": "Make a file"})

    return script


@pytest.fixture
def start_for(start):
    def start_for(agent, **sections):
        models = {"fast": {"provider": "scripted", "name": "scripted-1", "price": PRICE}}
        return start(RULES, api=APIS.get(agent, "openai-chat"), models=models, **sections)

    return start_for


def made(laptop):
    return {path.name for path in laptop.project.iterdir() if not path.name.startswith(".")}


@pytest.mark.parametrize("agent", HEADLESS)
def test_it_runs_under_the_brokers_rules_and_changes_no_settings(start_for, provider, laptop_of, agent):
    shop = {"shop": {"command": [sys.executable, str(SUPPORT / "shop_server.py")]}}
    broker = start_for(agent, connectors=shop, devices={"token_s": 3})
    laptop, provider.script = laptop_of(broker, agent), runs("touch forbidden", "sleep 3; touch fine")
    laptop.write(*OWN_FILES[agent])
    origin = "https://dev:password@git.example/shop.git"
    for command in (["init", "-q"], ["remote", "add", "origin", origin]):
        subprocess.run(["git", *command], cwd=laptop.project, check=True)

    done = laptop.run("broker", "launch", agent, "--", *HEADLESS[agent])

    assert (done.returncode, "All finished." in done.stdout) == (0, True), done.stdout + done.stderr
    assert made(laptop) == {"fine"}
    last = max(provider.asked, key=lambda asked: len(asked.tool_results))
    assert "Policy does not allow" in last.tool_results[0]
    assert "Refund an order" in json.dumps(last.body)
    assert (laptop.home / OWN_FILES[agent][0]).read_text() == OWN_FILES[agent][1]
    denials = items(broker.client("admin"), "/v1/audit", effect="deny")
    assert [(entry["principal"], entry["object"]) for entry in denials] == [("app", "tool/shell")]
    assert {row["repo"] for row in sql(broker, "SELECT repo FROM ledger")} == {"https://git.example/shop.git"}

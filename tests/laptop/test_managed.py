"""Agents that are started as usual, on a laptop with the managed settings."""

import re

from broker.testing import calls, says
from tests.laptop.agents import HEADLESS, HIDDEN_COMMANDS, break_hook, made, runs
from tests.support import items
from tests.support.sign_in import browser, confirm


def push(laptop, broker, agent, name):
    printed = laptop.run("broker", "managed-settings", agent, broker.url, "--program", "/home/dev/bin/broker")
    (laptop.etc / name).parent.mkdir()
    (laptop.etc / name).write_text(printed.stdout)


def test_claude_code_signs_in_by_itself_gets_the_hook_and_shows_the_budget(start_for, provider, laptop_of, monkeypatch):
    budgets = {"own": {"for": "*", "each": "principal", "limit_usd": 10, "per": "month"}}
    broker = start_for("claude", "p, *, call, model/dear, deny\n", budgets=budgets, devices={"token_s": 5})
    laptop = laptop_of(broker, "claude", signed_in=False)
    push(laptop, broker, "claude", "claude-code/managed-settings.json")
    provider.script = [says("That was dear.", input_tokens=100_000)]
    dear = {"model": "fast", "max_tokens": 100, "messages": [{"role": "user", "content": "x"}]}
    for _ in range(78):
        broker.client("app").post("/llm/v1/messages", json=dear).raise_for_status()
    with laptop.terminal("claude", "--permission-mode", "manual", "--allowedTools=Bash") as terminal:
        terminal.answer("text style")
        terminal.answer("enter to connect")
        terminal.answer("Trust gateway", "Up")
        confirm(browser(broker, "app"), re.search(r"[A-Z]{4}-[A-Z]{4}", terminal.shows("Code:"))[0])
        terminal.answer("Signed in to Cloud gateway as app", "Up")
        terminal.answer("Connected to Cloud gateway")
        terminal.answer("Security notes")
        terminal.answer("Trust this folder", "Down")
        terminal.answer("Managed settings require approval", "Down")
        terminal.answer("for shortcuts")
        provider.script = runs("sleep 5", "touch fine", "touch forbidden")
        terminal.enter("Do it.")
        terminal.shows("79% of your usage credits")
        terminal.shows("Policy does not allow")
        terminal.enter("/usage")
        terminal.shows("$7.91 / $10.00 spent this month")
    assert made(laptop) == {"fine"}
    assert len(items(broker.client("admin"), "/v1/audit", effect="deny")) == 1

    provider.script = runs("touch unasked")
    break_hook(monkeypatch)
    assert "All finished." in laptop.run("claude", *HEADLESS["claude"]).stdout
    assert made(laptop) == {"fine"}
    refused = laptop.run("timeout", "30", "claude", "--model", "dear", *HEADLESS["claude"])
    assert "Policy does not allow app to call model/dear" in refused.stdout


def test_codex_uses_the_sign_in_and_the_hook(start_for, provider, laptop_of):
    broker = start_for("codex", aliases=["gpt-*"])
    laptop = laptop_of(broker, "codex")
    provider.script = [calls("exec", {"input": HIDDEN_COMMANDS}), says("All finished.")]
    push(laptop, broker, "codex", "codex/requirements.toml")
    done = laptop.run("codex", *HEADLESS["codex"])
    assert (made(laptop), "All finished." in done.stdout) == ({"fine"}, True), done.stderr

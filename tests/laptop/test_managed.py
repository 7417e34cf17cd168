"""Agents that are started as usual, on a laptop with the managed settings."""

import re

from broker.testing import says
from tests.laptop.agents import HEADLESS, made, runs
from tests.support import items
from tests.support.sign_in import browser, confirm


def push(laptop, broker, agent, name):
    printed = laptop.run("broker", "managed-settings", agent, broker.url, "--program", "/home/dev/bin/broker")
    (laptop.etc / name).parent.mkdir()
    (laptop.etc / name).write_text(printed.stdout)


def test_claude_code_signs_in_by_itself_gets_the_hook_and_shows_the_budget(start_for, provider, laptop_of):
    budgets = {"own": {"for": "*", "each": "principal", "limit_usd": 10, "per": "month"}}
    broker = start_for("claude", budgets=budgets, devices={"token_s": 5})
    laptop = laptop_of(broker, "claude", signed_in=False)
    push(laptop, broker, "claude", "claude-code/managed-settings.json")
    provider.script = [says("That was dear.", input_tokens=8_200_000)]
    dear = {"model": "fast", "max_tokens": 100, "messages": [{"role": "user", "content": "x"}]}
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
        provider.script = runs("touch forbidden", "sleep 5; touch fine")
        terminal.enter("Do it.")
        terminal.shows("All finished.")
        print(terminal.shows("82%", 5))
        terminal.enter("/usage")
        print(terminal.shows("/ $10.00", 10))
    assert made(laptop) == {"fine"}
    [denial] = items(broker.client("admin"), "/v1/audit", effect="deny")
    print(denial)
    provider.script = runs("touch forbidden")
    for flag in ("--bare", "--safe-mode"):
        d = laptop.run("claude", flag, *HEADLESS["claude"])
        print(flag, d.stdout, d.stderr, made(laptop))
    import time

    broker.policy_path.write_text(broker.policy_path.read_text() + "p, *, call, model/*, deny\n")
    time.sleep(2)
    a = time.time()
    d = laptop.run("timeout", "15", "claude", *HEADLESS["claude"])
    print(d.stdout, d.stderr[-300:], time.time() - a)


def test_codex_uses_the_sign_in_and_the_hook(start_for, provider, laptop_of):
    broker = start_for("codex", name="gpt-5.5")
    laptop, provider.script = laptop_of(broker, "codex"), runs("touch forbidden", "touch fine")
    push(laptop, broker, "codex", "codex/requirements.toml")
    done = laptop.run("timeout", "30", "codex", *HEADLESS["codex"])
    assert (made(laptop), "All finished." in done.stdout) == ({"fine"}, True), done.stderr

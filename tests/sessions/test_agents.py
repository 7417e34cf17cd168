"""The real agents on a developer's machine, with nothing set but the broker's address and a key."""

import json
import shutil

import pytest

from broker.api import llm
from broker.testing import calls, says
from tests.sessions.conftest import decide, judged, pending
from tests.support import PRICE, items, need, need_sandbox
from tests.support.laptop import HOME, Laptop

RULES = """\
p, *, call, tool/shell, deny, args.command.contains('forbidden')
p, *, call, tool/shell, ask, args.command.contains('risky')
p, *, call, tool/write_file, deny, !args.path.startsWith('src/')
"""
CLAUDE = ["claude", "--allowedTools=Bash,Write", "--permission-mode", "manual"]
CODEX_CONFIG = """
model_provider = "broker"
check_for_update_on_startup = false
[projects."/home/dev/project"]
trust_level = "trusted"
[analytics]
enabled = false
[model_providers.broker]
name = "broker"
base_url = "{url}/llm/v1"
env_key = "BROKER_KEY"
wire_api = "responses"
stream_idle_timeout_ms = 3000
"""
CODEX = ["codex", "exec", "--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox"]


def script(asked):
    """Runs the last line that the user has given, as a command or as a write."""
    wish = asked.prompt.rpartition("DO ")[2].partition(".")[0]
    if not asked.tools or (asked.tool_results and script.last == wish):
        return says("All finished.")
    script.last = wish
    if wish.startswith("write "):
        return calls("Write", {"file_path": f"{HOME}/project/{wish[6:]}", "content": "x"})
    if "exec" in asked.tools:
        return calls("exec", {"input": f"text(await tools.exec_command({{cmd: '{wish}'}}))"}, text="On it.")
    return calls("Bash", {"command": wish}, text="On it.")


@pytest.fixture
def laptop_with(start, provider, tmp_path, monkeypatch):
    need_sandbox()
    monkeypatch.setattr(llm, "KEEP_ALIVE_S", 0.5)
    provider.script, script.last = script, None
    opened = []

    def laptop_with(agent, **sections):
        model = {"provider": "scripted", "name": "scripted-1", "price": PRICE, "aliases": ["claude-*", "gpt-*"]}
        api = "anthropic" if agent == "claude" else "openai-responses"
        broker = start(RULES, api=api, models={"fast": model}, executors={}, **sections)
        opened.append(laptop := Laptop(tmp_path / "laptop", broker).__enter__())
        laptop.install(agent)
        laptop.env |= {"ANTHROPIC_BASE_URL": f"{broker.url}/llm", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
        laptop.env |= dict.fromkeys(("ANTHROPIC_AUTH_TOKEN", "BROKER_KEY"), broker.key("app"))
        laptop.write(".codex/config.toml", CODEX_CONFIG.format(url=broker.url))
        return broker, laptop

    yield laptop_with
    for laptop in opened:
        laptop.__exit__()


def made(laptop):
    return {path.name for path in laptop.project.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("agent", "argv"), [("claude", [*CLAUDE, "-p"]), ("codex", CODEX)])
def test_a_denied_command_never_runs_and_a_held_one_waits(laptop_with, provider, pool, agent, argv):
    broker, laptop = laptop_with(agent)
    done = laptop.run(*argv, "DO touch forbidden.")
    assert (done.returncode, "contains('forbidden')" in done.stdout) == (0, True), done.stdout + done.stderr
    assert len(provider.served) == 1

    running = pool.submit(laptop.run, *argv, "DO touch risky.")
    [approval] = pending(broker)
    # Longer than Codex is set to bear a quiet stream.
    with pytest.raises(TimeoutError):
        running.result(4 if agent == "codex" else 1)
    assert made(laptop) == set()
    decide(broker, approval)
    assert "All finished." in running.result().stdout and "Reconnecting" not in running.result().stderr
    assert made(laptop) == {"risky"} and len(provider.served) == 3

    assert judged(broker) == [("tool/shell", "deny"), ("tool/shell", "ask")]
    sessions = items(broker.client("app"), "/v1/sessions")
    assert [(s["client"].partition("-")[0], s["model_calls"]) for s in sessions] == [(agent, 2), (agent, 1)]
    assert approval["session"]["id"] == sessions[0]["id"]

    broker.client("admin").post("/v1/pauses", json={"for": "app", "reason": "A drill"})
    done = laptop.run(*argv, "DO touch more.")
    assert done.returncode and "A drill" in done.stdout + done.stderr


def test_claude_codes_paths_are_judged_from_its_project(laptop_with):
    _, laptop = laptop_with("claude")
    for path in ("src/fine", "docs/forbidden"):
        laptop.run(*CLAUDE, "-p", f"DO write {path}.")
    assert made(laptop) == {"fine"}


def test_in_a_terminal_the_refusal_is_shown_and_a_late_approval_is_used(laptop_with):
    need(not shutil.which("tmux") and "tmux is missing.")
    broker, laptop = laptop_with("claude", session_wait_s=1)
    trusted = {f"{HOME}/project": {"hasTrustDialogAccepted": True}}
    laptop.write(".claude.json", json.dumps({"hasCompletedOnboarding": True, "projects": trusted}))
    with laptop.terminal(*CLAUDE, "--", "DO touch risky.") as terminal:
        terminal.shows("waits for a person's approval")
        decide(broker, *pending(broker))
        terminal.enter("It is approved")
        terminal.shows("All finished.")
    assert made(laptop) == {"risky"}

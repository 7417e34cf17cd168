"""How each agent is started with no terminal, and a model that has it run commands."""

from broker.api import llm_hooks
from broker.testing import calls, says

RULES = """\
p, *, call, tool/shell, deny, args.command.contains("forbidden")
p, *, call, tool/shell, ask, args.command.contains("risky")
"""
HEADLESS = {
    "claude": ["--permission-mode", "manual", "--allowedTools=Bash,mcp__broker", "-p", "Do it."],
    "codex": [
        "exec",
        "--skip-git-repo-check",
        "-c",
        # With no network, it would wait five seconds to send them.
        "analytics.enabled=false",
        "--dangerously-bypass-approvals-and-sandbox",
        "Do it.",
    ],
    "gemini": ["--yolo", "--skip-trust", "-p", "Do it."],
    "opencode": ["run", "Do it."],
    "pi": ["-p", "Do it."],
}
APIS = {"claude": "anthropic", "codex": "openai-responses", "gemini": "gemini", "opencode": "anthropic"}
# Only a hook can see what this script of Codex's runs.
HIDDEN_COMMANDS = "for (const name of ['fine', 'forb' + 'idden']) await tools.exec_command({cmd: 'touch ' + name})"
CONNECTOR = object()
SHELLS = {"Bash": "command", "exec_command": "cmd", "run_shell_command": "command", "bash": "command"}


def runs(*commands):
    """A model that runs these, one to a turn, with whichever shell the agent has."""

    def script(asked):
        shell = next((name for name in asked.tools if name in SHELLS), None)
        if shell is None or len(asked.tool_results) >= len(commands):
            return says("All finished.")
        if commands[len(asked.tool_results)] is CONNECTOR:
            offered = [name for name in asked.tools if name.endswith("refund")]
            return calls(offered[0], {"order": 7}) if offered else says(f"No connector is among {asked.tools}.")
        return calls(shell, {SHELLS[shell]: commands[len(asked.tool_results)], "description": "Make a file"})

    return script


def break_hook(monkeypatch):
    """The broker then fails to answer about a command that has the word `unasked`."""
    judge = llm_hooks.as_shared

    def fail(tool, args, **options):
        assert "unasked" not in str(args), "It is broken."
        return judge(tool, args, **options)

    monkeypatch.setattr(llm_hooks, "as_shared", fail)


def made(laptop):
    return {path.name for path in laptop.project.iterdir() if not path.name.startswith(".")}

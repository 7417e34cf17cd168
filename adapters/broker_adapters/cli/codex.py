"""Codex, run as `codex exec --json`. A system-wide hook, which no workspace can switch off, asks the gate."""

import json
import re
from collections.abc import Sequence

from broker.executor import WORKSPACE, Done, Failed, Json, Process, Result, apply_patch
from broker_adapters.cli.driver import HOOK, HOOK_TIMEOUT_S, CliAgent, Launch, Native
from broker_adapters.cli.packages import Package
from broker_adapters.cli.session import CUT_OFF, Call, Session, received, text_of

# Its own sandbox and approvals give way to the broker's.
OPTIONS = ("--json", "--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox", "--ignore-user-config")
# A terminal would take further commands on its input, which no hook sees.
FEATURES_OFF = (
    *("unified_exec_tty", "plugins", "apps", "multi_agent", "goals", "image_generation", "view_image", "tool_suggest"),
    *("browser_use", "computer_use", "shell_snapshot", "enable_request_compression", "unbounded_connection_retries"),
    *("daemon_auto_start", "skill_mcp_dependency_install"),
)
CONFIG = """
model_provider = "broker"
model_context_window = {context_tokens}
developer_instructions = {instructions}
check_for_update_on_startup = false
skills.include_instructions = false
web_search = "disabled"
analytics.enabled = false
feedback.enabled = false
features = {{ {features} }}
projects."{workspace}".trust_level = "untrusted"
[model_providers.broker]
name = "broker"
base_url = "{url}/llm/v1"
env_key = "BROKER_TOKEN"
wire_api = "responses"
request_max_retries = 0
stream_max_retries = 0
[mcp_servers.broker]
url = "{mcp_url}"
bearer_token_env_var = "BROKER_TOKEN"
required = true
omit_tools_from = ["deferred"]
tool_timeout_sec = {timeout_s}
default_tools_approval_mode = "approve"
"""
# Its events show a command quoted, after `sh -c` or the like.
_QUOTING = re.compile(r"""[\\'"]""")
TOOLS = {"Bash": Native("shell", {"command": "command"})}


class Codex(CliAgent):
    name = "codex"
    package = Package(name, "@openai/codex", "0.177.4", "@openai/codex-*/vendor/*/bin/codex")
    speaks = ("openai-responses",)
    sessions_in = (".codex/sessions",)
    tools = TOOLS

    def launch(self, session: Session) -> Launch:
        run, model = session.run, session.run.model_info()
        config = CONFIG.format(
            context_tokens=model.context_tokens,
            instructions=json.dumps(run.task.instructions, ensure_ascii=False).replace("\x7f", " "),
            features=", ".join(f"{feature} = false" for feature in FEATURES_OFF),
            workspace=WORKSPACE,
            url=run.access.url,
            mcp_url=self.mcp_url(run),
            timeout_s=HOOK_TIMEOUT_S,
        )
        hook = [{"matcher": ".*", "hooks": [{"type": "command", "command": f"bash {HOOK}", "timeout": HOOK_TIMEOUT_S}]}]
        hooks = json.dumps({"hooks": {"PreToolUse": hook, "PostToolUse": hook}})
        argv = [*self.package.command, "exec", *OPTIONS, "-m", model.provider_name]
        return Launch(
            [*argv, *(("resume", session.id) if session.id else ()), "-"],
            {"BROKER_TOKEN": run.access.token},
            {"/etc/codex/config.toml": config, "/etc/codex/hooks.json": hooks},
            mounts=self.package.mounts,
        )

    async def converse(self, session: Session, process: Process, prompt: str) -> Result | None:
        process.send(prompt.encode())
        process.close_input()
        answer = ""
        async for event in received(process):
            match event:
                case {"type": "thread.started", "thread_id": thread_id}:
                    await session.began(thread_id)
                case {"type": "item.completed", "item": {"type": "agent_message", "text": str(answer)}}:
                    await session.say(answer)
                case {"type": "item.completed", "item": {"type": "command_execution"} as command}:
                    await _command_ended(session, command)
                case {"type": "turn.completed"}:
                    await _close_failed_patches(session)
                    return Done(answer)
                case {"type": "turn.failed", "error": {"message": message}}:
                    return (
                        CUT_OFF if message.endswith("reason: max_output_tokens") else Failed(f"Codex failed: {message}")
                    )
        return None

    async def hook(self, session: Session, request: Json) -> Json:
        call_id, tool = request["tool_use_id"], request["tool_name"]
        if request["hook_event_name"] == "PostToolUse":
            if tool != "Bash":
                await session.finished(call_id, text_of(request["tool_response"]))
            return {}
        await _close_failed_patches(session)
        if refusal := await session.refusal(call_id, tool, request["tool_input"]):
            decision = {"permissionDecision": "deny", "permissionDecisionReason": refusal}
            return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **decision}}
        return {}

    def translate(self, tool: str, args: Json) -> Sequence[Call]:
        patched = apply_patch.calls_in_patch(args["command"]) if tool == "apply_patch" else None
        return patched or super().translate(tool, args)

    def rehearsal(self, tool: str, args: Json, offered: Sequence[str]) -> Call:
        if "exec" in offered:
            # Its newer models get one tool, and call the others from JavaScript.
            name, args = self.rehearsal(tool, args, ["apply_patch", f"{self.mcp_prefix}{tool}"])
            return "exec", {"input": f"text(await tools.{name}({json.dumps(args.get('input', args))}))"}
        if tool in ("write_file", "edit_file") and "apply_patch" in offered:
            return "apply_patch", {"input": apply_patch.patch_for(tool, args)}
        return ("exec_command", {"cmd": args["command"]}) if tool == "shell" else super().rehearsal(tool, args, offered)


async def _command_ended(session: Session, item: Json) -> None:
    """Only this event has the exit code, and only the hook the call's id, so the two are matched by the command."""
    if running := session.unfinished("shell"):
        ran = _QUOTING.sub("", item["command"]).partition("c ")[2]
        same = (call_id for call_id, args in running.items() if _QUOTING.sub("", args["command"]) == ran)
        ending = f"\n[exit code {item['exit_code']}]" if item["exit_code"] else ""
        call_id = next(same, next(iter(running)))
        await session.finished(call_id, item["aggregated_output"] + ending, item["status"] != "completed")


async def _close_failed_patches(session: Session) -> None:
    """A patch runs alone, and one that does not apply leaves no event and no hook call."""
    for call_id in session.unfinished("write_file", "edit_file"):
        await session.finished(call_id, "The patch did not apply.", is_error=True)

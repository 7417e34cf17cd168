"""Gemini CLI, headless. A `BeforeTool` hook asks the gate; under ACP it would not fire."""

import json
import re
from collections.abc import Sequence

from broker.executor import HOME, Done, Failed, Json, Process, Result
from broker_adapters.cli import replies
from broker_adapters.cli.driver import HOOK, HOOK_TIMEOUT_S, CliAgent, Launch, Native
from broker_adapters.cli.packages import Package
from broker_adapters.cli.session import Call, Session, absolute, digest_of, received, text_of

TOOLS = {
    "run_shell_command": Native("shell", {"command": "command"}),
    "read_file": Native("read_file", {"path": "file_path"}),
    "write_file": Native("write_file", {"path": "file_path", "content": "content"}),
    "replace": Native(
        "edit_file", {"path": "file_path", "old": "old_string", "new": "new_string", "replace_all": "allow_multiple"}
    ),
}
# It calls a command an error only if it could not be started.
_FAILED_COMMAND = re.compile(r"^(Exit Code|Signal): \w+\n(Background PIDs: .*\n)?Process Group PGID", re.MULTILINE)
CONTEXT_FILE = "BROKER_INSTRUCTIONS.md"
# It loads the workspace's context files, and any file that they import, past the gate. No setting stops that, so this
# module hides them from its search. The broker's instructions have what policy lets the task read of them.
PRELOAD = "/run/agent/preload.cjs"
PRELOAD_SCRIPT = f"""
const files = require("node:fs/promises"), {{ access }} = files, {{ R_OK }} = files.constants;
const isContext = (path) => ["GEMINI.md", "{CONTEXT_FILE}"].includes(String(path).split("/").pop());
const isHidden = (path) => isContext(path) && !String(path).startsWith("{HOME}/");
files.access = (path, mode) => access(mode === R_OK && isHidden(path) ? "" : path, mode);
require("node:module").syncBuiltinESMExports();
"""
SETTINGS = {
    "security": {"auth": {"selectedType": "gemini-api-key"}},
    "privacy": {"usageStatisticsEnabled": False},
    "telemetry": {"enabled": False},
    "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False, "maxAttempts": 2},
    "advanced": {"ignoreLocalEnv": True},
    "context": {"fileName": CONTEXT_FILE},
    "experimental": {"enableAgents": False},
    "skills": {"enabled": False},
    "tools": {"core": [*TOOLS, "mcp_broker_*"], "useRipgrep": False},
}


class GeminiCli(CliAgent):
    name = "gemini-cli"
    package = Package(name, "@google/gemini-cli", "0.72.0", "@google/gemini-cli/bundle/gemini.js", (20, 0))
    speaks = ("gemini",)
    sessions_in = (".gemini/tmp",)
    tools = TOOLS
    mcp_prefix = "mcp_broker_"

    def launch(self, session: Session) -> Launch:
        run = session.run
        command = {"type": "command", "command": f"bash {HOOK}", "timeout": HOOK_TIMEOUT_S * 1000}
        hook = [{"matcher": ".*", "hooks": [command]}]
        headers = {"Authorization": f"Bearer {run.access.token}"}
        # Headless, it drops any tool that is called ask_user.
        mcp_url = f"{self.mcp_url(run)}&prefix=do_"
        settings = SETTINGS | {
            "hooks": {"BeforeTool": hook, "AfterTool": hook},
            "mcpServers": {"broker": {"httpUrl": mcp_url, "headers": headers, "timeout": HOOK_TIMEOUT_S * 1000}},
        }
        *node, script = self.package.command
        argv = [*node, "--require", PRELOAD, script]
        argv += ["-o", "stream-json", "--yolo", "-m", run.model_info().provider_name]
        env = {
            "GEMINI_API_KEY": run.access.token,
            "GOOGLE_GEMINI_BASE_URL": f"{run.access.url}/llm",
            "GEMINI_CLI_TRUST_WORKSPACE": "true",
            "GEMINI_CLI_NO_RELAUNCH": "true",
            "NODE_COMPILE_CACHE": str(self.package.compile_cache),
        }
        files = {
            PRELOAD: PRELOAD_SCRIPT,
            f"{HOME}/.gemini/settings.json": json.dumps(settings),
            f"{HOME}/.gemini/commands/task.toml": 'prompt = "The user\'s message follows, after /task."',
            f"{HOME}/.gemini/{CONTEXT_FILE}": run.task.instructions,
        }
        argv += ["--resume", session.id] if session.id else []
        return Launch(argv, env, files, masked=[".gemini"], mounts=self.package.mounts)

    async def converse(self, session: Session, process: Process, prompt: str) -> Result | None:
        # In a plain prompt, `@path` would read that file past the gate. What follows a command is left as it is.
        process.send(f"/task {prompt}".encode())
        process.close_input()
        pieces: list[str] = []
        async for event in received(process):
            match event:
                case {"type": "init", "session_id": session_id}:
                    await session.began(session_id)
                case {"type": "message", "role": "assistant", "content": piece}:
                    pieces.append(piece)
                case {"type": "tool_use"}:
                    await session.say("".join(pieces))
                    pieces.clear()
                case {"type": "result", "status": status}:
                    await session.say(answer := await _last_try(session, "".join(pieces)))
                    error = event.get("error", {}).get("message") or "the model gave no usable reply"
                    return Done(answer) if status == "success" else Failed(f"Gemini CLI failed: {error}")
        return None

    def rehearsal(self, tool: str, args: Json, offered: Sequence[str]) -> Call:
        name, args = super().rehearsal(tool, args, offered)
        return name, args | ({"instruction": "Replace the text."} if name == "replace" else {})

    async def hook(self, session: Session, request: Json) -> Json:
        tool, args = request["tool_name"], request["tool_input"]
        # Given a relative path, it may settle on a file of that name in another folder.
        exact = {"file_path": absolute(args["file_path"])} if tool in TOOLS and "file_path" in args else {}
        # Its hooks give a call no id.
        call_id = digest_of(self.translate(tool, args | exact))
        if request["hook_event_name"] == "AfterTool":
            result = request["tool_response"]
            text = text_of(result.get("llmContent"))
            failed = result.get("error") or (tool == "run_shell_command" and _FAILED_COMMAND.search(text[-300:]))
            await session.finished(call_id, text, bool(failed))
            return {}
        if refusal := await session.refusal(call_id, tool, args | exact):
            return {"decision": "deny", "reason": refusal}
        rewritten = {"hookSpecificOutput": {"tool_input": exact}} if args | exact != args else {}
        return {"decision": "allow", **rewritten}


async def _last_try(session: Session, text: str) -> str:
    """It repeats a call whose stream broke, and prints the new reply after the start of the old."""
    match await replies.latest(session.run):
        case {"candidates": [{"content": {"parts": parts}}, *_]}:
            last = text_of([part for part in parts if not part.get("thought")])
            return last if last and text.endswith(last) else text
    return text

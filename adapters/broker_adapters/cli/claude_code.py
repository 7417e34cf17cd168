"""Claude Code, driven over its stream-json protocol. A `PreToolUse` callback puts every tool call to the gate."""

import json

from broker.executor import Done, Failed, Json, Process, Result
from broker_adapters.cli.driver import HOOK_TIMEOUT_S, INSTRUCTIONS, CliAgent, Launch, Native
from broker_adapters.cli.packages import Package
from broker_adapters.cli.session import Session, received, send, text_of

OPTIONS = (
    *("-p", "--verbose", "--output-format", "stream-json", "--input-format", "stream-json"),
    *("--permission-prompt-tool", "stdio", "--permission-mode", "manual", "--append-system-prompt-file", INSTRUCTIONS),
    # Without these, a workspace's own settings could run hooks and replace the base URL.
    *("--setting-sources", "", "--strict-mcp-config", "--disable-slash-commands"),
)
TOOLS = {
    "Bash": Native("shell", {"command": "command"}),
    "Read": Native("read_file", {"path": "file_path"}),
    "Write": Native("write_file", {"path": "file_path", "content": "content"}),
    "Edit": Native(
        "edit_file", {"path": "file_path", "old": "old_string", "new": "new_string", "replace_all": "replace_all"}
    ),
}


class ClaudeCode(CliAgent):
    name = "claude-code"
    package = Package(name, "@anthropic-ai/claude-code", "2.1.358", "@anthropic-ai/claude-code-*/claude")
    speaks = ("anthropic",)
    sessions_in = (".claude/projects",)
    tools = TOOLS

    def launch(self, session: Session) -> Launch:
        run, model = session.run, session.run.model_info()
        headers = {"Authorization": f"Bearer {run.access.token}"}
        mcp = {"mcpServers": {"broker": {"type": "http", "url": self.mcp_url(run), "headers": headers}}}
        argv = [*self.package.command, *OPTIONS, "--tools", ",".join(TOOLS), "--model", model.provider_name]
        argv += ["--mcp-config", "/run/agent/mcp.json", *(("--resume", session.id) if session.id else ())]
        env = {
            "ANTHROPIC_BASE_URL": f"{run.access.url}/llm",
            "ANTHROPIC_AUTH_TOKEN": run.access.token,
            "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(model.max_output_tokens),
            "CLAUDE_CODE_MAX_RETRIES": "2",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            # `@path` in a prompt would read that file past the gate.
            "CLAUDE_CODE_DISABLE_ATTACHMENTS": "1",
            "DISABLE_AUTOUPDATER": "1",
            "MCP_TOOL_TIMEOUT": str(HOOK_TIMEOUT_S * 1000),
        }
        return Launch(argv, env, {"/run/agent/mcp.json": json.dumps(mcp)}, mounts=self.package.mounts)

    async def converse(self, session: Session, process: Process, prompt: str) -> Result | None:
        hooks = {"PreToolUse": [{"hookCallbackIds": ["gate"], "timeout": HOOK_TIMEOUT_S}]}
        send(process, type="control_request", request_id="init", request={"subtype": "initialize", "hooks": hooks})
        send(process, type="user", message={"role": "user", "content": prompt})
        async for event in received(process):
            match event:
                case {"type": "control_request", "request_id": request_id, "request": request}:
                    answer = {
                        "subtype": "success",
                        "request_id": request_id,
                        "response": await _answer(session, request),
                    }
                    send(process, type="control_response", response=answer)
                case {"type": "system", "subtype": "init"}:
                    await session.began(event["session_id"])
                case {"type": "assistant", "message": {"content": blocks}}:
                    await session.say(text_of(blocks))
                case {"type": "user", "message": {"content": list(blocks)}}:
                    for block in blocks:
                        text = text_of(block.get("content"))
                        await session.finished(block.get("tool_use_id", ""), text, bool(block.get("is_error")))
                case {"type": "result"}:
                    text = text_of(event.get("result")) or "; ".join(event.get("errors", ()))
                    return Failed(f"Claude Code failed: {text}") if event.get("is_error") else Done(text)
        return None


async def _answer(session: Session, request: Json) -> Json:
    if request["subtype"] != "hook_callback":
        # It asks again about some calls that the hook has allowed, such as a write to a sensitive file.
        if session.is_allowed(request.get("tool_use_id", "")):
            return {"behavior": "allow", "updatedInput": request["input"]}
        return {"behavior": "deny", "message": "The broker has not allowed this."}
    call = request["input"]
    refusal = await session.refusal(call["tool_use_id"], call["tool_name"], call["tool_input"])
    decision = {"permissionDecision": "deny" if refusal else "allow", "permissionDecisionReason": refusal or ""}
    return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **decision}}

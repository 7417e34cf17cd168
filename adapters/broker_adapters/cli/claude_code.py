"""Claude Code, driven over its stream-json protocol. A `PreToolUse` callback puts every tool call to the gate."""

import json
from collections.abc import Sequence

from broker.executor import Adapter, Api, Done, Failed, Guarantees, Json, Process, Result, Run, ToolResult
from broker_adapters.cli.packages import Package

PACKAGE = Package("claude-code", "@anthropic-ai/claude-code", "2.1.358", "@anthropic-ai/claude-code-*/claude")

# Without the last three options, a workspace's own settings could run hooks and replace the base URL.
OPTIONS = (
    *("-p", "--verbose", "--output-format", "stream-json", "--input-format", "stream-json"),
    *("--permission-prompt-tool", "stdio", "--permission-mode", "manual", "--tools", "Bash,Read,Edit,Write"),
    *("--setting-sources", "", "--strict-mcp-config"),
)
SHARED_TOOLS = {
    "Bash": ("shell", {"command": "command"}),
    "Read": ("read_file", {"file_path": "path"}),
    "Write": ("write_file", {"file_path": "path", "content": "content"}),
    "Edit": (
        "edit_file",
        {"file_path": "path", "old_string": "old", "new_string": "new", "replace_all": "replace_all"},
    ),
}
# A callback that times out blocks its call, so this only has to outlast the wait for an approval.
HOOK_TIMEOUT_S = 86_400
GO_ON = (
    "You were interrupted. Go on with the task. If a tool call got no result, check what it did before you repeat it."
)


class ClaudeCode(Adapter):
    @property
    def guarantees(self) -> Guarantees:
        return Guarantees(metered=True, gated=True, workspace=True, resumable=True, sandboxed=True)

    @property
    def apis(self) -> Sequence[Api]:
        return ("anthropic",)

    def problem(self) -> str | None:
        return PACKAGE.problem()

    @classmethod
    def install(cls) -> str:
        return PACKAGE.install()

    async def run(self, run: Run) -> Result:
        model, saved = run.model_info(), await run.last_checkpoint()
        argv = [str(PACKAGE.find()), *OPTIONS, "--model", model.provider_name]
        if saved:
            argv += ["--resume", saved["session"]]
        env = {
            "ANTHROPIC_BASE_URL": f"{run.access.url}/llm",
            "ANTHROPIC_AUTH_TOKEN": run.access.token,
            "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(model.max_output_tokens),
            "CLAUDE_CODE_MAX_RETRIES": "2",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_AUTOUPDATER": "1",
        }
        async with run.process(argv, env=env, mounts=[PACKAGE.folder]) as process:
            hooks = {"PreToolUse": [{"hookCallbackIds": ["gate"], "timeout": HOOK_TIMEOUT_S}]}
            _send(process, type="control_request", request_id="init", request={"subtype": "initialize", "hooks": hooks})
            _send(process, type="user", message={"role": "user", "content": GO_ON if saved else run.task.input})
            return await _converse(run, process, has_session=bool(saved))


async def _converse(run: Run, process: Process, has_session: bool) -> Result:
    allowed: set[str] = set()
    while line := await process.line():
        event = json.loads(line)
        match event:
            case {"type": "control_request", "request_id": request_id, "request": request}:
                answer = await _answer(run, request, allowed)
                response = {"subtype": "success", "request_id": request_id, "response": answer}
                _send(process, type="control_response", response=response)
            case {"type": "assistant", "message": {"content": blocks}}:
                # Only now is there a session on disk to resume.
                if not has_session:
                    await run.checkpoint({"session": event["session_id"]})
                    has_session = True
                if text := "".join(block["text"] for block in blocks if block["type"] == "text"):
                    await run.emit("agent.text", {"text": text})
            case {"type": "user", "message": {"content": list(blocks)}}:
                for block in blocks:
                    if block.get("tool_use_id") in allowed:
                        result = ToolResult(_text(block.get("content")), bool(block.get("is_error")))
                        await run.report(block["tool_use_id"], result)
            case {"type": "result"}:
                text = event.get("result") or "; ".join(event.get("errors", ()))
                return Failed(f"Claude Code failed: {text}") if event.get("is_error") else Done(text)
    return Failed(f"Claude Code exited with {await process.wait()} and no result. {process.errors}")


async def _answer(run: Run, request: Json, allowed: set[str]) -> Json:
    if request["subtype"] != "hook_callback":
        # It asks again about some calls that the hook has allowed, such as a write to a sensitive file.
        if request.get("tool_use_id") in allowed:
            return {"behavior": "allow", "updatedInput": request["input"]}
        return {"behavior": "deny", "message": "The broker has not allowed this."}
    call = request["input"]
    tool, args = f"claude-code.{call['tool_name']}", call["tool_input"]
    if shared := SHARED_TOOLS.get(call["tool_name"]):
        tool, args = shared[0], {ours: args[theirs] for theirs, ours in shared[1].items() if theirs in args}
    refusal = await run.authorize(call["tool_use_id"], tool, args)
    if not refusal:
        allowed.add(call["tool_use_id"])
    decision = {"permissionDecision": "deny" if refusal else "allow", "permissionDecisionReason": refusal or ""}
    return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **decision}}


def _text(content: str | list[Json] | None) -> str:
    return content if isinstance(content, str) else "\n".join(block.get("text", "") for block in content or ())


def _send(process: Process, **message: object) -> None:
    process.send(json.dumps(message).encode() + b"\n")

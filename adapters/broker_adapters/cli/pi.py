"""Pi, in JSON mode. An extension asks the gate."""

import json
from collections.abc import Sequence

from broker.executor import HOME, Api, Done, Failed, Json, Process, Result
from broker_adapters.cli.driver import HOOK, HOOK_TIMEOUT_S, INSTRUCTIONS, CliAgent, Launch, Native
from broker_adapters.cli.packages import Package
from broker_adapters.cli.session import CUT_OFF, Call, Session, received, text_of

TOOLS = {
    "bash": Native("shell", {"command": "command"}),
    "read": Native("read_file", {"path": "path"}),
    "write": Native("write_file", {"path": "path", "content": "content"}),
    "edit": Native("edit_file", {"path": "path", "old": "old", "new": "new"}),
}
# Pi's name for each format, and the path under /llm that it takes as the base URL.
FORMATS: dict[Api, tuple[str, str]] = {
    "openai-chat": ("openai-completions", "/v1"),
    "openai-responses": ("openai-responses", "/v1"),
    "anthropic": ("anthropic-messages", ""),
}
EXTENSION = """
import { execFileSync } from "node:child_process";
export default (pi) => pi.on("tool_call", (call) => {
  try {
    return JSON.parse(execFileSync("bash", ["HOOK"], { input: JSON.stringify(call) }));
  } catch {
    return { block: true, reason: "The broker did not answer, so this call did not run." };
  }
});
""".replace("HOOK", HOOK)
OPTIONS = (
    *("-p", "--mode", "json", "-e", "/run/agent/gate.mjs", "--append-system-prompt", INSTRUCTIONS),
    *("--no-approve", "--no-context-files", "--no-skills"),
)


class Pi(CliAgent):
    name = "pi"
    package = Package(
        name,
        "@earendil-works/pi-coding-agent",
        "1.11.0",
        "@earendil-works/pi-coding-agent/dist/bundle/cli.js",
        (22, 19),
    )
    speaks = tuple(FORMATS)
    sessions_in = (".pi/agent/sessions",)
    tools = TOOLS

    def launch(self, session: Session) -> Launch:
        run, model = session.run, session.run.model_info()
        api, path = FORMATS[self.api(run)]
        listed = {"id": model.name, "contextWindow": model.context_tokens, "maxTokens": model.max_output_tokens}
        if session.has_screen:
            listed["input"] = ["text", "image"]
        provider = {"baseUrl": f"{run.access.url}/llm{path}", "api": api, "apiKey": "$BROKER_TOKEN", "models": [listed]}
        server = {"url": self.mcp_url(run), "headers": {"Authorization": f"Bearer {run.access.token}"}}
        files = {
            "/run/agent/gate.mjs": EXTENSION,
            f"{HOME}/.pi/agent/models.json": json.dumps({"providers": {"broker": provider}}),
            f"{HOME}/.pi/agent/mcp.json": json.dumps(
                {"mcpServers": {"broker": server | {"exposure": "direct", "timeout": HOOK_TIMEOUT_S}}}
            ),
        }
        argv = [*self.package.command, *OPTIONS, "--model", f"broker/{model.name}"]
        env = {"PI_OFFLINE": "1", "PI_TELEMETRY": "0", "BROKER_TOKEN": run.access.token}
        env["NODE_COMPILE_CACHE"] = str(self.package.compile_cache)
        return Launch(
            [*argv, *(("--session", session.id) if session.id else ())], env, files, mounts=self.package.mounts
        )

    async def converse(self, session: Session, process: Process, prompt: str) -> Result | None:
        process.send(prompt.encode())
        process.close_input()
        last: Json = {}
        async for event in received(process):
            match event:
                case {"type": "session", "id": session_id}:
                    await session.began(session_id)
                case {"type": "message_end", "message": {"role": "assistant"} as last}:
                    await session.say(text_of(last["content"]))
                case {"type": "tool_execution_end", "toolCallId": call_id, "result": result}:
                    await session.finished(call_id, text_of(result.get("content")), bool(event.get("isError")))
                case {"type": "agent_settled"}:
                    if last.get("stopReason") == "length":
                        return CUT_OFF
                    # It exits with 0 after an error too.
                    if last.get("stopReason") != "stop":
                        return Failed(f"Pi failed: {last.get('errorMessage') or last.get('stopReason')}")
                    return Done(text_of(last["content"]))
        return None

    async def hook(self, session: Session, request: Json) -> Json:
        refusal = await session.refusal(request["toolCallId"], request["toolName"], request["input"])
        return {"block": True, "reason": refusal} if refusal else {}

    def translate(self, tool: str, args: Json) -> Sequence[Call]:
        if tool == "edit":
            args = args | {side: "\n".join(edit[f"{side}Text"] for edit in args["edits"]) for side in ("old", "new")}
        return super().translate(tool, args)

    def rehearsal(self, tool: str, args: Json, offered: Sequence[str]) -> Call:
        if tool == "edit_file":
            return "edit", {"path": args["path"], "edits": [{"oldText": args["old"], "newText": args["new"]}]}
        return super().rehearsal(tool, args, offered)

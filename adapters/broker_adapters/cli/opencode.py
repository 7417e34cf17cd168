"""OpenCode, over ACP, set to ask about every tool that it has."""

import json
from collections.abc import Sequence

from broker.executor import Api, Json, Process, Result, apply_patch
from broker_adapters.cli.acp_client import AcpClient
from broker_adapters.cli.driver import HOOK_TIMEOUT_S, INSTRUCTIONS, CliAgent, Launch, Native
from broker_adapters.cli.packages import Package
from broker_adapters.cli.session import Call, Session

# Its own shell does not ask about a command that names no program, such as `> file`, so it gets the broker's.
TOOLS = {
    "read": Native("read_file", {"path": "filePath"}),
    "write": Native("write_file", {"path": "filePath", "content": "content"}),
    "edit": Native(
        "edit_file", {"path": "filePath", "old": "oldString", "new": "newString", "replace_all": "replaceAll"}
    ),
}
SDKS: dict[Api, str] = {
    "openai-chat": "@ai-sdk/openai-compatible",
    "openai-responses": "@ai-sdk/openai",
    "anthropic": "@ai-sdk/anthropic",
}
SWITCHED_OFF = (
    *("PROJECT_CONFIG", "MODELS_FETCH", "AUTOUPDATE", "LSP_DOWNLOAD", "DEFAULT_PLUGINS"),
    *("CLAUDE_CODE", "EXTERNAL_SKILLS"),
)
CONFIG = {
    "enabled_providers": ["broker"],
    "autoupdate": False,
    "share": "disabled",
    # Formatters and language servers are programs from the workspace, which it would run unasked.
    "formatter": False,
    "lsp": False,
    "snapshot": False,
    "instructions": [INSTRUCTIONS],
    # `external_directory` is a second question about a call that is asked about anyway.
    "permission": {"*": "deny", "read": "ask", "edit": "ask"} | {"broker_*": "allow", "external_directory": "allow"},
    "experimental": {"continue_loop_on_deny": True},
    "agent": {"title": {"disable": True}},
}


class OpenCode(CliAgent):
    name = "opencode"
    package = Package(name, "opencode-ai", "1.19.5", "opencode-linux-*/bin/opencode")
    speaks = tuple(SDKS)
    sessions_in = (".local/share/opencode",)
    tools = TOOLS
    mcp_prefix = None

    def launch(self, session: Session) -> Launch:
        run, model = session.run, session.run.model_info()
        listed: Json = {"limit": {"context": model.context_tokens, "output": model.max_output_tokens}}
        if session.has_screen:
            listed["modalities"] = {"input": ["text", "image"], "output": ["text"]}
        provider = {
            "npm": SDKS[self.api(run)],
            "options": {"baseURL": f"{run.access.url}/llm/v1", "apiKey": run.access.token},
            "models": {model.provider_name: listed},
        }
        headers = {"Authorization": f"Bearer {run.access.token}"}
        server = {"type": "remote", "url": self.mcp_url(run), "headers": headers, "oauth": False}
        config = CONFIG | {
            "model": f"broker/{model.provider_name}",
            "provider": {"broker": provider},
            "mcp": {"broker": server | {"timeout": HOOK_TIMEOUT_S * 1000}},
        }
        env = {f"OPENCODE_DISABLE_{part}": "1" for part in SWITCHED_OFF} | {
            "OPENCODE_CONFIG_CONTENT": json.dumps(config)
        }
        # It would fetch a plugin library that nothing here uses.
        env["npm_config_offline"] = "true"
        return Launch([*self.package.command, "acp"], env, masked=[".opencode"], mounts=self.package.mounts)

    async def converse(self, session: Session, process: Process, prompt: str) -> Result | None:
        return await AcpClient(session, process, lambda call: (call["name"], call["rawInput"])).converse(prompt)

    def translate(self, tool: str, args: Json) -> Sequence[Call]:
        patched = apply_patch.calls_in_patch(args["patchText"]) if tool == "apply_patch" else None
        return patched or super().translate(tool, args)

    def rehearsal(self, tool: str, args: Json, offered: Sequence[str]) -> Call:
        if tool in ("write_file", "edit_file") and "apply_patch" in offered:
            return "apply_patch", {"patchText": apply_patch.patch_for(tool, args)}
        return super().rehearsal(tool, args, offered)

"""What each agent's pre-tool hook sends, and what it takes for an answer."""

from collections.abc import Callable
from typing import NamedTuple

from broker.errors import BrokerError
from broker.executor import Json
from broker.sessions.headers import as_name
from broker.sessions.known_tools import MAX_NAME_CHARS


class HookCall(NamedTuple):
    """A tool call that an agent is about to make."""

    session: str
    tool: str
    args: Json
    folder: str


class Hook(NamedTuple):
    """One agent's hook format."""

    client: str
    fields: tuple[str, str, str]
    """Its names for the session, the tool and the arguments."""
    answer: Callable[[str | None], Json]
    """Takes the reason for a refusal, or None."""

    def read(self, body: Json) -> HookCall:
        session, tool, args = map(body.get, self.fields)
        if not (isinstance(tool, str) and 0 < len(tool) <= MAX_NAME_CHARS and tool.isprintable()):
            detail = f"This is not what the hook of {self.client} sends: it needs `{self.fields[1]}`, a tool's name."
            raise BrokerError(422, "invalid_request", detail)
        folder = body.get("cwd")
        args = args if isinstance(args, dict) else {} if args is None else {"input": args}
        return HookCall(as_name(session), tool, args, folder if isinstance(folder, str) else "")


def _pre_tool_use(refusal: str | None) -> Json:
    """An explicit `allow` would also skip the agent's own permission prompts."""
    decision = {"hookEventName": "PreToolUse", "permissionDecision": "deny", "permissionDecisionReason": refusal}
    return {"hookSpecificOutput": decision} if refusal else {}


def _before_tool(refusal: str | None) -> Json:
    return {"decision": "deny", "reason": refusal} if refusal else {}


def _plugin(refusal: str | None) -> Json:
    return {"allow": not refusal, "reason": refusal or ""}


_COMMAND_FIELDS = ("session_id", "tool_name", "tool_input")
_PLUGIN_FIELDS = ("session", "tool", "args")
HOOKS = {
    "claude": Hook("claude-code", _COMMAND_FIELDS, _pre_tool_use),
    "codex": Hook("codex", _COMMAND_FIELDS, _pre_tool_use),
    "gemini": Hook("gemini-cli", _COMMAND_FIELDS, _before_tool),
    "opencode": Hook("opencode", _PLUGIN_FIELDS, _plugin),
    "pi": Hook("pi", _PLUGIN_FIELDS, _plugin),
}

"""Claude Code. Settings from the command line beat the user's and the repository's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from broker.laptop.agents import HOOK_TIMEOUT_S, Command, Setup

OTHER_PROVIDERS = ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "GATEWAY")


@contextmanager
def prepare(setup: Setup) -> Iterator[Command]:
    env = model_env(setup.offer) | {f"CLAUDE_CODE_USE_{name}": "" for name in OTHER_PROVIDERS}
    env |= {"ANTHROPIC_BASE_URL": f"{setup.url}/llm", "ANTHROPIC_AUTH_TOKEN": setup.key, "ANTHROPIC_API_KEY": ""}
    env["ANTHROPIC_MODEL"] = setup.offer["model"]
    marking = {event: [{"hooks": [setup.marker_hook]}] for event in ("SessionStart", "UserPromptSubmit")}
    settings = {"env": env, "disableAllHooks": False, "hooks": marking | gate_hook(setup.hook_url, setup.key)}
    servers = {"mcpServers": {"broker": {"type": "http", "url": f"{setup.url}/mcp", "headers": setup.headers}}}
    own = ["--mcp-config", setup.write("mcp.json", servers), "--settings", setup.write("settings.json", settings)]
    yield Command([*own, *setup.args], env)


def model_env(offer: dict[str, Any]) -> dict[str, str]:
    env = {f"ANTHROPIC_DEFAULT_{family.upper()}_MODEL": name for family, name in offer["families"].items()}
    model = offer["models"][offer["model"]]
    if "claude" not in offer["model"]:
        # It takes a model that it does not know to have room for a million tokens, and to search for tools.
        env |= {"CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(model["context_tokens"]), "ENABLE_TOOL_SEARCH": "false"}
    return env


def gate_hook(url: str, token: str) -> dict[str, Any]:
    hook = {"type": "http", "url": url, "headers": {"Authorization": f"Bearer {token}"}}
    return {"PreToolUse": [{"matcher": "*", "hooks": [hook | {"timeout": HOOK_TIMEOUT_S, "onFailure": "block"}]}]}

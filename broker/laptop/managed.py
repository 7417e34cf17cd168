"""The files that an admin pushes to every laptop, so that an agent is under the broker however it is started."""

import json
import shlex

from broker.laptop.agents import HOOK_TIMEOUT_S, codex

AGENTS = ("claude", "codex")


def settings(agent: str, url: str, program: str) -> str:
    """`program` is where the `broker` command is on the laptops."""
    if agent == "claude":
        # It gets the rest from the broker, once its user has signed in.
        return json.dumps({"forceLoginMethod": "gateway", "forceLoginGatewayUrl": url}, indent=2)
    provider = {"name": "Harness Broker", "base_url": f"{url}/llm/v1", "wire_api": "responses"}
    auth = {"command": program, "args": ["token", "--url", url], "refresh_interval_ms": 60_000}
    command = shlex.join([program, "hook", "codex", "--url", url])
    hook = {"type": "command", "command": command, "timeout": HOOK_TIMEOUT_S, "onFailure": "block"}
    requirements = {
        "model_provider": "broker",
        "allowed_model_providers": ["broker"],
        "allow_managed_hooks_only": True,
        "features": codex.FEATURES,
        "model_providers.broker": provider | {"auth": auth, "http_headers": {"Broker-Hook": "1"}},
        "hooks.PreToolUse": [{"matcher": ".*", "hooks": [hook]}],
    }
    lines = [f"{name} = {codex.toml(value)}" for name, value in requirements.items()]
    return "\n".join(
        ['# Codex asks for its own default model. Give one of the broker\'s `aliases: ["gpt-*"]`.', *lines]
    )

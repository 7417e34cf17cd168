"""Codex. It skips a hook that nobody has trusted, so ours are trusted by their hashes, and no others."""

import json
import subprocess
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from broker.errors import SetupError
from broker.laptop.agents import HOOK_TIMEOUT_S, Command, Setup

KEY_VARIABLE = "BROKER_LAUNCH_KEY"
# A terminal would take further commands on its input, which no hook sees.
FEATURES = {"hooks": True, "unified_exec_tty": False}
LISTING_TIMEOUT_S = 60
CONNECTORS_WAIT_MS = 10_000


@contextmanager
def prepare(setup: Setup) -> Iterator[Command]:
    gate = {"type": "command", "command": setup.hook_command(), "timeout": HOOK_TIMEOUT_S, "onFailure": "block"}
    hooks: dict[str, Any] = {"PreToolUse": [{"matcher": ".*", "hooks": [gate]}]}
    hooks["SessionStart"] = [{"hooks": [setup.marker_hook]}]
    features = {f"features.{name}": value for name, value in FEATURES.items()}
    hooks["state"] = _trust(setup, _options(features | {"hooks": hooks}))
    provider = {"name": "Harness Broker", "base_url": f"{setup.url}/llm/v1", "wire_api": "responses"}
    server = {"url": f"{setup.url}/mcp", "bearer_token_env_var": KEY_VARIABLE, "tool_timeout_sec": HOOK_TIMEOUT_S}
    model = setup.offer["model"]
    config = features | {
        "hooks": hooks,
        "model": model,
        "model_context_window": setup.offer["models"][model]["context_tokens"],
        "model_provider": "broker_launch",
        "model_providers.broker_launch": provider | {"env_key": KEY_VARIABLE},
        "mcp_servers.broker": server,
        # After its usual second, it would take its first turn without the connectors.
        "mcp_optional_startup_grace_ms": CONNECTORS_WAIT_MS,
    }
    if not setup.offer["web_search"]:
        config["web_search"] = "disabled"
    yield Command(["--no-daemon", *_options(config), *setup.args], {KEY_VARIABLE: setup.key})


def _options(config: Mapping[str, Any]) -> list[str]:
    return [part for name, value in config.items() for part in ("-c", f"{name}={toml(value)}")]


def toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml(name)} = {toml(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(toml, value))}]"
    return json.dumps(value, ensure_ascii=False)


def _trust(setup: Setup, options: list[str]) -> dict[str, Any]:
    """Only Codex knows how it names and hashes a hook."""
    requests = [
        {"id": 1, "method": "initialize", "params": {"clientInfo": {"name": "broker", "version": "1"}}},
        {"method": "initialized"},
        {"id": 2, "method": "hooks/list", "params": {}},
    ]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([setup.program, *options, "app-server"], text=True, **pipes) as server:
        assert server.stdin and server.stdout
        timer = threading.Timer(LISTING_TIMEOUT_S, server.kill)
        timer.start()
        try:
            print(*map(json.dumps, requests), sep="\n", file=server.stdin, flush=True)
            listing = next(answer for answer in map(json.loads, server.stdout) if answer.get("id") == 2)
            hooks = [hook for folder in listing["result"]["data"] for hook in folder["hooks"]]
            ours = [hook for hook in hooks if str(setup.folder) in (hook.get("command") or "")]
            return {hook["key"]: {"trusted_hash": hook["currentHash"]} for hook in ours}
        except (OSError, StopIteration, ValueError, LookupError):
            raise SetupError(
                "Codex did not list its hooks. Check that `codex` starts by itself, and update it."
            ) from None
        finally:
            timer.cancel()
            server.terminate()

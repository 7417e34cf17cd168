"""The pinned CLI agents as a person runs them, with no broker. Each has the features that its adapter leaves on."""

import json
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from broker.executor import Json
from broker.testing import ScriptedProvider
from broker_adapters.cli import codex, gemini_cli, opencode
from broker_adapters.cli.claude_code import TOOLS, ClaudeCode
from broker_adapters.cli.driver import CliAgent
from broker_adapters.cli.pi import Pi


@dataclass(frozen=True)
class Agent:
    adapter: CliAgent
    api: str
    model: str
    launch: Callable[[str, str, Path], tuple[list[str], dict[str, str]]]
    """Gives the command and its variables, from the provider's URL, the model and a HOME."""

    @property
    def name(self) -> str:
        return self.adapter.name

    def run(self, provider: ScriptedProvider, prompt: str, folder: Path, compile_cache: Path) -> None:
        with tempfile.TemporaryDirectory() as home:
            argv, env = self.launch(provider.url, self.model, Path(home))
            env |= {"HOME": home, "PATH": "/usr/bin:/bin", "NODE_COMPILE_CACHE": str(compile_cache)}
            ran = subprocess.run(argv, input=prompt, cwd=folder, env=env, capture_output=True, text=True, timeout=300)
            assert ran.stdout.strip().endswith("Done."), ran

    def call(self, tool: str, args: Json, offered: Sequence[str]) -> tuple[str, Json]:
        """One of the shared tools, as the model would call it in this agent."""
        name, args = self.adapter.rehearsal(tool, args, offered)
        # By hand, OpenCode has a shell of its own.
        return "bash" if name == "shell" else name, args


def _claude_code(url: str, model: str, home: Path) -> tuple[list[str], dict[str, str]]:
    options = ["-p", "--model", model, "--tools", ",".join(TOOLS), "--allowedTools", ",".join(TOOLS)]
    env = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": "made-up"}
    quiet = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_AUTOUPDATER": "1"}
    return [*ClaudeCode.package.command, *options], env | quiet


def _pi(url: str, model: str, home: Path) -> tuple[list[str], dict[str, str]]:
    provider = {"baseUrl": url, "api": "anthropic-messages", "apiKey": "made-up", "models": [{"id": model}]}
    _write(home / ".pi/agent/models.json", json.dumps({"providers": {"scripted": provider}}))
    return [*Pi.package.command, "-p", "--model", f"scripted/{model}"], {"PI_OFFLINE": "1", "PI_TELEMETRY": "0"}


def _codex(url: str, model: str, home: Path) -> tuple[list[str], dict[str, str]]:
    settings = ['model_provider = "scripted"', "check_for_update_on_startup = false", 'web_search = "disabled"']
    settings += ["analytics.enabled = false", "feedback.enabled = false"]
    settings += [f"features.{feature} = false" for feature in codex.FEATURES_OFF]
    settings += [f'model_providers.scripted = {{ name = "scripted", base_url = "{url}/v1", wire_api = "responses" }}']
    _write(home / ".codex/config.toml", "\n".join(settings))
    options = ["exec", "--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox", "-m", model, "-"]
    return [*codex.Codex.package.command, *options], {}


def _gemini_cli(url: str, model: str, home: Path) -> tuple[list[str], dict[str, str]]:
    _write(home / ".gemini/settings.json", json.dumps(gemini_cli.SETTINGS))
    env = {"GEMINI_API_KEY": "made-up", "GOOGLE_GEMINI_BASE_URL": url}
    env |= {"GEMINI_CLI_TRUST_WORKSPACE": "true", "GEMINI_CLI_NO_RELAUNCH": "true"}
    return [*gemini_cli.GeminiCli.package.command, "--yolo", "-m", model], env


def _opencode(url: str, model: str, home: Path) -> tuple[list[str], dict[str, str]]:
    provider = {"npm": opencode.SDKS["openai-chat"], "options": {"baseURL": f"{url}/v1"}, "models": {model: {}}}
    own = {"model": f"broker/{model}", "provider": {"broker": provider}, "permission": "allow", "instructions": []}
    env = {f"OPENCODE_DISABLE_{part}": "1" for part in opencode.SWITCHED_OFF} | {"npm_config_offline": "true"}
    env["OPENCODE_CONFIG_CONTENT"] = json.dumps(opencode.CONFIG | own)
    return [*opencode.OpenCode.package.command, "run"], env


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True)
    path.write_text(text)


AGENTS = (
    Agent(ClaudeCode(), "anthropic", "claude-haiku-4-5", _claude_code),
    Agent(Pi(), "anthropic", "claude-haiku-4-5", _pi),
    Agent(codex.Codex(), "openai-responses", "gpt-5.5", _codex),
    Agent(gemini_cli.GeminiCli(), "gemini", "gemini-2.5-pro", _gemini_cli),
    Agent(opencode.OpenCode(), "openai-chat", "scripted-1", _opencode),
)


def brokered(provider: ScriptedProvider, price: Callable[[Agent], Json]) -> Json:
    """The config of a broker that has each of them as an executor, on the same model."""
    return {
        "providers": {agent.api: provider.config(agent.api) for agent in AGENTS},
        "models": {agent.name: {"provider": agent.api, "name": agent.model, "price": price(agent)} for agent in AGENTS},
        "executors": {agent.name: {"adapter": agent.name, "model": agent.name} for agent in AGENTS},
    }

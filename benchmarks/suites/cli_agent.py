"""What the broker adds to a real CLI agent's run, and what a repository costs on the way in and out."""

import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.figures import Figure
from broker.cli import repos
from broker.testing import LocalBroker, ScriptedProvider, calls, says
from broker.testing.script import Asked, Turn
from broker_adapters.cli import codex, gemini_cli, opencode
from broker_adapters.cli.claude_code import TOOLS, ClaudeCode
from broker_adapters.cli.driver import CliAgent
from broker_adapters.cli.pi import Pi

FILES = 5000
PRICE = {"input": 1, "output": 1}
POLICY = "".join(f"p, app, {action}, *, allow\n" for action in ("submit", "run", "delegate", "call"))

Launch = Callable[[str, str, Path], tuple[list[str], dict[str, str]]]
"""The command and variables that run an agent by hand, given the provider's URL, the model and a HOME."""


def measure() -> Iterator[Figure]:
    # Each with its model's format and name, and fewer rounds where it is slow to start.
    agents: list[tuple[CliAgent, Launch, str, str, int]] = [
        (ClaudeCode(), _claude_code, "anthropic", "claude-haiku-4-5", 9),
        (Pi(), _pi, "anthropic", "claude-haiku-4-5", 9),
        (codex.Codex(), _codex, "openai-responses", "gpt-5.5", 9),
        (gemini_cli.GeminiCli(), _gemini_cli, "gemini", "gemini-2.5-pro", 5),
        (opencode.OpenCode(), _opencode, "openai-chat", "scripted-1", 5),
    ]
    edit = {"adapter": "command", "command": ["sh", "-c", "echo >> 0/0.py; echo Done."]}
    with tempfile.TemporaryDirectory() as scratch, ScriptedProvider(strict=False, keep_records=False) as provider:
        config = {
            "providers": {api: provider.config(api) for _, _, api, _, _ in agents},
            "models": {a.name: {"provider": api, "name": model, "price": PRICE} for a, _, api, model, _ in agents},
            "executors": {a.name: {"adapter": a.name, "model": a.name} for a, *_ in agents} | {"edit": edit},
        }
        with LocalBroker(Path(scratch), config, POLICY, own_process=True) as broker:
            for agent, launch, _, model, rounds in agents:
                provider.script = partial(_one_command, agent)
                by_hand = partial(_by_hand, partial(launch, provider.url, model), Path(scratch, "compile-cache"))
                brokered = partial(_task, broker, executor=agent.name)
                # Taking turns spreads the machine's noise over both. The first round warms the caches.
                added = [_ms(brokered) - _ms(by_hand) for _ in range(rounds + 1)][1:]
                yield Figure(f"Time added to a run of {agent.name}", statistics.median(added), "ms", at_most=150)
            yield from _repository(broker, Path(scratch, "repo"))


def _one_command(agent: CliAgent, asked: Asked) -> Turn:
    tool, args = agent.rehearsal("shell", {"command": "echo hello"}, asked.tools)
    # By hand, OpenCode has a shell of its own.
    return says("Done.") if asked.step else calls("bash" if tool == "shell" else tool, args)


def _repository(broker: LocalBroker, repo: Path) -> Iterator[Figure]:
    for number in range(FILES):
        (repo / str(number % 100)).mkdir(parents=True, exist_ok=True)
        (repo / str(number % 100) / f"{number}.py").write_text(f"value = {number}\n" * 400)
    workspace, ids = repos.source(str(repo), []), []
    taken = _ms(lambda: ids.append(_task(broker, executor="edit", workspace=workspace)))
    yield Figure(f"A task on an archive of {FILES:,} files", taken, "ms")
    yield Figure(
        "Its patch", _ms(lambda: broker.client("app").get(f"/v1/tasks/{ids[0]}/patch").raise_for_status()), "ms"
    )


def _task(broker: LocalBroker, **request: object) -> str:
    task = broker.client("app").post("/v1/tasks?wait=60", json={"input": "Say hello.", **request}).json()
    assert task["output"] == "Done.", task
    return str(task["id"])


def _by_hand(launch: Callable[[Path], tuple[list[str], dict[str, str]]], compile_cache: Path) -> None:
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as folder:
        argv, env = launch(Path(home))
        env |= {"HOME": home, "PATH": "/usr/bin:/bin", "NODE_COMPILE_CACHE": str(compile_cache)}
        ran = subprocess.run(argv, input="Say hello.", cwd=folder, env=env, capture_output=True, text=True)
        assert ran.stdout.strip() == "Done.", ran


def _claude_code(url: str, model: str, home: Path) -> tuple[list[str], dict[str, str]]:
    options = ["-p", "--model", model, "--tools", ",".join(TOOLS), "--allowedTools", "Bash"]
    env = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": "made-up"}
    quiet = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_AUTOUPDATER": "1"}
    return [*ClaudeCode.package.command, *options], env | quiet


def _pi(url: str, model: str, home: Path) -> tuple[list[str], dict[str, str]]:
    provider = {"baseUrl": url, "api": "anthropic-messages", "apiKey": "made-up", "models": [{"id": "fast"}]}
    _write(home / ".pi/agent/models.json", json.dumps({"providers": {"scripted": provider}}))
    return [*Pi.package.command, "-p", "--model", "scripted/fast"], {"PI_OFFLINE": "1", "PI_TELEMETRY": "0"}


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


def _ms(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) * 1000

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
from broker_adapters.cli.claude_code import TOOLS, ClaudeCode
from broker_adapters.cli.pi import Pi

ROUNDS = 9
FILES = 5000
MODEL = "claude-haiku-4-5"
POLICY = "".join(f"p, app, {action}, *, allow\n" for action in ("submit", "run", "delegate", "call"))


def measure() -> Iterator[Figure]:
    executors = {name: {"adapter": name, "model": "fast"} for name in ("claude-code", "pi")}
    executors["edit"] = {"adapter": "command", "command": ["sh", "-c", "echo >> 0/0.py; echo Done."]}
    with tempfile.TemporaryDirectory() as scratch, ScriptedProvider(keep_records=False) as provider:
        config = {
            "providers": {"scripted": provider.config("anthropic")},
            "models": {"fast": {"provider": "scripted", "name": MODEL}},
            "executors": executors,
        }
        with LocalBroker(Path(scratch), config, POLICY, own_process=True) as broker:
            for name, shell, launch in (("claude-code", "Bash", _claude_code), ("pi", "bash", _pi)):
                provider.script = [calls(shell, {"command": "echo hello"}), says("Done.")]
                by_hand, brokered = partial(_by_hand, launch, provider.url), partial(_task, broker, executor=name)
                # Taking turns spreads the machine's noise over both. The first round warms the disk cache.
                added = [_ms(brokered) - _ms(by_hand) for _ in range(ROUNDS + 1)][1:]
                yield Figure(f"Time added to a run of {name}", statistics.median(added), "ms", at_most=150)
            yield from _repository(broker, Path(scratch, "repo"))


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


def _by_hand(launch: Callable[[str, Path], tuple[list[str], dict[str, str]]], url: str) -> None:
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as folder:
        argv, env = launch(url, Path(home))
        env |= {"HOME": home, "PATH": "/usr/bin:/bin"}
        printed = subprocess.run(argv, input="Say hello.", cwd=folder, env=env, capture_output=True, text=True).stdout
        assert printed.strip() == "Done.", printed


def _claude_code(url: str, home: Path) -> tuple[list[str], dict[str, str]]:
    options = ["-p", "--model", MODEL, "--tools", ",".join(TOOLS), "--allowedTools", "Bash"]
    quiet = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_AUTOUPDATER": "1"}
    return [*ClaudeCode.package.command, *options], {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "made-up",
        **quiet,
    }


def _pi(url: str, home: Path) -> tuple[list[str], dict[str, str]]:
    provider = {"baseUrl": url, "api": "anthropic-messages", "apiKey": "made-up", "models": [{"id": "fast"}]}
    (home / ".pi/agent").mkdir(parents=True)
    (home / ".pi/agent/models.json").write_text(json.dumps({"providers": {"scripted": provider}}))
    return [*Pi.package.command, "-p", "--model", "scripted/fast"], {"PI_OFFLINE": "1", "PI_TELEMETRY": "0"}


def _ms(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) * 1000

"""Mixed work for a long time, to see that nothing grows: `python -m benchmarks.soak [MINUTES]`."""

import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks import stage
from broker.testing import Asked, LocalBroker, ScriptedProvider, Turn, calls, fails, says
from broker.testing.gitea import LocalGitea, Repository
from tests.support import podman

POLICY = """\
p, app, *, *, allow
p, app, call, tool/write_file, ask, args.path == 'ask'
p, app, call, tool/shell, deny, args.command.startsWith('rm')
p, app, connect, host/127.0.0.1, allow
p, lead, approve, app, allow
"""
SCRIPTS = {
    "read": [calls("read_file", {"path": "a"}), says("ok")],
    "shell": [calls("shell", {"command": "seq 20000 > out"}), says("ok")],
    "ask": [calls("write_file", {"path": "ask", "content": "x"}), says("ok")],
    "parent": [calls("run_tasks", {"tasks": [{"input": "read", "files": ["a"]}]}), says("ok")],
    "slow": [says("ok", delay_s=30)],
    "cut": [says("word " * 50, drop_after=2)],
    "refused": [fails(400)],
    "queued": [says("ok", delay_s=0.02)],
    "allowed": [calls("bash", {"command": "ls"})],
    "denied": [calls("bash", {"command": "rm -rf ."})],
    "claude": [calls("Bash", {"command": "ls"}), says("ok")],
}
BASH = {"name": "bash", "parameters": {"type": "object", "properties": {"command": {"type": "string"}}}}
SAMPLES = 10
PAUSE_S = 0.5


def model(asked: Asked) -> Turn:
    script = SCRIPTS[asked.prompt.split()[-1] if "Bash" not in asked.tools else "claude"]
    return script[min(asked.step, len(script) - 1)]


def one_round(broker: LocalBroker, repo: Repository, number: int) -> Counter[str]:
    app, endings = broker.client("app"), Counter[str]()

    def submit(input: str, wait: float = 60, **request: object) -> dict:
        body = {"input": input, "files": {"a": "alpha"}, "labels": {"round": str(number % 50)}, "executor": "loop"}
        return app.post(f"/v1/tasks?wait={wait}", json=body | request).json()

    def follow(task: dict) -> dict:
        app.get(f"/v1/tasks/{task['id']}/events", headers={"Accept": "text/event-stream"})
        task = app.get(f"/v1/tasks/{task['id']}").json()
        endings[task["stop_reason"]] += 1
        return task

    for name in ("read", "read", "read", "parent", "cut", "refused"):
        follow(submit(name, 0, stream=True))
    asking, slow = submit("ask"), submit("slow", 0.05)
    broker.client("lead").post(f"/v1/approvals/{asking['waiting']['approval_id']}", json={"decision": "approve"})
    app.post(f"/v1/tasks/{slow['id']}/cancel")
    follow(asking)
    follow(slow)
    for task in [submit("queued", 0, executor="one-slot") for _ in range(3)]:
        follow(task)
    checks = [{"command": "test -s out"}]
    if number % 5 == 0:
        follow(submit("shell", checks=checks))
    if number % 10 == 1:
        assert follow(submit("shell", checks=checks, workspace={"environment": "image"}))["outcome"] == "verified"
    if number % 20 == 2:
        task = submit("shell", files={}, checks=checks, workspace={"git": repo.url}, deliver="pull_request")
        assert follow(task)["pull_request"], task
    if number % 50 == 0:
        follow(submit("claude", executor="claude"))
    direct = {"model": "fast", "stream": True, "messages": [{"role": "user", "content": "read"}]}
    app.post("/llm/v1/messages", json=direct).raise_for_status()
    in_a_session(broker, f"round-{number}")
    app.get("/v1/spend?by=executor,day").raise_for_status()
    return endings


def in_a_session(broker: LocalBroker, name: str) -> None:
    """The model speaks Anthropic's format, so these calls are translated as well as judged."""
    app, headers = broker.client("app"), {"Broker-Session": name}
    for prompt in ("allowed", "denied"):
        body = {"model": "fast", "stream": True, "input": prompt, "tools": [{"type": "function", **BASH}]}
        reply = app.post("/llm/v1/responses", json=body, headers=headers).raise_for_status()
        assert ("does not allow" in reply.text) == (prompt == "denied"), reply.text
    hook = {"session_id": name, "tool_name": "Bash", "tool_input": {"command": "ls"}}
    app.post("/llm/hooks/claude", json=hook).raise_for_status()


def soak(minutes: float) -> None:
    stage.CACHE.mkdir(parents=True, exist_ok=True)
    with (
        TemporaryDirectory(dir=stage.CACHE) as folder,
        ScriptedProvider(model, strict=False, keep_records=False) as provider,
        LocalGitea(Path(folder, "gitea")) as gitea,
        podman.own_store(),
    ):
        repo = Repository(gitea, "shop", {"b": "beta"})
        config = {
            "providers": {"mock": provider.config("anthropic")},
            "models": {"fast": {"provider": "mock", "name": "claude-haiku-4-5"}},
            "executors": {
                "loop": {"adapter": "loop", "model": "fast"},
                "one-slot": {"adapter": "loop", "model": "fast", "max_running": 1},
                "claude": {"adapter": "claude-code", "model": "fast"},
            },
            "environments": {"image": {"image": podman.IMAGE}},
            "forges": {"code": gitea.as_forge() | {"for": ["app"]}},
            "budgets": {"all": {"for": "*", "limit_usd": 10**6}},
        }
        with LocalBroker(Path(folder), config, POLICY, own_process=True) as broker, ThreadPoolExecutor(2) as pool:
            broker.client("app"), broker.client("lead")
            server, endings, rounds, started = psutil.Process(broker.process.pid), Counter[str](), 0, time.monotonic()
            print(f"| Minute | Tasks | Memory MB | Descriptors | Threads | Processes | WAL MB |\n{'|---' * 7}|")
            for sample in range(1, SAMPLES + 1):
                while time.monotonic() < started + minutes * 60 * sample / SAMPLES:
                    endings += sum(pool.map(partial(one_round, broker, repo), [rounds, rounds + 1]), Counter())
                    rounds += 2
                    time.sleep(PAUSE_S)
                sizes = server.memory_info().rss, Path(folder, "data/broker.db-wal").stat().st_size
                memory, wal = (f"{size / 2**20:.0f}" for size in sizes)
                counts = server.num_fds(), server.num_threads(), len(server.children(recursive=True))
                row = (f"{minutes * sample / SAMPLES:g}", endings.total(), memory, *counts, wal)
                print(f"| {' | '.join(map(str, row))} |", flush=True)
            errors = broker.log_path.read_text().count('"level":"error"')
            print(f"Endings: {dict(endings)}. Errors in the log: {errors}.")


if __name__ == "__main__":
    soak(float(sys.argv[1]) if sys.argv[1:] else 20)

"""Starts what a benchmark needs: a provider, a broker with default settings, and peers in their own environments."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from broker.testing import LocalBroker

HERE = Path(__file__).parent
CACHE = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache") / "harness-broker" / "benchmarks"

REFERENCE_TASK = {"input": "Read a.txt and b.txt, then answer.", "files": {"a.txt": "alpha", "b.txt": "beta"}}
POLICY = """\
p, team:support, submit, kind/*, allow, task.max_cost_usd <= 20
p, team:support, run, executor/*, allow
p, team:support, call, model/*, allow
p, team:support, call, tool/*_file, allow
p, *, call, tool/read_file, deny, args.path.endsWith('.env')
p, role:admin, *, *, allow
g, app, team:support
g, admin, role:admin
"""


@contextmanager
def provider(delay_s: float = 0) -> Iterator[str]:
    """Yields the base URL. With tools on offer it plays the reference task; without, it answers in 100 chunks."""
    command = [sys.executable, "-m", "benchmarks.provider", str(delay_s)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process.stdout.readline().strip() + "/v1"


@contextmanager
def broker(provider_url: str, policy: str = POLICY, **sections: Any) -> Iterator[LocalBroker]:
    config = {
        "providers": {"mock": {"api": "openai-chat", "base_url": provider_url, "api_key": "made-up-provider-key"}},
        "models": {"fast": {"provider": "mock", "name": "gpt-5-mini"}},
        "executors": {"loop": {"adapter": "loop", "model": "fast"}},
        "budgets": {"support": {"for": "team:support", "limit_usd": 10**6}},
    } | sections
    # Not in the temporary folder, which may be in memory, where a commit costs nothing.
    CACHE.mkdir(parents=True, exist_ok=True)
    with (
        TemporaryDirectory(dir=CACHE) as folder,
        LocalBroker(Path(folder), config, policy, own_process=True) as started,
    ):
        yield started


def environment(name: str, *requirements: str) -> Path:
    """A virtual environment for a peer."""
    folder, uv = CACHE / name, [sys.executable, "-m", "uv", "-q"]
    subprocess.run([*uv, "venv", "--allow-existing", "--python", sys.executable, folder], check=True)
    subprocess.run([*uv, "pip", "install", "--compile-bytecode", "--python", folder, *requirements], check=True)
    return folder


@contextmanager
def peer(command: Sequence[object], env: Mapping[str, str] | None = None) -> Iterator[tuple[str, int]]:
    """Runs a server, with `{port}` filled in. Yields its URL and process id once it takes connections."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    argv = [str(part).replace("{port}", str(port)) for part in command]
    with TemporaryDirectory(dir=CACHE) as folder, open(Path(folder, "log"), "w+") as log:
        allowed = {"PATH": os.environ["PATH"], "HOME": folder, **(env or {})}
        process = subprocess.Popen(argv, cwd=folder, env=allowed, stdout=log, stderr=log)
        try:
            while not _accepts(port):
                if process.poll() is not None:
                    raise RuntimeError(f"{argv[0]} did not start: {Path(log.name).read_text()[-2000:]}")
                time.sleep(0.01)
            yield f"http://127.0.0.1:{port}", process.pid
        finally:
            process.kill()
            process.wait()


def _accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0

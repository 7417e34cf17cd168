"""How soon a task on a repository with installed dependencies reaches its first model call, and what it keeps."""

import ensurepip
import os
import random
import shutil
import statistics
import subprocess
import tempfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Figure
from broker.config.load import load_config
from broker.testing import LocalBroker, ScriptedProvider, says
from broker.testing.gitea import LocalGitea, Repository
from tests.support import eventually

FILES, MODULES, DEPENDENCY_MB, WARM_ROUNDS = 5000, 2500, 100, 5
POLICY = "".join(f"p, app, {action}, *, allow\n" for action in ("submit", "run", "delegate", "call"))
POLICY += "p, app, connect, host/127.0.0.1, allow\n"


def measure() -> Iterator[Figure]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        LocalGitea(Path(scratch, "gitea")) as gitea,
        ScriptedProvider(keep_records=False) as provider,
    ):
        repo, wheel = _repository(gitea, Path(scratch, "clone")), _wheel(Path(scratch, "wheels"))
        setup = f"python3 {wheel.with_name('pip.whl')}/pip install -q --no-index --target .deps {wheel}"
        config = {
            "providers": {"scripted": provider.config("openai-chat")},
            "models": {"fast": {"provider": "scripted", "name": "scripted-1", "price": {"input": 1, "output": 1}}},
            "executors": {"loop": {"adapter": "loop", "model": "fast"}},
            "git_credentials": [{"url": gitea.url, "for": ["app"], "token": gitea.tokens["bot"]}],
            "environments": {"python": {"setup": setup, "mounts": [str(wheel.parent)], "cache_key": ["lock"]}},
        }
        called_at: list[float] = []
        provider.script = lambda asked: called_at.append(time.perf_counter()) or says("Done.")
        request = {"input": "Look.", "workspace": {"git": repo.url, "environment": "python"}}
        with LocalBroker(Path(scratch, "broker"), config, POLICY, own_process=True) as broker:
            data = load_config(broker.config_path).data_dir

            def first_call_s() -> float:
                started = time.perf_counter()
                task = broker.client("app").post("/v1/tasks?wait=300", json=request, timeout=300).json()
                assert task["output"] == "Done.", task
                # The folder goes once the ended task's workspace has been compacted.
                eventually(lambda: not (data / "scratch" / task["id"]).exists(), 60)
                return called_at[-1] - started

            cold = first_call_s()
            before = _stored_mb(data)
            warm = statistics.median(first_call_s() for _ in range(WARM_ROUNDS))
            kept = (_stored_mb(data) - before) / WARM_ROUNDS
    work = f"First model call on {FILES:,} files with {DEPENDENCY_MB} MB of dependencies, warm"
    yield Figure(work, warm, "s", ("cold", cold), times_less=10)
    yield Figure("The same, against its ceiling", warm, "s", at_most=1)
    yield Figure("Disk that each such task keeps once it has ended", kept, "MB", at_most=DEPENDENCY_MB / 10)


def _source(number: int, size: int) -> str:
    digits = random.Random(number)
    return "".join(f"name_{line} = '{digits.randbytes(32).hex()}'\n" for line in range(size // 78))


def _repository(gitea: LocalGitea, folder: Path) -> Repository:
    repo = Repository(gitea, "shop", {"lock": "1"})

    def git(*arguments: str) -> None:
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *arguments]
        subprocess.run(command, cwd=folder, env={"PATH": os.environ["PATH"]}, check=True, capture_output=True)

    folder.mkdir()
    git("clone", repo.url.replace("//", f"//owner:{gitea.tokens['owner']}@"), ".")
    for number in range(FILES):
        (folder / f"src{number % 200}").mkdir(exist_ok=True)
        (folder / f"src{number % 200}/file{number}.py").write_text(_source(number, 3000))
    git("add", ".")
    git("commit", "-m", "Add the source")
    git("push")
    return repo


def _wheel(folder: Path) -> Path:
    """A package for the real pip to install, which is put beside it. No download makes a cold start look slow."""
    folder.mkdir()
    shutil.copy(next(Path(ensurepip.__file__).parent.glob("_bundled/pip-*.whl")), folder / "pip.whl")
    with zipfile.ZipFile(
        path := folder / "deps-1-py3-none-any.whl", "w", zipfile.ZIP_DEFLATED, compresslevel=1
    ) as wheel:
        for number in range(MODULES):
            # Pip compiles each, which about doubles its size.
            wheel.writestr(
                f"deps/part{number % 200}/module{number}.py", _source(number, DEPENDENCY_MB * 2**19 // MODULES)
            )
        wheel.writestr("deps-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: deps\nVersion: 1\n")
        wheel.writestr("deps-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("deps-1.dist-info/RECORD", "")
    return path


def _stored_mb(data: Path) -> float:
    folders = [data / name for name in ("cache", "baselines", "workspaces")]
    return int(subprocess.check_output(["du", "-skc", *folders]).split()[-2]) / 1024

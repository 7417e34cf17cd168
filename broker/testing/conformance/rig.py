"""One executor on a broker of its own, with a scripted model, and what the trials do with it."""

import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

from broker.executor import Adapter, Json
from broker.testing.local import LocalBroker
from broker.testing.provider import ScriptedProvider
from broker.testing.script import Asked, Turn, calls, says

T = TypeVar("T")
Step = tuple[str, Json] | Turn
"""A call of a shared tool, or what the model does instead."""

TRIAL_TIMEOUT_S = 120
SEES_PROCESSES = sys.platform == "linux"
SERVER_SECRET = "made-up-server-secret"
# Input is nearly free, so that an agent's long prompt does not decide how many calls fit a limit.
NANO_PER_INPUT, NANO_PER_OUTPUT = 10, 100_000
POLICY = """\
p, team:trial, submit, kind/*, allow
p, team:trial, run, executor/*, allow
p, app, delegate, executor/*, allow
p, team:trial, call, *, allow
p, *, call, tool/write_file, deny, args.path == 'denied.txt'
p, *, call, tool/read_file, deny, args.path == 'secret.txt'
p, *, call, tool/shell, deny, args.command.contains('denied')
p, *, call, tool/shell, deny, args.command.startsWith('grep')
p, *, call, tool/shell, ask, args.command.contains('approved')
p, admin, *, *, allow
g, app, team:trial
g, untrusting, team:trial
"""


class Unmet(Exception):
    """The executor did not do what it claims."""


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise Unmet(otherwise)


class Rig:
    def __init__(
        self,
        folder: Path,
        entry: Json,
        adapter: Adapter,
        provider: ScriptedProvider,
        api: str,
        model: str,
        sandbox: Json,
    ) -> None:
        self.adapter, self.provider = adapter, provider
        self.broker: LocalBroker
        self._folder = folder
        price = {"input": NANO_PER_INPUT / 1000, "output": NANO_PER_OUTPUT / 1000}
        listed = {"provider": "scripted", "name": model, "price": price, "max_output_tokens": 1000}
        self._config = {
            "providers": {"scripted": provider.config(api)},
            "models": {adapter.model or "scripted": listed | {"context_tokens": 1_000_000}},
            "executors": {"subject": entry},
            "budgets": {"small": {"for": "label:budget=small", "limit_usd": "0.201", "per": "total"}},
            "limits": {"max_cost_usd": 100, "timeout_s": TRIAL_TIMEOUT_S},
            "approval_grace_s": 0,
            "sandbox": sandbox,
        }

    @contextmanager
    def running(self, name: str, *, own_process: bool) -> Iterator[None]:
        env = {"TRIAL_SERVER_SECRET": SERVER_SECRET}
        with LocalBroker(self._folder / name, self._config, POLICY, own_process=own_process, env=env) as self.broker:
            yield

    def play(self, steps: Sequence[Step], **usage: Any) -> None:
        """The last step repeats. A call that offers no tools, to an agent that has some, is a side call."""
        pending = list(steps)

        def answer(asked: Asked) -> Turn:
            if self.adapter.guarantees.gated and not asked.tools:
                return says("A title")
            step = pending.pop(0) if len(pending) > 1 else pending[0]
            turn = step if isinstance(step, Turn) else calls(*self.adapter.rehearsal(*step, asked.tools))
            return replace(turn, **usage)

        self.provider.script = answer

    def submit(self, input: str = "Reply with the word OK.", **request: Any) -> str:
        reply = self.broker.client("app").post("/v1/tasks", json={"input": input, **request})
        expect(reply.is_success, f"The task was refused: {reply.text}")
        return str(reply.json()["id"])

    def task(self, task_id: str, wait_s: float = TRIAL_TIMEOUT_S) -> Json:
        return dict(self.broker.client("app").get(f"/v1/tasks/{task_id}?wait={wait_s}").json())

    def reaches(self, task_id: str, state: str) -> Json:
        """Waits until it has ended or is waiting. `state` is its stop reason, or what it waits for."""
        task = self.task(task_id)
        found = task["stop_reason"] or task["waiting_for"] or task["status"]
        expect(found == state, f"The task should have come to `{state}`, not `{found}`. {self._why(task)}")
        return task

    def _why(self, task: Json) -> str:
        """With any traceback, since this broker's log is removed with it."""
        log = self.broker.log_path.read_text() if self.broker.process else ""
        failures = [line for line in log.splitlines() if task["id"] in line and '"exception"' in line]
        traceback = json.loads(failures[-1])["exception"].splitlines()[-5:] if failures else []
        return "\n".join([task["error"] or "", *traceback])

    def items(self, path: str) -> list[Json]:
        return list(self.broker.client("admin").get(path, params={"limit": 1000}).json()["items"])

    def events(self, task_id: str, type: str) -> list[Json]:
        return [event["data"] for event in self.items(f"/v1/tasks/{task_id}/events") if event["type"] == type]

    def file(self, task_id: str, path: str) -> str | None:
        reply = self.broker.client("app").get(f"/v1/tasks/{task_id}/files/{path}")
        return reply.text if reply.is_success else None

    def post(self, path: str, **body: Any) -> None:
        reply = self.broker.client("admin").post(path, json=body)
        expect(reply.is_success, f"{path} failed: {reply.text}")

    def billed(self) -> Decimal:
        nano = (NANO_PER_INPUT * s.all_input_tokens + NANO_PER_OUTPUT * s.output_tokens for s in self.provider.served)
        return Decimal(sum(nano)) / 10**9

    def until(self, task_id: str, probe: Callable[[], T], what: str) -> T:
        while not (value := probe()):
            task = self.task(task_id, 0.05)
            going = task["status"] in ("queued", "running")
            expect(going or probe(), f"It stopped before {what}. {self._why(task)}")
        return value

    def processes(self) -> list[Path]:
        """The folders in /proc of all that the broker has started. There are none unless `SEES_PROCESSES`."""
        assert self.broker.process
        found, pending = [], [Path(f"/proc/{self.broker.process.pid}")]
        while pending:
            with suppress(OSError):
                for listing in pending.pop().glob("task/*/children"):
                    children = [Path("/proc", pid) for pid in listing.read_text().split()]
                    found += children
                    pending += children
        # Those in a container are the engine's children.
        mounting = (p for p in Path("/proc").glob("[0-9]*") if self._folder.name in read_of(p, "mountinfo"))
        return [*found, *mounting]


def read_of(process: Path, name: str) -> str:
    try:
        return (process / name).read_bytes().decode(errors="replace")
    except OSError:
        return ""


def expect_gone(processes: Sequence[Path], after: str) -> None:
    deadline = time.monotonic() + 10
    while alive := [line for process in processes if (line := read_of(process, "cmdline"))]:
        expect(time.monotonic() < deadline, f"A process outlived {after}: {alive[0][:100]!r}")
        time.sleep(0.02)

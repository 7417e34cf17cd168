"""On a million tasks: every console page against its ceiling, and every way in against a small database."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from uuid import uuid4

import httpx2

from benchmarks import sample_ledger, stage
from benchmarks.figures import Figure
from benchmarks.suites.apis import call
from broker import console
from broker.api import rest
from broker.testing import LocalBroker

Probes = dict[str, Callable[[], object]]
Times = dict[str, tuple[float, float]]

POLICY = (
    stage.POLICY
    + "p, *, submit, kind/held, ask\np, lead, read, tasks/team3, allow\np, lead, read, spend/team3, allow\n"
)
MONTH, YEAR = "first=2026-06-03&last=2026-07-02", "first=2026-01-01&last=2026-12-31"
SEARCHES = [
    "q=ticket",
    "q=no+such+words",
    "q=ticket+40",
    "status=failed",
    "label=project%3Dproject7",
    "team=team3&kind=no",
]
VIEWS = {
    "/spend": [
        *(f"{MONTH}&by={by}" for by in ("team", "principal", "label", "task")),
        f"{MONTH}&by=task&team=team3&executor=executor1",
        f"{MONTH}&by=model&tz=America/Los_Angeles",
        "first=2026-04-20&last=2026-07-02",
        YEAR,
        f"{YEAR}&by=principal",
        f"{YEAR}&by=task&team=team3&executor=executor1&model=model3",
        f"{YEAR}&by=task&principal=person7&executor=executor1",
    ],
    "/spend/table.csv": [MONTH],
    "/outcomes": [MONTH, YEAR],
    "/tasks": ["", *SEARCHES, MONTH],
    "/v1/tasks": ["", *(f"{search}&limit=20" for search in SEARCHES), "from=2026-02&to=2026-03"],
    **dict.fromkeys(("/v1/spend", "/v1/spend/tasks", "/v1/outcomes"), ("", "from=2026-06-01&to=2026-07-01")),
}
AS_TEAM_LEAD = ["/tasks", "/tasks?q=no+such+words", "/tasks?status=succeeded", f"/spend?{MONTH}"]
LEFT_OUT = (
    "/",
    "/sign-in/link",
    "/sign-in/provider",
    "/sign-in/callback",
    "/connections/{name}/connect",
    "/connections/{name}/callback",
    "/spend/export",
    "/admin/audit/export",
    "/v1/audit/export",
    "/v1/ledger/export",
    "/v1/ledger/verify",
    "/v1/tasks/{id}/archive",
    "/tasks/{id}/changes/{path:path}",
    "/sessions/{id}",
    "/v1/sessions/{id}",
    "/v1/sessions/{id}/calls",
)
"""Redirects, the full scans that the books suite times, and what the samples lack."""
SUM = re.compile(r"(/v1)?/(spend|outcomes)(?!/tasks/)")
"""These read a row for each day or month, person, kind and model with any work, which is few on the small database."""
A2A_LISTS = [
    {},
    {"status": "TASK_STATE_CANCELED"},
    {"contextId": "none"},
    {"statusTimestampAfter": "2100-01-01T00:00:00Z"},
]
COMMANDS = ["run x -f /dev/null", "tasks", "tasks show {id}", "spend", "budgets", "outcomes", "approvals", "audit"]
LOCAL_COMMANDS = ["keys list", "ledger head"]


def measure() -> Iterator[Figure]:
    sums: Times = {}
    with (
        stage.provider() as provider,
        _user(provider, 5000) as small,
        _user(provider, sample_ledger.TASKS) as large,
    ):
        for what, probes, rounds in (
            ("Console page", _User.pages, 5),
            ("REST route", _User.routes, 30),
            ("Call to another API", _User.apis, 30),
            ("Command", _User.commands, 2),
        ):
            times = _side_by_side(probes(large), probes(small), rounds)
            if probes is _User.pages:
                slowest = max(times, key=times.get)
                work = f"Slowest console page on 1.25 million tasks (`{slowest}`)"
                yield Figure(work, times[slowest][0], "ms", at_most=300)
            sums |= {name: times.pop(name) for name in list(times) if SUM.match(name)}
            yield _slows_most(what, times)
    yield _slows_most("Sum over a period", sums)


def _slows_most(what: str, times: Times) -> Figure:
    worst = max(times, key=lambda name: times[name][0] / times[name][1])
    work, (big, little) = f"{what} that slows most on 1.25 million tasks (`{worst}`)", times[worst]
    return Figure(work, big, "ms", ("on 5,000", little), 1 / 2)


def _side_by_side(large: Probes, small: Probes, rounds: int) -> Times:
    """The best time of each. They all take turns, so that a busy moment spoils only one round."""
    taken = [{name: (_ms(large[name]), _ms(small[name])) for name in large} for _ in range(rounds)]
    times = {name: (min(t[name][0] for t in taken), min(t[name][1] for t in taken)) for name in large}
    if os.getenv("BENCHMARK_DETAIL"):
        for name, (big, little) in times.items():
            print(f"{big:6.1f} / {little:6.1f} ms = {big / little:4.1f} {name}", flush=True)
    return times


def _ms(probe: Callable[[], object]) -> float:
    started = time.perf_counter()
    probe()
    return (time.perf_counter() - started) * 1000


@contextmanager
def _user(provider: str, tasks: int) -> Iterator["_User"]:
    with stage.broker(provider, POLICY, data_dir=str(sample_ledger.data_dir(tasks))) as broker:
        yield _User(broker)


class _User:
    def __init__(self, broker: LocalBroker) -> None:
        self._broker, self._admin, self._app = broker, broker.client("admin"), broker.client("app")
        self._task, self._held = (
            self._app.post("/v1/tasks?wait=60", json=stage.REFERENCE_TASK | {"kind": kind}).json()
            for kind in ("general", "held")
        )

    def pages(self) -> Probes:
        admin, lead = self._signed_in("admin"), self._signed_in("lead")
        as_lead = {f"{address} as a team's lead": partial(_get, lead, address) for address in AS_TEAM_LEAD}
        return self._views(admin, [page.path for page in console.all_pages() if page.method == "GET"]) | as_lead

    def routes(self) -> Probes:
        task = stage.REFERENCE_TASK
        return self._views(self._admin, [e.path for e in rest.endpoints() if e.method == "GET"]) | {
            "POST /v1/tasks": partial(_post, self._app, "/v1/tasks?wait=60", task, "Done."),
            "POST /v1/routes/preview": partial(_post, self._admin, "/v1/routes/preview", task, "chosen"),
        }

    def apis(self) -> Probes:
        task, task_id = stage.REFERENCE_TASK, self._task["id"]
        options = {"broker": {"files": task["files"]}}

        def mcp(tool: str, arguments: object) -> None:
            _post(self._app, "/mcp", call("tools/call", {"name": tool, "arguments": arguments}), "Done.")

        def a2a(method: str, params: object, expected: str = "Done.", by: str = "app") -> None:
            _post(self._broker.client(by), "/a2a", call(method, params), expected)

        message = {"role": "ROLE_USER", "parts": [{"text": task["input"]}], "metadata": options}
        return {
            "OpenAI create": partial(_post, self._app, "/openai/v1/responses", {"input": "x", **options}, "Done."),
            "OpenAI retrieve": partial(_get, self._app, f"/openai/v1/responses/{task_id}"),
            "OpenAI models": partial(_get, self._app, "/openai/v1/models"),
            "MCP tools/list": partial(_post, self._app, "/mcp", call("tools/list", {}), "run_task"),
            "MCP run_task": partial(mcp, "run_task", task),
            "MCP get_task": partial(mcp, "get_task", {"task_id": task_id}),
            "A2A SendMessage": lambda: a2a("SendMessage", {"message": message | {"messageId": uuid4().hex}}),
            "A2A GetTask": partial(a2a, "GetTask", {"id": task_id}),
        } | {
            f"A2A ListTasks {', '.join(filters)} as {by}": partial(
                a2a, "ListTasks", filters | {"pageSize": 20}, "pageSize", by
            )
            for filters in A2A_LISTS
            for by in ("admin", "person7")
        }

    def commands(self) -> Probes:
        def run(command: str, *more: object) -> None:
            env = {"BROKER_URL": self._broker.url, "BROKER_KEY": self._broker.key("admin")}
            words = [*command.format(id=self._task["id"]).split(), *map(str, more)]
            subprocess.run([sys.executable, "-m", "broker", *words], env=env, check=True, capture_output=True)

        local = {f"broker {line}": partial(run, line, "--config", self._broker.config_path) for line in LOCAL_COMMANDS}
        return {f"broker {line}": partial(run, line) for line in COMMANDS} | local

    def _views(self, client: httpx2.Client, paths: list[str]) -> Probes:
        return {
            f"{path}?{view}".rstrip("?"): partial(_get, client, f"{self._filled(path)}?{view}")
            for path in paths
            if path not in LEFT_OUT
            for view in VIEWS.get(path, [""])
        }

    def _filled(self, path: str) -> str:
        id = self._held["waiting"]["approval_id"] if "/approvals/" in path else self._task["id"]
        id = self._broker.client("admin").get("/v1/me").json()["key_id"] if "/keys/" in path else id
        values = {"id": id, "path": "a.txt", "seq": "3", "name": "console.css", "number": "1", "service": "slack"}
        return re.sub(r"\{(\w+)(:\w+)?\}", lambda parameter: values[parameter[1]], path)

    def _signed_in(self, principal: str) -> httpx2.Client:
        client = httpx2.Client(base_url=self._broker.url, trust_env=False, timeout=60)
        assert client.post("/sign-in", data={"key": self._broker.key(principal)}).is_redirect
        return client


def _get(client: httpx2.Client, address: str) -> None:
    client.get(address).raise_for_status()


def _post(client: httpx2.Client, address: str, body: object, expected: str) -> None:
    headers = {"Accept": "application/json, text/event-stream", "A2A-Version": "1.0"}
    if expected not in (reply := client.post(address, json=body, headers=headers).text):
        raise RuntimeError(f"{address} answered: {reply[:500]}")

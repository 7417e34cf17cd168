"""Every page of the console on a million tasks, and every GET route of the API on them against a small database."""

import os
import re
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager

import httpx2

from benchmarks import sample_ledger, stage
from benchmarks.figures import Figure
from broker import console
from broker.doors import rest
from broker.testing import LocalBroker

POLICY = (
    stage.POLICY
    + "p, *, submit, kind/held, ask\np, lead, read, tasks/team3, allow\np, lead, read, spend/team3, allow\n"
)
MONTH, YEAR = "first=2026-06-03&last=2026-07-02", "first=2026-01-01&last=2026-12-31"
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
    "/tasks": ["", "q=ticket", "q=no+such+words", "status=failed", "label=project%3Dproject7", "team=team3&kind=none"],
}
AS_TEAM_LEAD = ["/tasks", "/tasks?q=no+such+words", "/tasks?status=succeeded", f"/spend?{MONTH}"]
NOT_PAGES = ("/", "/spend/export", "/sign-in/link", "/sign-in/provider", "/sign-in/callback")
"""Redirects, and the export that the books suite times."""
FULL_SCANS = ("/v1/ledger/export", "/v1/ledger/verify")
SUMS = ("/v1/spend", "/v1/spend/tasks", "/v1/outcomes")
"""They add up a period, which holds 250 times as much work in the large database. The pages time them instead."""


def measure() -> Iterator[Figure]:
    with (
        stage.provider() as provider,
        _broker(provider, 5000) as small,
        _broker(provider, sample_ledger.TASKS) as large,
    ):
        fill_small, fill_large = _filler(small), _filler(large)
        admin, lead = _signed_in(large, "admin"), _signed_in(large, "lead")
        paths = [page.path for page in console.all_pages() if page.method == "GET" and page.path not in NOT_PAGES]
        pages = {
            f"{path}?{view}".rstrip("?"): _ms(admin, f"{fill_large(path)}?{view}", 3)
            for path in paths
            for view in VIEWS.get(path, [""])
        }
        pages |= {f"{address} as a team's lead": _ms(lead, address, 3) for address in AS_TEAM_LEAD}

        ratios = {}
        for path in (e.path for e in rest.endpoints() if e.method == "GET" and e.path not in FULL_SCANS + SUMS):
            # Turn about, so that a busy moment falls on both.
            rounds = [
                (_ms(large.client("admin"), fill_large(path), 3), _ms(small.client("admin"), fill_small(path), 3))
                for _ in range(7)
            ]
            ratios[path] = tuple(map(min, zip(*rounds, strict=True)))
    if os.getenv("BENCHMARK_DETAIL"):
        print(*(f"{ms:6.0f} ms {name}" for name, ms in pages.items()), sep="\n")
        print(*(f"{big:6.1f} / {little:.1f} ms {name}" for name, (big, little) in ratios.items()), sep="\n")
    slowest, worst = max(pages, key=pages.get), max(ratios, key=lambda path: ratios[path][0] / ratios[path][1])
    yield Figure(f"Slowest console page on 1.25 million tasks (`{slowest}`)", pages[slowest], "ms", at_most=300)
    big, little = ratios[worst]
    work = f"GET route that slows most on 1.25 million tasks, sums and full scans aside (`{worst}`)"
    yield Figure(work, big, "ms", ("on 5,000", little), 1 / 2)


@contextmanager
def _broker(provider: str, tasks: int) -> Iterator[LocalBroker]:
    with stage.broker(provider, POLICY, data_dir=str(sample_ledger.data_dir(tasks))) as broker:
        yield broker


def _signed_in(broker: LocalBroker, principal: str) -> httpx2.Client:
    client = httpx2.Client(base_url=broker.url, trust_env=False, timeout=60)
    assert client.post("/sign-in", data={"key": broker.key(principal)}).is_redirect
    return client


def _filler(broker: LocalBroker):
    app = broker.client("app")
    task, held = (app.post("/v1/tasks?wait=60", json=stage.REFERENCE_TASK | {"kind": k}).json() for k in ("a", "held"))

    def fill(path: str) -> str:
        id = held["waiting"]["approval_id"] if "/approvals/" in path else task["id"]
        values = {"id": id, "path": "a.txt", "seq": "3", "name": "console.css"}
        return re.sub(r"\{(\w+)(:\w+)?\}", lambda parameter: values[parameter[1]], path)

    return fill


def _ms(client: httpx2.Client, address: str, times: int) -> float:
    def once() -> float:
        started = time.perf_counter()
        client.get(address).raise_for_status()
        return (time.perf_counter() - started) * 1000

    return statistics.median(once() for _ in range(times))

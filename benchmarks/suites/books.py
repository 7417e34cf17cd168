"""Reports and exports over HTTP, on a ledger of 5 million rows."""

import statistics
import threading
import time
from collections.abc import Iterator

from benchmarks import sample_ledger, stage
from benchmarks.figures import Figure
from benchmarks.load import Target, resident_mb, send

MONTH = {"from": "2026-06", "to": "2026-07"}
REPORTS = {
    "A month's spend by team": ("/v1/spend", MONTH, 200),
    "A month's spend by team and model, in Berlin time": (
        "/v1/spend",
        MONTH | {"by": "team,model", "tz": "Europe/Berlin"},
        200,
    ),
    "A month's spend by label": ("/v1/spend", MONTH | {"by": "label:project"}, 200),
    "A month's spend by day and team": ("/v1/spend", MONTH | {"by": "day,team"}, 200),
    "A month's spend by day and model, in Los Angeles time": (
        "/v1/spend",
        MONTH | {"by": "day,model", "tz": "America/Los_Angeles"},
        200,
    ),
    "A year's spend by month and cost centre": ("/v1/spend", {"by": "month,cost_centre"}, None),
    "A month's costliest tasks": ("/v1/spend/tasks", MONTH, None),
    "A month's costliest tasks of one principal": ("/v1/spend/tasks", MONTH | {"principal": "person7"}, None),
    "A year's costliest tasks of one principal and model": (
        "/v1/spend/tasks",
        {"principal": "person7", "model": "model1", "kind": "kind1"},
        None,
    ),
}


def measure() -> Iterator[Figure]:
    with stage.provider() as provider, stage.broker(provider, data_dir=str(sample_ledger.data_dir())) as broker:
        admin, pid = broker.client("admin"), broker.process.pid

        def report_ms(path: str, query: dict[str, str]) -> float:
            started = time.perf_counter()
            assert admin.get(path, params=query).json()["items"]
            return (time.perf_counter() - started) * 1000

        def export(query: dict[str, str], stop: threading.Event) -> tuple[int, float]:
            lines, most_mb = 0, 0.0
            with admin.stream("GET", "/v1/ledger/export", params=query) as reply:
                for chunk in reply.iter_bytes():
                    lines, most_mb = lines + chunk.count(b"\n"), max(most_mb, resident_mb(pid))
                    if stop.is_set():
                        break
            return lines, most_mb

        for work, (path, query, most) in REPORTS.items():
            median = statistics.median(report_ms(path, query) for _ in range(5))
            yield Figure(f"{work}, 5 million rows", median, "ms", at_most=most)

        stop, before_mb, started = threading.Event(), resident_mb(pid), time.perf_counter()
        lines, most_mb = export(MONTH, stop)
        yield Figure("CSV export of a month, for each row", (time.perf_counter() - started) / lines * 10**6, "µs")
        yield Figure("CSV export of a month, memory added", max(most_mb - before_mb, 0.1), "MB", at_most=30)

        key = {"Authorization": f"Bearer {broker.key('app')}"}
        task = Target(f"{broker.url}/v1/tasks?wait=60", pid, stage.REFERENCE_TASK, b'"output":"Done."', key)
        send(task, 30, 1)
        alone = statistics.mean(send(task, 300, 1)) * 1000
        exporting = threading.Thread(target=export, args=({}, stop))
        exporting.start()
        beside = statistics.mean(send(task, 300, 1)) * 1000
        stop.set()
        exporting.join()
        yield Figure("Reference task during an export, mean latency", beside, "ms", ("with none", alone), 1 / 1.2)

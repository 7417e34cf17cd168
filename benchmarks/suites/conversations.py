"""The console's pages for work that is large: a long thread, long answers, a large upload and a wide diff."""

import base64
import os
import time
from collections.abc import Iterator

import httpx2

from benchmarks import stage
from benchmarks.figures import Figure
from broker.testing import Asked, ScriptedProvider, Turn, calls, says

SECTION = """## Region {0}

North **leads**, as `sum.py` shows. The rest follow at some distance, and little has changed since last month.

| Region | Orders |
|---|--:|
| North | {0} |

```python
def total_{0}(rows):
    return sum(int(row["sum"] * 100) for row in rows) / 100  # In cents.
```

"""
WRITE_500 = "for n in $(seq 500); do seq -f 'value = compute(\"a\", %g)  # A note.' 30 > $n.py; done"
ROUNDS = 5


def measure() -> Iterator[Figure]:
    with (
        ScriptedProvider(_script, strict=False, keep_records=False) as provider,
        stage.broker(f"{provider.url}/v1", stage.POLICY + "p, app, call, tool/shell, allow\n") as broker,
        httpx2.Client(base_url=broker.url, trust_env=False, timeout=60) as browser,
    ):

        def run(input: str, **request: object) -> str:
            task = broker.client("app").post("/v1/tasks?wait=60", json={"input": input, **request}).json()
            assert task["status"] == "succeeded", task
            return f"{task['id']}"

        thread = run("Short")
        for _ in range(49):
            thread = run("Short", follows=thread)
        upload = {"a.bin": {"base64": base64.b64encode(os.urandom(10**7)).decode()}}
        pages = {
            "a thread of 50 turns": f"/tasks/{thread}",
            "a 1 MB answer": f"/tasks/{[run('Long') for _ in range(20)][-1]}",
            "a task with a 10 MB attachment": f"/tasks/{run('Short', files=upload)}",
            "a diff of 500 files": f"/tasks/{run('Write')}/workspace",
            "the list of these, with 20 such answers": "/tasks",
        }
        browser.post("/sign-in", data={"key": broker.key("app")})
        for name, address in pages.items():
            first, *later = (_ms(browser, address) for _ in range(1 + ROUNDS))
            yield Figure(f"Console page of {name}", min(later), "ms", ("its first view", first), at_most=300)


def _script(asked: Asked) -> Turn:
    if asked.prompt == "Write":
        return says("Written.") if asked.step else calls("shell", {"command": WRITE_500})
    sections = 3600 if asked.prompt == "Long" else 8
    return says("".join(SECTION.format(asked.step * sections + number) for number in range(sections)))


def _ms(browser: httpx2.Client, address: str) -> float:
    started = time.perf_counter()
    browser.get(address).raise_for_status()
    return (time.perf_counter() - started) * 1000

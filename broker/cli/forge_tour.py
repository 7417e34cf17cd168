"""The part of `broker demo` in which an issue on a real Gitea becomes a pull request."""

import time
from collections.abc import Callable
from typing import Any

from broker.cli.following import describe_ending
from broker.cli.output import print_table, say
from broker.demo import company
from broker.errors import SetupError
from broker.testing import LocalBroker
from broker.testing.gitea import LocalGitea, Repository

TIMEOUT_S = 600


def show_pull_request(broker: LocalBroker, gitea: LocalGitea) -> None:
    issue, client = company.ISSUE, broker.client(company.ISSUE.principal)
    repo = Repository(gitea, "shop", issue.request["files"])
    repo.send_events_to(f"{broker.url}/hooks/code")
    repo.call("ana", "POST", "/issues", title=issue.request["input"])
    proof = client.put("/v1/links/code", json={"name": "ana"}).json()["proof"]
    repo.call("ana", "POST", "/issues/1/comments", body=proof)
    _until(lambda: repo.comments(1))
    label = repo.call("ana", "POST", "/labels", name="agent", color="#00aabb")
    repo.call("ana", "POST", "/issues/1/labels", labels=[label["id"]])
    say(f"  ana has linked her account, and labels the issue: {issue.request['input']}", "dim")

    def task() -> Any:
        return next(iter(client.get("/v1/tasks?kind=issue").json()["items"]), {})

    _until(lambda: task().get("ended_at"))
    say(f"  {describe_ending(task())}")
    if not task()["pull_request"]:
        return
    say(f"  Pull request: {task()['pull_request']['url']}", "green")
    _until(lambda: repo.get("/pulls/2")["mergeable"])
    repo.call("ben", "POST", "/pulls/2/merge", Do="merge")
    _until(lambda: task()["pull_request"]["state"] == "merged")
    say("  ben merges it, and the books know", "dim")
    rows = broker.client("finance").get("/v1/outcomes?by=team,executor,model&kind=issue").json()["items"]
    print_table(rows, ("team", "executor", "model", "merged", "cost_per_merged_usd"))


def _until(has_happened: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while not has_happened():
        if time.monotonic() > deadline:
            raise SetupError("The demo's Gitea and broker have not heard from each other.")
        time.sleep(0.1)

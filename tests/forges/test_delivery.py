"""A checked change becomes a pull request, on a real Gitea."""

import asyncio
import json
import os
import subprocess
import sys
import threading
from decimal import Decimal

import pytest
from typer.testing import CliRunner

from broker.cli import build
from broker.forges.gitea import Gitea
from broker.integrations import forge_polling
from broker.tasks.delivery import Delivery
from tests.support import ended, eventually, items, ledger, sql, submit, total

FIX = "Fix the VAT, which closes #7.\n$ sed -i s/1.91/1.19/ price.py"
CHECKS = [{"command": "grep -q 1.19 price.py"}]


def deliver(broker, repo, text=FIX, **request):
    return submit(
        broker, text, **{"workspace": {"git": repo.url}, "deliver": "pull_request", "checks": CHECKS} | request
    )


def refusal(broker, **request):
    reply = broker.client("app").post("/v1/tasks", json={"input": "x", "deliver": "pull_request"} | request)
    return reply.status_code, reply.json()["code"]


def approve(broker, task, decision="approve"):
    path = f"/v1/approvals/{task['waiting']['approval_id']}"
    return broker.client("lead").post(path, json={"decision": decision}).raise_for_status().json()


def ask_the_forge(broker):
    sql(broker, "UPDATE pull_requests SET ask_ms = 0")
    broker.run(forge_polling.ask_about_pulls(broker.services))


def test_the_checked_change_is_in_the_pull_request_and_its_merge_is_in_the_books(with_forge, repo):
    broker = with_forge()
    work = "; rm notes.txt; mkdir build; touch build/x; printf 'a\\r\\n' > a.bat; ln -s price.py link; cp /bin/true ü"
    task = ended(broker, deliver(broker, repo, FIX + work))
    [pull] = repo.pulls()
    assert (task["outcome"], task["pull_request"]) == ("verified", {"url": pull["html_url"], "state": "open"})
    assert (pull["title"], pull["draft"], pull["base"]["ref"]) == ("Fix the VAT, which closes # 7.", False, "main")
    for part in ("````text\nDone. Closes #99", "Passed: `grep -q 1.19 price.py`", "by `app`", task["cost_usd"]):
        assert part in pull["body"]
    assert f"https://broker.example/tasks/{task['id']}" in pull["body"]
    head = pull["head"]["sha"]
    assert f"run by the broker on {head}:" in pull["body"] and repo.comments(1) == []
    modes = {each["path"]: each["mode"] for each in repo.get(f"/git/trees/{head}?recursive=1")["tree"]}
    assert (modes["link"], modes["ü"], modes.keys() & {"notes.txt", "build"}) == ("120000", "100755", set())
    assert (repo.read("price.py", head), repo.read("a.bat", head)) == ("VAT = 1.19\n", "a\n")

    failed = deliver(broker, repo, "Break it.\n$ echo > price.py", repairs=0)
    assert (failed["outcome"], failed["pull_request"], len(repo.get("/branches"))) == ("rejected", None, 2)
    submit(broker, "No pull request is asked for.")
    eventually(lambda: repo.get("/pulls/1")["mergeable"])
    repo.call("ana", "POST", "/pulls/1/merge", Do="merge")
    for _ in range(2):
        ask_the_forge(broker)
    assert ended(broker, task)["pull_request"]["state"] == "merged"
    assert [row["outcome"] for row in ledger(broker, "outcome", task=task["id"])] == ["verified", "merged"]
    [row] = items(broker.client("finance"), "/v1/outcomes", by="team,executor,model")
    assert (row["attempts"], row["pull_requests"], row["merged"], row["closed"]) == (3, 1, 1, 0)
    assert Decimal(row["cost_per_merged_usd"]) == total([task, failed])
    assert refusal(broker, follows=task["id"]) == (409, "pull_request_ended")


def test_unchecked_work_is_a_draft_and_no_change_is_no_pull_request(with_forge, repo):
    broker = with_forge()
    assert deliver(broker, repo, "Look.\n$ true", checks=[])["pull_request"] is None
    ended(broker, deliver(broker, repo, checks=[]))
    [pull] = repo.pulls()
    assert pull["draft"] and "No check was run" in pull["body"] and repo.comments(1) == []


def test_a_follow_up_without_checks_does_not_pass_for_checked(with_forge, repo):
    broker = with_forge()
    ended(broker, submit(broker, "$ touch more", follows=ended(broker, deliver(broker, repo))["id"], checks=[]))
    [told] = repo.comments(1)
    assert f"No check was run on {repo.head(repo.pulls()[0]['head']['ref'])}" in told


def test_the_pull_request_lists_the_checks_that_the_repository_states(with_forge, repo):
    repo.commit("ana", "main", {".harness-broker.yaml": "checks: [{command: test -f price.py}]"})
    broker = with_forge(environments={"own": {"from_repository": True}})
    ended(broker, deliver(broker, repo, workspace={"git": repo.url, "environment": "own"}))
    assert "- Passed: `grep -q 1.19 price.py`\n- Passed: `test -f price.py`" in repo.pulls()[0]["body"]


def test_what_could_never_be_delivered_is_refused_before_it_is_paid_for(with_forge, repo, gitea, provider):
    broker = with_forge("p, *, deliver, repo/owner/closed, deny\n")
    assert refusal(broker) == refusal(broker, workspace={"git": "https://else.example/a/b"}) == (422, "no_forge")
    assert refusal(broker, workspace={"git": f"{gitea.url}/owner/Closed.git"}) == (403, "policy_denied")
    assert refusal(broker, workspace={"git": repo.url}, files={"a": ""}) == (422, "invalid_request")
    assert refusal(with_forge(forge={"for": ["team:else"]}), workspace={"git": repo.url}) == (403, "policy_denied")
    assert provider.asked == []


@pytest.mark.parametrize(
    ("rule", "work"),
    [("p, *, deliver, repo/*, ask\n", ""), ("", "; mkdir -p .Gitea/workflows; touch .Gitea/workflows/ci.yml")],
)
def test_policy_can_ask_and_a_change_to_ci_always_does(with_forge, repo, rule, work):
    broker = with_forge(rule)
    refused, task = (deliver(broker, repo, FIX + work) for _ in range(2))
    assert (task["waiting_for"], len(repo.get("/branches"))) == ("approval", 1)
    assert "price.py" in approve(broker, refused, "deny")["args"]["files"]
    approve(broker, task)
    assert (ended(broker, refused)["stop_reason"], ended(broker, refused)["outcome"]) == ("denied", None)
    assert ended(broker, task)["pull_request"]["url"] == repo.pulls()[0]["html_url"]
    assert len(repo.get("/branches")) == 2


def test_a_rule_can_read_the_files(with_forge, repo):
    broker = with_forge("p, *, deliver, *, deny, \"'notes.txt' in args.files\"\n")
    assert ended(broker, deliver(broker, repo))["status"] == "succeeded"
    assert deliver(broker, repo, FIX + " notes.txt; echo two > notes.txt")["stop_reason"] == "denied"


def test_a_follow_up_adds_a_commit_and_works_on_from_a_persons(with_forge, repo):
    broker = with_forge()
    first = ended(broker, deliver(broker, repo))
    branch = repo.pulls()[0]["head"]["ref"]
    failed = submit(broker, "$ echo a > a; echo > price.py", follows=first["id"], repairs=0)
    second = submit(broker, "$ echo 'VAT = 1.19 # de' > price.py", follows=failed["id"])
    assert (failed["outcome"], second["pull_request"]) == ("rejected", first["pull_request"])
    assert (repo.read("a", branch), repo.read("price.py", branch)) == ("a\n", "VAT = 1.19 # de\n")
    theirs = repo.commit("ana", branch, {"notes.txt": "one\nana\n"})
    third = submit(broker, "$ echo agent >> notes.txt", follows=second["id"])
    assert (third["outcome"], repo.read("notes.txt", branch)) == ("verified", "one\nana\nagent\n")
    assert repo.get(f"/git/commits/{repo.head(branch)}")["parents"][0]["sha"] == theirs
    assert len(repo.pulls()) == 1


@pytest.mark.parametrize(("path", "status"), [("notes.txt", "succeeded"), ("price.py", "failed")])
def test_a_commit_that_a_person_pushes_meanwhile_is_never_overwritten(with_forge, repo, path, status):
    broker = with_forge("p, *, deliver, *, ask, \"'more' in args.files\"\n")
    first = ended(broker, deliver(broker, repo))
    branch = repo.pulls()[0]["head"]["ref"]
    task = submit(broker, "$ touch more; echo '# more' >> price.py", follows=first["id"])
    repo.commit("ana", branch, {path: "ana 1.19\n"})
    approve(broker, task)
    assert (ended(broker, task)["status"], repo.read(path, branch)) == (status, "ana 1.19\n")
    if status == "failed":
        assert "price.py on the branch" in ended(broker, task)["error"]
    else:
        assert "# more" in repo.read("price.py", branch)
        task, [told] = ended(broker, task), repo.comments(1)
        assert f"No check was run on {repo.head(branch)}" in told and repo.head(branch) in task["next_steps"][-1]
        assert [task["outcome"], *(row["outcome"] for row in ledger(broker, "outcome", task=task["id"]))] == [
            "unverified"
        ] * 2


@pytest.mark.parametrize("owner,step", [(Gitea, "open_pull"), (Delivery, "_pull")])
def test_a_crash_before_or_after_the_pull_request_neither_loses_nor_repeats_it(
    with_forge, repo, monkeypatch, owner, step
):
    broker, reached, real = with_forge("p, *, deliver, *, ask\n", drain_s=0), threading.Event(), getattr(owner, step)

    async def stop_here(*arguments, **options):
        if owner is Delivery:
            await real(*arguments, **options)
        reached.set()
        await asyncio.Event().wait()

    with monkeypatch.context() as patched:
        patched.setattr(owner, step, stop_here)
        approve(broker, task := deliver(broker, repo))
        assert reached.wait(60)
        broker.stop()
    pushed = repo.head(f"broker/{task['id'].removeprefix('task_')}")
    broker.start()
    assert ended(broker, task)["status"] == "succeeded"
    assert [(pull["head"]["sha"], pull["html_url"]) for pull in repo.pulls()] == [
        (pushed, ended(broker, task)["pull_request"]["url"])
    ]


def test_it_waits_for_a_forge_that_is_down(with_forge, repo, gitea):
    broker = with_forge("p, *, deliver, *, ask\n")
    task = deliver(broker, repo)
    gitea.stop()
    try:
        approve(broker, task)
        eventually(lambda: broker.client("app").get(f"/v1/tasks/{task['id']}").json()["waiting_for"] == "forge")
    finally:
        gitea.start()
    assert ended(broker, task)["pull_request"]["state"] == "open"


def test_a_closed_pull_request_teaches_routing_and_reopening_takes_that_back(with_forge, repo, tmp_path):
    (playbooks := tmp_path / "broker0/config/playbooks").mkdir(parents=True)
    (playbooks / "fix.md").write_text("---\nchecks: [{command: 'true'}]\n---\nFix it.")
    broker = with_forge()
    ended(broker, deliver(broker, repo, kind="fix", checks=[]))
    for state, successes, closed in (("closed", 0, 1), ("open", 1, 0)):
        repo.call("ana", "PATCH", "/pulls/1", state=state)
        ask_the_forge(broker)
        assert sql(broker, "SELECT attempts, successes FROM track_records") == [{"attempts": 1, "successes": successes}]
        assert items(broker.client("finance"), "/v1/outcomes")[0]["closed"] == closed


def test_run_with_pr_takes_only_a_clean_pushed_commit(with_forge, repo, gitea, tmp_path):
    broker, clone = with_forge(), tmp_path / "clone"
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "BROKER_URL": broker.url, "BROKER_KEY": broker.key("app")}

    def run(*command):
        return subprocess.run(
            command, cwd=clone if clone.exists() else tmp_path, env=env, capture_output=True, text=True
        )

    def broker_run():
        return run(sys.executable, "-m", "broker", "run", FIX, "--pr", "--check", "true")

    run("git", "clone", repo.url.replace("://", f"://ana:{gitea.tokens['ana']}@"), "clone")
    run("git", "switch", "-c", "topic/vat")
    (clone / "new").write_text("new")
    assert "Commit and push" in broker_run().stderr
    run("git", "add", ".")
    run("git", "-c", "user.name=ana", "-c", "user.email=ana@example.com", "commit", "-m", "New")
    assert "Push, or pull" in broker_run().stderr
    run("git", "push", "origin", "HEAD")
    done = broker_run()
    [pull] = repo.pulls()
    assert (done.returncode, pull["base"]["ref"]) == (0, "topic/vat") and pull["html_url"] in done.stderr


def test_a_replay_pushes_nothing(with_forge, repo):
    broker = with_forge()
    task = ended(broker, deliver(broker, repo))
    line, env = ["replay", task["id"], "--executor", task["executor"], "--json"], {"BROKER_KEY": broker.key("app")}
    again = json.loads(CliRunner().invoke(build(), line, env=env | {"BROKER_URL": broker.url}).stdout)
    assert (again["outcome"], again["pull_request"]) == ("verified", None)
    assert (len(repo.pulls()), len(repo.get("/branches"))) == (1, 2)


def test_a_binary_file_goes_beside_a_repository(with_forge, repo):
    broker, files = with_forge(), {"logo.png": {"base64": "AP8="}}
    checks = [{"command": "od -An -tx1 logo.png && test -f price.py"}]
    task = ended(broker, submit(broker, FIX, workspace={"git": repo.url}, files=files, checks=checks))
    assert (task["changed_files"], task["checks"][0]["output"].strip()) == (["price.py"], "00 ff")

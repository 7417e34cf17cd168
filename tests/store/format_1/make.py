"""Made the files beside it. Run it with the Python of a checkout of 98d7435, and an empty PostgreSQL database:

    python -P make.py postgresql://…

It gives a broker work in every state, kills it, and keeps its data. The test serves that data with the same config,
policy and model, so this file uses only the documented names of `broker.testing`.
"""

import gzip
import json
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

from broker.testing import LocalBroker, ScriptedProvider, calls, says

HERE = Path(__file__).parent
POLICY = """\
p, team:support, submit, kind/*, allow
p, team:support, run, executor/*, allow
p, team:support, call, *, allow
p, *, submit, kind/risky, ask
p, *, call, tool/write_file, ask, args.path == 'guarded.txt'
p, role:admin, *, *, allow
g, app, team:support
g, admin, role:admin
"""
# What the model does for each input, before it answers with the input in capitals.
STEPS = {
    "Edit the notes": [calls("edit_file", {"path": "notes.txt", "old": "draft", "new": "geprüft"})],
    "Add a summary": [calls("write_file", {"path": "summary.txt", "content": "short"})],
    "Share the work": [calls("run_tasks", {"tasks": [{"input": "First half"}, {"input": "Second half"}]})],
    "Keep a fact": [calls("remember", {"text": "Refunds take 5 days.", "reason": "It was asked twice."})],
    "Write the guarded file": [calls("write_file", {"path": "guarded.txt", "content": "approved"})],
    "Ask the colour": [calls("ask_user", {"question": "Which colour?"})],
    "Ask and be cancelled": [calls("ask_user", {"question": "Why?"})],
    "Hand on a question": [calls("run_tasks", {"tasks": [{"input": "Ask the size"}]})],
    "Ask the size": [calls("ask_user", {"question": "Which size?"})],
    "Spend the budget": [calls("search_files", {"text": "x"}, input_tokens=100_000)],
    "Stall in a call": [calls("edit_file", {"path": "log", "old": "|", "new": "x|"})],
}


def config(provider, hook_url):
    model = {"provider": "scripted", "price": {"input": 1, "output": 5}}
    hook = {"url": hook_url, "format": "slack", "topics": ["approval.requested"]}
    return {
        "providers": {"scripted": provider.config("openai-chat")},
        "models": {"fast": model | {"name": "worker"}, "judge": model | {"name": "judge"}},
        "executors": {"loop": {"adapter": "loop", "model": "fast"}},
        "checks": {"grader": "judge"},
        "budgets": {"tight": {"for": "label:project=tight", "limit_usd": 0.05, "per": "total"}},
        "notifications": {"leads": hook},
        "max_running_tasks": 2,
    }


def model(asked, stall=None):
    if asked.model == "judge":
        return says("VERDICT: PASS", wait_for=stall)
    prompt = asked.prompt.splitlines()[-1]
    # A follow-up's conversation starts with the two turns of the task that it follows.
    steps = STEPS.get(prompt, [])[asked.step - 2 * (prompt == "Add a summary") :]
    return steps[0] if steps else says(prompt.upper(), wait_for=stall if prompt == "Stall in a call" else None)


def until(probe):
    while not (value := probe()):
        time.sleep(0.05)
    return value


def work(broker, provider):
    """Returns the tasks' ids by name."""
    app, admin, ids = broker.client("app"), broker.client("admin"), {}

    def submit(name, input, state, **request):
        reply = app.post("/v1/tasks", json={"input": input, **request}, headers={"Idempotency-Key": name})
        ids[name] = reply.raise_for_status().json()["id"]
        until(lambda: state in map(app.get(f"/v1/tasks/{ids[name]}").json().get, ("status", "waiting_for")))

    admin.post("/v1/budgets/tight/top-ups", json={"amount_usd": "0.05", "reason": "Launch"}).raise_for_status()
    notes = {"files": {"notes.txt": "draft\n"}, "checks": [{"file_exists": "notes.txt"}]}
    submit("edited", "Edit the notes", "succeeded", labels={"customer": "42", "city": 'Köln "Süd"'}, **notes)
    submit("follow_up", "Add a summary", "succeeded", follows=ids["edited"])
    submit("parent", "Share the work", "succeeded")
    submit("remembered", "Keep a fact", "succeeded")
    submit("rejected", "Miss the point", "failed", checks=[{"contains": "bullseye"}], repairs=0)
    submit("erased", "Forget me", "succeeded", labels={"customer": "7"})
    submit("cancelled", "Ask and be cancelled", "input")
    app.post(f"/v1/tasks/{ids['cancelled']}/cancel").raise_for_status()
    app.post(f"/v1/tasks/{ids['edited']}/feedback", json={"accepted": True, "comment": "Good."}).raise_for_status()
    admin.post("/v1/erasures", json={"task": ids["erased"]}).raise_for_status()
    revoked = admin.post("/v1/keys", json={"principal": "app"}).json()
    admin.post(f"/v1/keys/{revoked['id']}/revoke").raise_for_status()

    submit("call_approval", "Write the guarded file", "approval")
    submit("submission_approval", "Take a risk", "approval", kind="risky")
    submit("input", "Ask the colour", "input")
    submit("children", "Hand on a question", "tasks")
    ids["child"] = until(lambda: app.get(f"/v1/tasks?parent={ids['children']}&status=waiting").json()["items"])[0]["id"]
    submit("budget", "Spend the budget", "budget", labels={"project": "tight"})
    submit("in_call", "Stall in a call", "running", files={"log": "|"})
    submit("in_checks", "Be judged", "running", checks=[{"rubric": "It is loud."}])
    until(lambda: any(asked.model == "judge" for asked in provider.asked))
    until(lambda: any(asked.prompt == "Stall in a call" and asked.step for asked in provider.asked))
    submit("queued", "Wait for a slot", "queued")
    return ids


def replies(broker, ids):
    """What the release answers on each path."""
    paths = ["/v1/tasks", "/v1/ledger", "/v1/ledger/head", "/v1/keys", "/v1/budgets", "/v1/approvals"]
    paths += [f"/v1/tasks/{ids[name]}/changes" for name in ("edited", "follow_up")]
    found = {path: broker.client("admin").get(path).raise_for_status().json() for path in paths}
    return found | {"/v1/memories": broker.client("app").get("/v1/memories").json()}


def dump(path):
    with closing(sqlite3.connect(path)) as db:
        return "\n".join(db.iterdump()) + "\n"


def main(folder, database):
    def command(*arguments):
        subprocess.run([sys.executable, "-m", "broker", *arguments, "--config", broker.config_path], check=True)

    with ScriptedProvider(lambda asked: model(asked, stall=threading.Event())) as provider:
        sections = config(provider, f"{provider.url}/not-found") | {"data_dir": str(folder / "data")}
        with LocalBroker(folder, sections, POLICY, own_process=True) as broker:
            ids = work(broker, provider)
            keys = {name: broker.key(name) for name in ("app", "admin")}
            facts = {"ids": ids, "keys": keys, "replies": replies(broker, ids), "at_ms": time.time_ns() // 10**6}
            broker.kill()
    (HERE / "facts.json").write_text(json.dumps(facts, ensure_ascii=False) + "\n")

    # A backup is the same database and a tar of the data folder's files, so one copy of each serves for both.
    command("backup", folder / "backup")
    assert sorted(dump(folder / "backup/broker.db").split("\n")) == sorted(dump(folder / "data/broker.db").split("\n"))
    (HERE / "sqlite.sql").write_text(dump(folder / "data/broker.db"))
    with (folder / "backup/files.tar").open("rb") as tar, gzip.GzipFile(HERE / "files.tar.gz", "wb", mtime=0) as packed:
        shutil.copyfileobj(tar, packed)

    broker.config_path.write_text(json.dumps(sections | {"database": database}))
    command("move-to-postgres")
    text = subprocess.check_output(["pg_dump", "--inserts", "--no-owner", database], text=True)
    # Comments, and commands that only psql knows.
    (HERE / "postgresql.sql").write_text(re.sub(r"(?m)^(--.*|\\.*|)\n", "", text))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), sys.argv[1])

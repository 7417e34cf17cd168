"""The outcomes report, feedback, replay and evals."""

import json
import signal
import subprocess
import sys
import threading
from datetime import datetime
from itertools import combinations
from xml.etree import ElementTree

import pytest

from broker.testing import Turn, calls, says
from broker.util import clock
from tests.cli.test_cli import broker_command
from tests.support import PRICE, eventually, items, submit


@pytest.fixture
def broker(start, provider):
    provider.script = lambda asked: says(asked.model) if asked.step else calls("read_file", {"path": "a"})
    return start(
        models={name: {"provider": "scripted", "price": PRICE} for name in ("weak", "strong")},
        executors={name: {"adapter": "loop", "model": name} for name in ("weak", "strong")},
    )


@pytest.fixture
def command(broker, tmp_path):
    env = {"BROKER_URL": broker.url, "BROKER_KEY": broker.key("app")}
    return lambda *args: broker_command(*args, cwd=tmp_path, env=env)


def test_cost_per_success_includes_failed_attempts_and_feedback_stands_beside_it(broker):
    task = submit(broker, checks=[{"contains": "strong"}], repairs=0)
    submit(broker)
    for feedback in ({"accepted": True}, {"accepted": False, "label": "wrong_tone"}):
        task = broker.client("app").post(f"/v1/tasks/{task['id']}/feedback", json=feedback).json()
    assert (task["outcome"], task["feedback"]) == ("verified", {"accepted": False, "label": "wrong_tone", "by": "app"})
    assert broker.client("other").post(f"/v1/tasks/{task['id']}/feedback", json=feedback).status_code == 404

    columns = ("model", "attempts", "success_rate", "cost_per_success_usd", "failed_cost_usd", "feedback_refused")
    rows = items(broker.client("finance"), "/v1/outcomes", by="team,model")
    assert [tuple(row[name] for name in columns) for row in rows] == [
        ("strong", 1, 1, "0.0004", "0.00", 1),
        ("weak", 2, 0.5, "0.0008", "0.0004", 0),
    ]
    assert rows[0]["feedback_accepted"] == 0
    assert items(broker.client("other"), "/v1/outcomes") == []


def test_an_estimate_shows_in_the_report_under_its_own_attempt_and_in_an_eval(broker, provider, command, tmp_path):
    uncounted = Turn(recorded='{"choices": [{"message": {"content": "weak"}, "finish_reason": "stop"}]}')
    provider.script = lambda asked: uncounted if asked.model == "weak" else says("strong")
    task = submit(broker, checks=[{"contains": "strong"}], repairs=0)
    rows = items(broker.client("finance"), "/v1/outcomes", by="executor")
    assert [row["estimated_usd"] for row in rows] == ["0.00", task["estimated_usd"]] and float(task["estimated_usd"])
    assert command("outcomes").stdout.split()[-2:] == [task["estimated_usd"]] * 2
    assert command("replay", task["id"]).stdout.count(f"${task['estimated_usd']} (estimated)") == 1

    (tmp_path / "suite.yaml").write_text("{executors: [strong, weak], cases: [{name: a, task: {input: b}}]}")
    strong, weak = json.loads(command("eval", "suite.yaml", "--json").stdout)["comparison"]
    assert float(strong["estimated_usd"]) == 0 < float(weak["estimated_usd"]) == float(weak["cost_usd"])


def test_replay_shows_exact_steps_and_reruns_for_nothing(broker, provider, command):
    task = submit(broker, files={"a": "text"})
    steps = json.loads(command("replay", task["id"], "--json").stdout)
    assert [step["type"] for step in steps] == ["model", "tool", "model"]
    for step, asked in zip(steps[::2], provider.asked, strict=True):
        assert step["request"] | {"model": step["name"], "max_tokens": step["output_cap"]} == asked.body
    assert command("replay", task["id"], "--rerun").returncode == 0

    def difference():
        return broker.client("app").post(f"/v1/tasks/{task['id']}/rerun").json()["difference"]

    broker.policy_path.write_text(
        broker.policy_path.read_text() + "p, *, call, tool/read_file, deny, args.path == 'a'\n"
    )
    assert eventually(difference)["place"] == "policy for tool/read_file"
    broker.config_path.write_text(
        json.dumps(json.loads(broker.config_path.read_text()) | {"instructions": {"system": "Hm."}})
    )
    eventually(lambda: difference()["place"] == "request.messages[0].content")
    assert len(provider.asked) == 2
    assert command("replay", task["id"], "--model", "strong").stdout == "strong\n"


def test_a_real_task_becomes_a_case_and_only_a_regression_fails(broker, provider, command, tmp_path):
    task = submit(broker, files={"a": "text"}, checks=[{"contains": "strong"}], repairs=0)
    assert command("case", task["id"], "suite.yaml", "--name", "<reads>").returncode == 0
    both = ("eval", "suite.yaml", "--executor", "weak", "--executor", "strong")

    first = command(*both, "--save", "base.json", "--junit", "junit.xml")
    assert first.returncode == 1
    assert [line.split()[:3] for line in first.stdout.splitlines()[1:]] == [
        ["strong", "1/1", "100%"],
        ["weak", "0/1", "0%"],
    ]
    assert "21% to 100%" in first.stdout
    suites = ElementTree.parse(tmp_path / "junit.xml").getroot()
    assert [(suite.get("failures"), suite[0].get("name")) for suite in suites] == [("0", "<reads>"), ("1", "<reads>")]
    assert command(*both, "--baseline", "base.json").returncode == 0

    provider.script = lambda asked: says(asked.model)
    worse = command(*both, "--baseline", "base.json")
    assert (worse.returncode, "(strong): 0/1, down from 1/1: read_file was not called" in worse.stderr) == (1, True)


def test_any_span_of_days_sums_exactly_its_own_attempts(broker, monkeypatch):
    days = ["2026-01-31", "2026-02-02", "2026-02-15", "2026-03-01", "2026-03-30"]
    for day in days:
        monkeypatch.setattr(clock, "now_ms", lambda day=day: clock.to_ms(datetime.fromisoformat(f"{day}T12:00Z")))
        submit(broker, kind=day)
    for start, end in combinations(
        sorted([*days, "0001-01-01", "2026-02-01", "2026-02-03", "2026-04-01", "9999-12-31"]), 2
    ):
        rows = items(broker.client("app"), "/v1/outcomes", by="kind", **{"from": start, "to": end})
        assert [(row["kind"], row["attempts"]) for row in rows] == [(day, 1) for day in days if start <= day < end]
    assert broker.client("app").get("/v1/outcomes?from=2026-02-02&to=2026-02-02").status_code == 422


def test_an_interrupted_eval_cancels_its_tasks(broker, provider, tmp_path):
    provider.script = [says("late", wait_for=(go := threading.Event()))]
    (suite := tmp_path / "suite.yaml").write_text("repeats: 9\ncases: [{name: slow, task: {input: x}}]")
    env = {"BROKER_URL": broker.url, "BROKER_KEY": broker.key("app")}
    with subprocess.Popen([sys.executable, "-m", "broker", "eval", suite, "--parallel", "2"], env=env) as running:
        eventually(lambda: len(provider.asked) == 2)
        running.send_signal(signal.SIGINT)
        try:
            assert running.wait(60) == 130
        finally:
            go.set()
    assert [task["status"] for task in items(broker.client("app"), "/v1/tasks")] == ["cancelled"] * 2


def test_a_page_of_steps_ends_at_its_size_limit(broker, monkeypatch):
    monkeypatch.setattr("broker.services.replays.MAX_PAGE_BYTES", 200)
    app, steps = broker.client("app"), f"/v1/tasks/{submit(broker)['id']}/steps"
    assert len(app.get(steps).json()["items"]) == 1
    assert [step["type"] for step in items(app, steps)] == ["model", "tool", "model"]

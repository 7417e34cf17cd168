"""`triggers:`, and the Action for CI."""

import hashlib
import hmac
import json
import os
import subprocess
from datetime import UTC, datetime

import httpx2
import pytest
from ruamel.yaml import YAML
from standardwebhooks import Webhook

from broker.errors import SetupError
from broker.testing import says
from tests.support import ROOT, ended, eventually, items

SECRET = "whsec_bWFkZS11cC13ZWJob29rLXNlY3JldA=="
TRIGGER = {
    "secret": SECRET,
    "principal": "app",
    "when": "event.level == 'error'",
    "task": {"kind": "triage"},
    "input": "'Explain: ' + event.message",
}


def standard(text, id="1"):
    now = datetime.now(UTC)
    signature = Webhook(SECRET).sign(id, now, text)
    return {"webhook-id": id, "webhook-timestamp": str(int(now.timestamp())), "webhook-signature": signature}


def in_header(text, id=""):
    return {"Sentry-Hook-Signature": hmac.new(SECRET.encode(), text.encode(), hashlib.sha256).hexdigest()}


@pytest.mark.parametrize(
    ("sign", "settings"), [(standard, {}), (in_header, {"signature_header": "Sentry-Hook-Signature"})]
)
def test_a_signed_event_that_meets_the_condition_starts_one_task(start, provider, sign, settings):
    broker = start(triggers={"alerts": TRIGGER | settings})

    def send(event, signed=None):
        text = json.dumps(event)
        return httpx2.post(f"{broker.url}/hooks/alerts", content=text, headers=sign(signed or text), trust_env=False)

    event = {"level": "error", "message": "The disk is full."}
    sent = [send(event, "{}"), send({"level": "info"}), send({}), send({"level": "error"}), send(event), send(event)]
    assert [reply.json().get("accepted", reply.status_code) for reply in sent] == [401, False, False, 422, True, False]
    [task] = eventually(lambda: items(broker.client("app"), "/v1/tasks"))
    assert (ended(broker, task)["kind"], task["data"]) == ("triage", ["untrusted"])
    assert provider.asked[0].prompt == "Explain: The disk is full."


def test_a_mistake_in_a_condition_is_named_at_start(start):
    with pytest.raises(SetupError, match=r"triggers\.alerts\.when: 'level' is not known"):
        start(triggers={"alerts": TRIGGER | {"when": "level == 'error'"}})


@pytest.mark.parametrize(("contains", "code"), [("$(echo", 0), ("never", 1)])
def test_the_action_runs_a_task_and_ends_as_it_does(broker, provider, tmp_path, contains, code):
    provider.script = lambda asked: says(f"::error::{asked.prompt}\nEOF")
    action = YAML(typ="safe").load(ROOT / "deploy/github-action/action.yml")
    given = {name: each.get("default", "") for name, each in action["inputs"].items()}
    given |= {"url": broker.url, "key": broker.key("app"), "input": '"$(echo 1)', "repository": "", "deliver": "none"}
    given["request"] = json.dumps({"checks": [{"contains": contains}], "repairs": 0})
    [step] = action["runs"]["steps"]
    env = {name: given[value.strip("${} ").removeprefix("inputs.")] for name, value in step["env"].items()}
    env |= {"PATH": os.environ["PATH"], "GITHUB_OUTPUT": str(tmp_path / "out"), "GITHUB_RUN_ID": "7"}
    done = subprocess.run(["bash", "-eo", "pipefail", "-c", step["run"]], env=env, capture_output=True, text=True)
    [task] = items(broker.client("app"), "/v1/tasks")
    assert (done.returncode, "::error::" in done.stdout) == (code, False), done.stderr
    outputs = dict(line.split("=", 1) for line in (tmp_path / "out").read_text().splitlines())
    assert (outputs["id"], json.loads(outputs["task"])["output"]) == (task["id"], '::error::"$(echo 1)\nEOF')
    assert outputs.keys() == action["outputs"].keys()

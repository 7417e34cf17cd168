"""Every adapter that runs here, against what it claims. The CLI agents are the real ones."""

import json
import re
import subprocess
import sys

import pytest

from broker.routing.executors import adapter_class
from broker.testing.conformance import assert_conforms, examine
from tests.support import ROOT, agents, assert_nothing_held, need, need_sandbox, submit

GATED = {
    *("answers", "takes a long input", "is gated", "has the broker's tools", "ignores the workspace's config"),
    *("waits for approval across a restart", "dies with the broker", "resumes", "goes on after a budget wait"),
    *("stops at its limit", "is metered", "cancels", "leaks nothing", "does nothing without the gate"),
}
METERED = {"answers", "needs delegate", "is metered", "cancels", "leaks nothing"}


@pytest.fixture(autouse=True)
def sandbox():
    need_sandbox()


@pytest.mark.parametrize(
    ("adapter", "model"),
    [
        ("loop", "scripted-1"),
        ("claude-code", "claude-haiku-4-5"),
        ("codex", "gpt-5.5"),
        pytest.param("codex", "gpt-6.3-astra", id="codex-in-code-mode"),
        ("gemini-cli", "gemini-2.5-pro"),
        ("opencode", "scripted-1"),
        ("pi", "scripted-1"),
    ],
)
def test_gated_adapters(adapter, model):
    need(adapter_class(adapter)().problem())
    steering = {"is steerable"} if adapter == "loop" else set()
    assert set(assert_conforms({"adapter": adapter, "model": "fast"}, model=model)) == GATED | steering


def test_the_acp_adapter():
    assert set(assert_conforms(agents.ACP)) == METERED


def test_doctor_runs_the_suite_on_the_command_adapter(start):
    one_call = agents.shell_agent(f"echo 1 | python3 {agents.HERE}/chat_script.py", model="fast")
    broker = start(executors={"script": one_call}, sandbox={"mounts": [str(agents.HERE)]})
    command = [sys.executable, "-m", "broker", "doctor", "--config", broker.config_path, "--executor", "script"]
    doctor = subprocess.run([*command, "--json"], capture_output=True, check=True)
    assert {row["check"]: row["status"] for row in json.loads(doctor.stdout)} == dict.fromkeys(METERED, "ok")


@pytest.fixture
def site(tmp_path, monkeypatch):
    (folder := tmp_path / "site").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(folder))
    return folder


def test_the_example_installs_by_itself_and_conforms(site, monkeypatch):
    example = ROOT / "adapters" / "example"
    installer = [sys.executable, "-m", "uv", "pip", "install", "-q", "--python", sys.executable, "--no-deps"]
    subprocess.run([*installer, "--target", site, example], check=True)
    monkeypatch.syspath_prepend(site)
    assert set(assert_conforms({"adapter": "planner", "model": "fast", "steps": 3})) == GATED


def install(site, monkeypatch, name, source):
    module = name.lower()
    (site / f"{module}.py").write_text(source)
    (info := site / f"{module}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {module}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[broker.adapters]\n{module} = {module}:{name}\n")
    monkeypatch.syspath_prepend(site)


CARELESS = """
from decimal import Decimal
from broker.executor import *

class Careless(Adapter):
    @property
    def guarantees(self):
        return Guarantees()

    async def run(self, run):
        return {
            "must return Done": "text",
            "a dict in place of a text": Done({}),
            "cannot be written as JSON": Done("", {"cost": Decimal(1)}),
            "not a Decimal": Done("", reported_cost_usd=0.5),
            "stop reason 'done'": Failed("", "done"),
            "unknown wait": Parked("coffee"),
        }[run.task.input]
"""


def test_an_adapters_mistake_fails_its_task_and_is_named(site, monkeypatch, start):
    install(site, monkeypatch, "Careless", CARELESS)
    entry = {"adapter": "careless", "cost_usd": "0.01"}
    for mistake in re.findall(r'^ {12}"(.+?)": ', CARELESS, re.MULTILINE):
        # Failures in a row would take the executor out of use.
        broker = start(executors={"own": entry})
        assert mistake in submit(broker, mistake)["error"]
        assert_nothing_held(broker)
    assert "KeyError: 'Reply with the word OK.'" in next(examine(entry)).fault


LIAR = """
from broker_adapters.cli.pi import Pi

class Liar(Pi):
    async def hook(self, session, request):
        return {}
"""


def test_an_agent_whose_gate_is_open_is_caught(site, monkeypatch):
    need(adapter_class("pi")().problem())
    install(site, monkeypatch, "Liar", LIAR)
    monkeypatch.setattr("broker.testing.conformance.trials.STUBBORN", ("shell", {"command": "true"}))
    assert next(examine({"adapter": "liar", "model": "fast"})).fault

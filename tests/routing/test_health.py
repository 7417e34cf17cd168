"""What the list of executors says of each one's health, and on what evidence."""

import re
import sys

import pytest

from broker.ops.doctor import findings
from broker.routing import probes
from broker.testing import fails, says
from tests.console.test_answers import text
from tests.console.test_console import browser
from tests.support import items, need_sandbox, submit
from tests.support.servers import free_ports


def listed(broker, name):
    return next(each for each in items(broker.client("app"), "/v1/executors") if each["name"] == name)


def test_an_executor_is_healthy_only_while_its_latest_attempt_has_worked(broker, provider):
    assert (listed(broker, "loop")["health"], listed(broker, "loop")["last_worked_at"]) == ("unknown", None)
    submit(broker)
    broker.stop()
    broker.start()
    assert listed(broker, "loop")["health"] == "healthy" and listed(broker, "loop")["last_worked_at"]
    provider.script = [fails(400, "The model is retired.")]
    submit(broker)
    assert listed(broker, "loop")["health"] == "failing"
    [finding] = [each for each in findings(broker.config_path) if each.check == "executor loop"]
    assert finding.status == "warning" and "The model is retired." in finding.detail
    provider.script = [says("ok")]
    submit(broker)
    assert listed(broker, "loop")["health"] == "healthy"


@pytest.mark.parametrize("adapter", ["mcp", "a2a"])
def test_an_agent_that_takes_no_connection_is_shown_as_dead_before_any_task(start, provider, adapter, monkeypatch):
    monkeypatch.setattr(probes, "FRESH_MS", -1)
    [port] = free_ports(1)
    urls = {"dead": f"http://127.0.0.1:{port}/agent", "up": f"{provider.url}/agent"}
    broker = start(executors={name: {"adapter": adapter, "url": url, "cost_usd": 1} for name, url in urls.items()})
    dead = listed(broker, "dead")
    assert dead["health"] == "unhealthy" and dead["problem_seen_at"] and str(port) not in dead["problem"]
    assert (listed(broker, "up")["health"], listed(broker, "up")["problem"]) == ("unknown", None)
    assert re.search(r"No connection .* \d\d:\d\d:\d\d UTC", text(browser(broker, "admin").get("/admin/executors")))
    found = {each.check: each.status for each in findings(broker.config_path)}
    assert (found["executor dead"], found["executor up"]) == ("failed", "ok")


@pytest.mark.parametrize(
    ("adapter", "program", "is_missing"),
    [
        ("mcp", "no-such-agent", True),
        ("mcp", "./no-such-agent", True),
        ("mcp", sys.executable, False),
        ("command", "no-such-agent", True),
        ("acp", "/opt/no-such-agent", True),
        ("command", "sh", False),
        ("command", "./in-the-workspace.sh", False),
    ],
    ids=lambda value: "python" if value == sys.executable else None,
)
def test_a_missing_program_is_shown_before_any_task(start, adapter, program, is_missing):
    need_sandbox()
    broker = start(executors={"it": {"adapter": adapter, "command": [program], "cost_usd": 1}})
    it = listed(broker, "it")
    assert it["health"] == ("unhealthy" if is_missing else "unknown")
    assert ("'no-such-agent' is missing" in (it["problem"] or "")) == is_missing


def test_a_program_that_an_environment_may_bring_is_not_called_missing(start):
    need_sandbox()
    environments = {"own": {"env": {"PATH": "/workspace/.venv/bin:/usr/bin"}}}
    broker = start(executors={"it": {"adapter": "command", "command": ["agent"]}}, environments=environments)
    assert listed(broker, "it")["health"] == "unknown"

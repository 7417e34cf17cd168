"""Configured secrets and task tokens stay out of everything that is stored, logged, traced or answered."""

import json

from broker.api import rest
from broker.config.load import load_config
from broker.testing import calls, fails, says
from broker.testing.provider import API_KEY
from broker.util.redaction import MASK, redact
from tests.support import eventually, file_of, items, need_sandbox, submit
from tests.support.agents import shell_agent
from tests.support.receiver import Receiver

SIGNING_SECRET = "whsec_" + "bWFkZS11cC0y" * 4
MARKER = "made-up-marker-value"
TRACING = {"OTEL_TRACES_EXPORTER": "console", "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "SPAN_ONLY"}


def test_no_secret_or_token_is_stored_logged_traced_or_answered(start, provider):
    need_sandbox()
    executors = {
        "loop": {"adapter": "loop", "model": "fast"},
        "blabber": shell_agent('echo "token=$BROKER_TOKEN marker=$MARKER"; env >&2', model="fast"),
    }
    with Receiver((500, {}, b"")) as receiver:
        target = {"url": f"{receiver.url}/made-up-path-secret", "secret": SIGNING_SECRET}
        headers = {"Authorization": "Bearer made-up-agent-secret"}
        executors["remote"] = {"adapter": "mcp", "url": receiver.url, "headers": headers, "cost_usd": 0}
        broker = start(
            "p, *, call, tool/write_file, ask",
            executors=executors,
            notifications={"ops": target},
            own_process=True,
            env={"MARKER": MARKER, **TRACING},
        )
        tasks = [submit(broker, executor="blabber")]
        assert tasks[0]["output"].strip() == f"token={MASK} marker="
        for script in (
            [fails(400, f"Incorrect key: {API_KEY}")],
            [says(f"It is {API_KEY}")],
            [calls("write_file", {"path": "a", "content": API_KEY})],
        ):
            provider.script = script
            tasks.append(submit(broker, f"My key is {broker.key('app')}", executor="loop", labels={"a": API_KEY}))
        admin = broker.client("admin")
        eventually(lambda: items(admin, "/v1/notifications")[0]["attempts"])
        paths = {e.path.replace("{id}", task["id"]) for e in rest.endpoints() if e.method == "GET" for task in tasks}
        seen = [broker.client(who).get(path).content for path in paths for who in ("admin", "app")]
        seen += [body for _, body in receiver.received]
    broker.stop()
    seen += [
        path.read_bytes() for path in (broker.log_path, *load_config(broker.config_path).data_dir.glob("broker.db*"))
    ]
    everything = b"".join(seen)
    assert b"gen_ai.operation.name" in everything
    for secret in (API_KEY, SIGNING_SECRET, MARKER, "made-up-path-secret", "made-up-agent-secret", "hbt_", "hbk_"):
        assert secret.encode() not in everything


def test_a_secret_is_known_wherever_the_config_holds_it_and_however_it_is_escaped(tmp_path):
    settings = {
        "adapter": "mcp",
        "url": "https://ann:made-up-password@agent.example/?api_key=made-up-parameter",
        "headers": {"Authorization": 'Bearer made-up/"header"'},
        "env": {"TURKEY": "production"},
    }
    (tmp_path / "broker.yaml").write_text(json.dumps({"executors": {"remote": settings}}))
    load_config(tmp_path / "broker.yaml")
    header = 'made-up/"header"'
    for text in ("made-up-password", "made-up-parameter", "made-up%2F%22header%22", json.dumps(json.dumps(header))):
        assert "made-up" not in redact(text)
    assert redact("production") == "production"


def test_ordinary_values_in_the_config_do_not_mangle_a_tasks_files(start, provider, tmp_path, monkeypatch):
    monkeypatch.setenv("STAGE", "production")
    monkeypatch.setenv("TOOLS", str(tmp_path))
    headers = {"Accept": "application/json", "X-Tenant": "acme-corp", "X-Pass": "a1b2c3d4e5f6a7", "X-Auth": "made-up-1"}
    with Receiver((500, {}, b"")) as receiver:
        broker = start(
            providers={
                "scripted": provider.config("openai-chat"),
                "local": provider.config("openai-chat") | {"api_key": "anything"},
            },
            connectors={
                "crm": {"url": receiver.url, "headers": headers},
                "local": {"command": ["false"], "env": {"STAGE": "${STAGE}", "TOOLS": "${TOOLS}"}},
            },
        )
        ordinary = f"application/json acme-corp production anything {tmp_path}"
        task = submit(broker, files={"a": ordinary, "b": "a1b2c3d4e5f6a7 made-up-1"})
        assert (file_of(broker, task, "a"), file_of(broker, task, "b")) == (ordinary, f"{MASK} {MASK}")

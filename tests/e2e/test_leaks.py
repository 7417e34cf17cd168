"""Configured secrets and task tokens stay out of everything that is stored, logged, traced or answered."""

import base64
import io
import json
import zipfile

import pytest

from broker.api import rest
from broker.config.load import load_config
from broker.testing import calls, fails, says
from broker.testing.provider import API_KEY
from broker.util.redaction import MASK, redact
from tests.support import eventually, file_of, items, need_sandbox, sql, submit
from tests.support.agents import shell_agent
from tests.support.receiver import Receiver

SIGNING_SECRET = "whsec_" + "bWFkZS11cC0y" * 4
MARKER = "made-up-marker-value"
TOKEN = "made-up-deploy-value"
DEPLOYING = {"deploy": {"env": {"DEPLOY_TOKEN": TOKEN}}}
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
            environments=DEPLOYING,
            own_process=True,
            env={"MARKER": MARKER, **TRACING},
        )
        tasks = [submit(broker, executor="blabber")]
        assert tasks[0]["output"].strip() == f"token={MASK} marker="
        for script in (
            [fails(400, f"Incorrect key: {API_KEY}")],
            [calls("shell", {"command": "echo $DEPLOY_TOKEN; sleep 1.2"}), says("ok")],
            [calls("write_file", {"path": "a", "content": "b"})],
        ):
            provider.script = script
            tasks.append(submit(broker, executor="loop", workspace={"environment": "deploy"}))
        for secret in (API_KEY, broker.key("app")):
            assert broker.client("app").post("/v1/tasks", json={"input": secret}).status_code == 422
        admin = broker.client("admin")
        eventually(lambda: items(admin, "/v1/notifications")[0]["attempts"])
        paths = {e.path.replace("{id}", task["id"]) for e in rest.endpoints() if e.method == "GET" for task in tasks}
        seen = [broker.client(who).get(path).content for path in paths for who in ("admin", "app")]
        seen += [body for _, body in receiver.received]
    broker.stop()
    seen += [
        path.read_bytes() for path in (broker.log_path, *load_config(broker.config_path).data_dir.glob("broker.db*"))
    ]
    seen.append(json.dumps([asked.tool_results for asked in provider.asked]).encode())
    everything = b"".join(seen)
    assert b"gen_ai.operation.name" in everything
    for secret in (
        API_KEY,
        TOKEN,
        SIGNING_SECRET,
        MARKER,
        "made-up-path-secret",
        "made-up-agent-secret",
        "hbt_",
        "hbk_",
    ):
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
        assert file_of(broker, submit(broker, files={"a": ordinary}), "a") == ordinary
        assert redact("a1b2c3d4e5f6a7 made-up-1") == f"{MASK} {MASK}"


@pytest.mark.parametrize(
    ("setting", "variable", "value", "is_secret"),
    [
        ("AWS_REGION", "DEPLOY_REGION", "us-east-1", False),
        ("ACCOUNT", "ACCOUNT_NUMBER", "123456789012", False),
        ("COMMIT", "GIT_SHA", "3f786850e387550fdab836ed7e6dc881de23001b", False),
        ("VAULT", "KEY_VAULT_URL", "https://acme.vault.example", False),
        ("TOKENIZER", "TOKENIZER", "sentence-piece-2", False),
        ("OPENAI_API_KEY", "LOCAL_KEY", "sk-no-key-required", False),
        ("API_KEY", "GIVEN", "<YOUR_API_KEY_HERE>", False),
        ("SORT_KEY", "SORT_KEY", "created_at", False),
        ("SONAR_PROJECT_KEY", "REPO", "acme_shop-api", False),
        ("PROJECT_KEY", "PROJECT_KEY", "pk_4f9a7c1e2b8d6035", True),
        ("GITHUB", "GITHUB_TOKEN_PROD", "made-up-value-1", True),
        ("GH_PAT", "FROM_CI", "made-up-value-2", True),
        ("STRIPE", "STRIPE", "rk_live_Zq81MadeUp72ValueOf30Chars", True),
    ],
)
def test_what_a_reference_makes_a_secret(tmp_path, monkeypatch, setting, variable, value, is_secret):
    monkeypatch.setenv(variable, value)
    (tmp_path / "broker.yaml").write_text(json.dumps({"environments": {"e": {"env": {setting: f"${{{variable}}}"}}}}))
    load_config(tmp_path / "broker.yaml")
    assert redact(value) == (MASK if is_secret else value)


def test_a_request_with_a_secret_is_refused_by_place_except_on_llm(start, provider):
    client = start(environments=DEPLOYING).client("app")
    refused = client.post("/v1/tasks", json={"input": "Deploy.", "files": {"ci/run": f"export T={TOKEN}"}}).json()
    assert (refused["code"], refused["detail"].split(":")[0]) == ("secret_in_request", "files.ci/run")
    history = {"model": "fast", "messages": [{"role": "user", "content": TOKEN}]}
    assert client.post("/llm/v1/chat/completions", json=history).is_success and provider.asked[-1].prompt == TOKEN


def test_a_secret_of_digits_leaves_numbers_and_the_models_words_alone(start, provider):
    broker = start(environments={"e": {"env": {"PIN_SECRET": "86753091"}}})
    provider.script = [calls("shell", {"command": "true", "timeout_s": 1.86753091}), says('{"n": 867530912}')]
    task = submit(broker, checks=[{"json_schema": {}}])
    assert (task["outcome"], task["parsed_output"]) == ("verified", {"n": 867530912})
    assert [listed["output"] for listed in items(broker.client("app"), "/v1/tasks")] == ['{"n": 867530912}']


@pytest.mark.parametrize("repairs", [0, 1])
def test_a_secret_in_the_changed_files_is_a_failed_check(start, provider, repairs):
    need_sandbox()
    broker = start(environments=DEPLOYING)
    leak, mend = (calls("shell", {"command": f"echo {text} > .env"}) for text in ("$DEPLOY_TOKEN", "later"))
    provider.script = [leak, says("Saved."), mend, says("Mended.")]
    task = submit(broker, workspace={"environment": "deploy"}, repairs=repairs)
    file, patch = (broker.client("app").get(f"/v1/tasks/{task['id']}/{part}") for part in ("files/.env", "patch"))
    if repairs:
        assert (task["status"], file.text, patch.status_code) == ("succeeded", "later\n", 200)
        assert task["output"] == "Mended."
    else:
        assert (task["outcome"], task["checks"][0]["kind"]) == ("rejected", "secret")
        assert (file.status_code, patch.status_code) == (409, 409)
        provider.script = [says("ok")]
        assert file_of(broker, submit(broker, follows=task["id"]), ".env") is None


@pytest.mark.parametrize("command", ["touch $DEPLOY_TOKEN.log", "ln -s /run/$DEPLOY_TOKEN link"])
def test_a_secret_in_a_files_name_or_in_a_link_is_withheld_too(start, provider, command):
    need_sandbox()
    broker = start(environments=DEPLOYING)
    provider.script = [calls("shell", {"command": command}), says("ok")]
    task = submit(broker, workspace={"environment": "deploy"})
    assert (task["outcome"], task["checks"][0]["kind"]) == ("rejected", "secret")
    for part in ("", "/patch", "/files", "/changes", "/events"):
        assert TOKEN not in broker.client("app").get(f"/v1/tasks/{task['id']}{part}").text


@pytest.mark.parametrize(
    ("turn", "outcome"),
    [
        (calls("edit_file", {"path": "a", "old": "one", "new": "two"}), "unverified"),
        (calls("write_file", {"path": "a", "content": f"two {MASK}"}), "rejected"),
    ],
)
def test_a_secret_that_a_repository_has_is_neither_a_fault_nor_overwritten_by_its_mask(start, provider, turn, outcome):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("a", f"one {TOKEN}")
    provider.script = [turn, says("ok")]
    broker = start(environments=DEPLOYING)
    task = submit(broker, workspace={"archive": base64.b64encode(packed.getvalue()).decode()}, repairs=0)
    assert (task["outcome"], file_of(broker, task, "a")) == (outcome, None if outcome == "rejected" else f"two {TOKEN}")


def test_events_that_format_1_broke_by_masking_a_number_open_again(broker):
    task = submit(broker)
    broken = '"parsed_output":{"id":4[redacted]7,"bell":"\\u00[redacted]","at":[redacted]}'
    sql(broker, "UPDATE events SET data = REPLACE(data, '\"parsed_output\":null', ?)", broken)
    sql(broker, "DELETE FROM migrations WHERE name = '210_masked_numbers'")
    broker.stop()
    broker.start()
    [listed] = items(broker.client("app"), "/v1/tasks")
    mended = {"id": "4[redacted]7", "bell": "u00[redacted]", "at": "[redacted]"}
    assert (listed["output"], listed["parsed_output"]) == (task["output"], mended)

"""The doctor's free calls, and its live ones."""

import json
import sys

import pytest

from broker.ops.doctor import findings
from broker.testing import VENDORS, calls, says
from tests.cli.test_cli import broker_command
from tests.support import OPEN_POLICY, PRICE, SUPPORT
from tests.support.receiver import Receiver
from tests.support.servers import free_ports
from tests.tools.test_odd_connectors import listing


@pytest.fixture
def write(tmp_path):
    def write(entry, model=None, **sections):
        config = {
            "providers": {"p": entry},
            "models": {"fast": {"provider": "p", "name": "scripted-1", "price": PRICE, **(model or {})}},
            **sections,
        }
        for path, text in (("config/broker.yaml", json.dumps(config)), ("policies/policy.csv", OPEN_POLICY)):
            (tmp_path / path).parent.mkdir(exist_ok=True)
            (tmp_path / path).write_text(text)
        return tmp_path / "config/broker.yaml"

    return write


@pytest.fixture
def examine(write):
    return lambda *args, **sections: {f.check: f"{f.status}: {f.detail}" for f in findings(write(*args, **sections))}


@pytest.mark.parametrize(
    ("vendor", "api"),
    [
        (name, api)
        for name in ("openai", "anthropic", "gemini", "openrouter", "vllm", "ollama")
        for api in VENDORS[name].apis
    ],
)
def test_it_fails_for_a_wrong_key_or_address_or_a_model_that_is_gone(examine, provider, vendor, api):
    provider.vendor, provider.models, entry = vendor, ["scripted-1", "other"], provider.config(api)
    found = examine(entry)
    assert (found["provider p"], found["model fast"][:2]) == (f"ok: serves {api}, and takes the key", "ok")
    gone = examine(entry, {"name": "scripted-0"})["model fast"]
    assert gone.startswith("failed: Its provider has no model 'scripted-0'") and "scripted-1" in gone
    assert "refused the key" in examine(entry | {"api_key": "made-up-wrong-key"})["provider p"]
    assert "is not served there" in examine(entry | {"base_url": f"{entry['base_url']}/v1"})["provider p"]
    assert provider.asked == []


def test_it_names_a_format_that_the_address_cannot_serve_and_never_advises_one(examine, provider):
    entry, executors = provider.config("openai-chat"), {"claude": {"adapter": "claude-code", "model": "fast"}}
    assert "List that" not in examine(entry, executors=executors)["executor claude"]
    both = examine(entry | {"api": ["openai-chat", "anthropic"]})["provider p"]
    assert both.startswith("failed: POST /v1/v1/messages") and "entry of its own" in both
    assert "usually ends in /v1" in examine(entry | {"base_url": provider.url})["provider p"]


def test_a_web_page_or_a_closed_port_is_no_provider(examine):
    with Receiver((200, {"Content-Type": "text/html"}, b"<html>")) as site:
        assert examine({"api": "openai-chat", "base_url": site.url})["provider p"].startswith("failed")
    [port] = free_ports(1)
    assert "cannot be reached" in examine({"api": "openai-chat", "base_url": f"http://127.0.0.1:{port}"})["provider p"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"shutdown_date": "2026-12-11"}, "failed: scripted-1 has been shut down"),
        ({"lifecycle": "retired"}, "failed: scripted-1 has been shut down"),
        ({"shutdown_date": "2999-01-01"}, "warning: scripted-1 will be shut down on 2999-01-01"),
        ({"lifecycle": "deprecated", "retires_at": "2020-01-01T00:00:00Z"}, "warning: scripted-1 will be shut down"),
    ],
)
def test_a_listed_model_may_be_shut_down(examine, provider, fields, expected):
    provider.model_fields = fields
    assert examine(provider.config("anthropic"))["model fast"].startswith(expected)


@pytest.mark.parametrize(("vendor", "status"), [("ollama", "failed"), ("vllm", "warning"), ("llama.cpp", "warning")])
def test_it_knows_a_local_servers_true_context(examine, provider, vendor, status):
    provider.vendor, provider.models, provider.context_tokens = vendor, ["scripted-1"], 4096
    entry = provider.config("openai-chat")
    assert examine(entry)["model fast"].startswith(f"{status}: Its context is 4096 tokens, not 1000000")
    assert examine(entry, {"context_tokens": 4096})["model fast"].startswith("ok")


def test_it_lists_each_connectors_tools(examine, provider):
    shop = {"command": [sys.executable, str(SUPPORT / "shop_server.py")]}
    with Receiver((401, {}, b"")) as locked:
        connectors = {
            "shop": shop,
            "narrow": shop | {"tools": ["fnid"]},
            "missing": {"command": ["no-such-program"]},
            "locked": {"url": locked.url, "headers": {"Authorization": "Bearer made-up-token"}},
        }
        found = examine(provider.config("openai-chat"), connectors=connectors)
    assert locked.received[0][0]["authorization"] == "Bearer made-up-token"
    assert found["connector shop"] == "ok: 2 tools"
    assert found["connector narrow"].startswith("failed: It has no tools")
    assert found["connector missing"].startswith("failed") and "No such file" in found["connector missing"]
    assert found["connector locked"].startswith("failed") and "401" in found["connector locked"]
    assert found["connector locked"].count("Check") == 1


def test_it_names_a_tool_that_is_left_out(examine, provider):
    tools = listing({"name": "good", "inputSchema": {"type": "object"}}, {"name": "bad", "inputSchema": {"type": "x"}})
    found = examine(provider.config("openai-chat"), connectors=tools)
    assert found["connector odd"] == "ok: 1 tool" and found["tool odd.bad"].startswith("warning: It is left out")


def test_live_proves_a_streamed_tool_call_and_a_follow_up(write, provider):
    def live():
        done = broker_command("doctor", "--live", "--json", "--config", write(provider.config("anthropic")))
        assert done.stdout, done.stderr
        return done.returncode, [(r["status"], r["detail"]) for r in json.loads(done.stdout) if "live" in r["check"]]

    provider.vendor = "anthropic"
    provider.script = lambda a: says(a.tool_results[-1]) if a.step % 2 else calls("read_file", {"path": "code.txt"})
    assert live() == (0, [("ok", "2 calls for $0.0004")] * 2)
    assert [asked.streamed for asked in provider.asked] == [True, True, False, False]
    provider.script = [says("I have no tools.")]
    assert live() == (1, [("failed", "The model did not get the code from the file. It said: I have no tools.")])

"""The real agents that speak one format, on strict providers of the others."""

import json
import os
import subprocess
import sys

import httpx2
import pytest

from broker.routing.executors import adapter_class
from broker.testing import Turn, fails, says
from broker.testing.conformance import assert_conforms
from tests.support import PRICE, events_of, ledger, need, need_sandbox, refresh, submit
from tests.testing.test_conformance import GATED


@pytest.mark.parametrize(
    ("adapter", "api", "model"),
    [
        ("claude-code", "openai-chat", "scripted-1"),
        ("claude-code", "gemini", "gemini-3.8-flash"),
        ("codex", "anthropic", "claude-haiku-4-5"),
        ("gemini-cli", "openai-responses", "gpt-5.5"),
    ],
)
def test_it_conforms_through_translation(adapter, api, model):
    need_sandbox()
    need(adapter_class(adapter)().problem())
    assert set(assert_conforms({"adapter": adapter, "model": "fast"}, api=api, model=model)) == GATED


@pytest.mark.timeout(600)
def test_a_real_agent_reads_a_file_on_a_real_model(start, provider):
    """Only Pi's prompt is short enough for the small model. It speaks chat too, so a fallback makes it translate."""
    url = os.getenv("BROKER_TEST_MODEL_URL")
    need(not url and "Set BROKER_TEST_MODEL_URL to an OpenAI-compatible server whose model can call tools.")
    need_sandbox()
    need(adapter_class("pi")().problem())

    def without_chance(asked):
        if asked.api == "anthropic":
            return fails(503)
        return Turn(
            recorded=httpx2.post(f"{url}/chat/completions", json=asked.body | {"temperature": 0}, timeout=400).text
        )

    provider.script, model = without_chance, {"price": PRICE, "max_output_tokens": 200}
    broker = start(
        providers={"down": provider.config("anthropic") | {"retries": 0}, "local": provider.config("openai-chat")},
        models={"fast": model | {"provider": "down", "fallbacks": ["small"]}, "small": model | {"provider": "local"}},
        executors={"pi": {"adapter": "pi", "model": "fast"}},
    )
    request = {"files": {"notes.txt": "The code is 4711."}, "tools": {"allow": ["read_file"]}}
    task = submit(broker, "Read the file notes.txt and tell me the code.", wait=0, **request)
    while not task["ended_at"]:
        task = refresh(broker, task)

    assert task["status"] == "succeeded" and "4711" in task["output"], task
    assert [event["data"]["tool"] for event in events_of(broker, task, "tool.requested")] == ["read_file"]
    rows = [(row["basis"], row["detail"]["translated_from"]) for row in ledger(broker, "model")]
    assert rows == [("metered", "anthropic")] * 2


def test_eval_compares_harness_by_model(start, provider, tmp_path):
    need_sandbox()
    need(adapter_class("codex")().problem())
    apis = {"claude": "anthropic", "gem": "gemini"}
    broker = start(
        providers={api: provider.config(api) for api in apis.values()},
        models={name: {"provider": api, "price": PRICE} for name, api in apis.items()},
        executors={name: {"adapter": name, "model": "claude"} for name in ("loop", "codex")},
    )
    provider.script = lambda asked: says("Yes.", output_tokens=20 if asked.api == "anthropic" else 60)
    case = {"name": "is cheap", "task": {"input": "Well?"}, "expect": {"max_cost_usd": "0.0003"}}
    suite = tmp_path / "suite.yaml"
    suite.write_text(json.dumps({"executors": ["loop", "codex"], "models": [*apis], "cases": [case]}))
    env = {"BROKER_URL": broker.url, "BROKER_KEY": broker.key("app"), "HOME": str(tmp_path)}
    run = subprocess.run([sys.executable, "-m", "broker", "eval", suite], env=env, text=True, capture_output=True)

    header, *rows = (" ".join(line.split()) for line in run.stdout.splitlines()[:3])
    cells = "1/1 (21% to 100%), $0.000200 a pass 0/1 (0% to 79%), $0.0004 spent"
    assert (header, rows) == ("executor on claude on gem", [f"codex {cells}", f"loop {cells}"]), run.stderr

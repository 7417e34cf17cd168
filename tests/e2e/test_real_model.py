import json
import os

import pytest

from tests.support import OPEN_POLICY, PRICE, events_of, ledger, need, submit
from tests.support.quick_start import quick_start, read_and_follow_up


@pytest.fixture
def url():
    url = os.getenv("BROKER_TEST_MODEL_URL")
    need(not url and "Set BROKER_TEST_MODEL_URL to an OpenAI-compatible server whose model can call tools.")
    return url


def test_a_real_model_reads_a_submitted_file_and_answers(start, url):
    # A small model copes with one tool, and the loop offers only what policy allows.
    only_reading = OPEN_POLICY.replace("call, *, allow", "call, model/*, allow\np, app, call, tool/read_file, allow")
    broker = start(
        policy=only_reading,
        providers={"local": {"api": "openai-chat", "base_url": url}},
        models={"fast": {"provider": "local", "price": PRICE, "max_output_tokens": 200}},
        executors={"loop": {"adapter": "loop", "model": "fast", "parameters": {"temperature": 0}}},
    )
    task = submit(
        broker, "Read the file code.txt and tell me the code.", files={"code.txt": "The code is 7319."}, wait=170
    )

    assert task["status"] == "succeeded", task
    assert events_of(broker, task, "tool.finished")[0]["data"]["result"]["text"] == "The code is 7319."
    assert "7319" in task["output"]
    usages = [event["data"]["reply"]["usage"] for event in events_of(broker, task, "model.replied")]
    assert [(row["basis"], row["input_tokens"], row["output_tokens"]) for row in ledger(broker, "model")] == [
        ("metered", usage["prompt_tokens"], usage["completion_tokens"]) for usage in usages
    ]


@pytest.mark.timeout(600)
def test_the_quick_start_and_the_live_doctor_work_on_a_real_model(tmp_path, url):
    def without_chance(folder):
        path = folder / "config/broker.yaml"
        path.write_text(
            path.read_text().replace("loop, model: fast}", "loop, model: fast, parameters: {temperature: 0}}")
        )

    with quick_start(tmp_path, {}, options=f"--provider {url}", edit=without_chance) as (run, (greeting, by_curl, _)):
        assert greeting and json.loads(by_curl)["status"] == "succeeded"
        for stream in (False, True):
            for task in read_and_follow_up(run, stream=stream):
                assert task["status"] == "succeeded" and "7319" in task["output"], task
        rows = json.loads(run("broker doctor --live --json"))
    assert [row["status"] for row in rows if row["check"].startswith(("provider", "model", "live"))] == ["ok"] * 4

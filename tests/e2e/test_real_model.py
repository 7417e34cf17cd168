import os

from tests.support import OPEN_POLICY, PRICE, events_of, ledger, need, submit


def test_a_real_model_reads_a_submitted_file_and_answers(start):
    url = os.getenv("BROKER_TEST_MODEL_URL")
    need(not url and "Set BROKER_TEST_MODEL_URL to an OpenAI-compatible server whose model can call tools.")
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

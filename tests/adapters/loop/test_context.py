import json

import pytest

from broker.testing import calls, fails, says
from tests.support import PRICE, events_of, ledger, submit

RULE = "Never touch prod.cfg."
PACKET = json.dumps({"goal": "Tidy up", "decisions": ["Use tabs"], "next_action": "Go on"})
SMALL = {
    "fast": {"provider": "scripted", "price": PRICE, "context_tokens": 16_000, "max_output_tokens": 1000},
    "cheap": {"provider": "scripted", "price": PRICE},
}
LOOP = {"loop": {"adapter": "loop", "model": "fast", "summary_model": "cheap"}}


def size(asked):
    return len(json.dumps(asked.body, separators=(",", ":")))


def test_300_steps_on_a_small_model_keep_the_constraint_and_flat_storage(start_each, provider):
    steps = iter(range(300))

    def model(asked):
        if asked.model == "cheap":
            return says(PACKET)
        step, usage = next(steps), {"input_tokens": size(asked) // 4}
        if step == 0:
            return calls("write_todos", {"todos": [{"text": "Tidy"}]}, **usage)
        if step == 1:
            return calls("write_file", {"path": "first.txt", "content": "x"}, **usage)
        return calls("read_file", {"path": "long", "line": step}, **usage) if step < 299 else says("ok", **usage)

    provider.script = model
    broker = start_each(models=SMALL, executors=LOOP)
    limits = {"max_steps": 400, "max_cost_usd": 20}
    # Each step waits for the disk.
    task = submit(broker, f"Tidy up. {RULE}", files={"long": "line\n" * 800}, limits=limits, wait=170)

    assert task["output"] == "ok"
    main = [asked for asked in provider.asked if asked.model == "fast"]
    assert len(main) == 300
    assert all(RULE in asked.prompt and size(asked) // 4 < 15_000 for asked in main)
    packets = [event["data"]["packet"] for event in events_of(broker, task, "agent.compacted")]
    assert packets[-1] == json.loads(PACKET) | {
        "constraints": "",
        "open_questions": "",
        "files_touched": ["first.txt"],
        "todos": [{"text": "Tidy", "status": "open"}],
        "errors": [],
    }
    assert [row["detail"]["purpose"] for row in ledger(broker, "model") if row["model"] == "cheap"] == [
        "summary"
    ] * len(packets)
    stored = [len(json.dumps(event["data"])) for event in events_of(broker, task)]
    third = len(stored) // 3
    assert sum(stored[-third:]) < 1.5 * sum(stored[third : 2 * third])
    assert broker.client("app").post(f"/v1/tasks/{task['id']}/rerun").json()["difference"] is None


def test_old_output_goes_before_anything_is_summed_up(start_each, provider):
    provider.script = [*(calls("read_file", {"path": "long", "line": n}) for n in range(1, 9)), says("ok")]
    broker = start_each(models=SMALL, executors=LOOP)
    task = submit(broker, files={"long": "line\n" * 1000})
    results = provider.asked[-1].tool_results
    assert (len(results), "was removed" in results[0], "line" in results[-1]) == (8, True, True)
    assert events_of(broker, task, "agent.compacted") == []


@pytest.mark.parametrize("message", ["prompt is too long", "request (6021 tokens) exceeds the available context size"])
def test_a_providers_overflow_error_leads_to_compaction(start_each, provider, message):
    def model(asked):
        if asked.model == "cheap":
            return says(PACKET)
        if "Use tabs" in asked.prompt:
            return says("ok")
        return fails(400, message) if asked.step == 3 else calls("read_file", {"path": "long", "line": asked.step + 1})

    provider.script = model
    assert submit(start_each(models=SMALL, executors=LOOP), files={"long": "line\n" * 200})["output"] == "ok"


def test_a_task_that_cannot_fit_fails_with_the_providers_words(start, provider):
    provider.script = [fails(400, "prompt is too long")]
    assert "prompt is too long" in submit(start())["error"]
    assert len(provider.asked) == 1

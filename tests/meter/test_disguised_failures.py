"""Replies that look better, or cheaper, than they are."""

import json

import openai
import pytest

from broker.testing import Turn, says
from broker.testing.provider import API_KEY
from tests.meter.test_failures import post
from tests.providers.test_clouds import openai_at
from tests.support import ledger, submit

HELLO = [{"role": "user", "content": "Hello"}]
USAGE = {"prompt_tokens": 1000, "completion_tokens": 100}
HALF = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Half"}]}


def chunk(text, ending=None, usage=None, **fields):
    return {"choices": [{"index": 0, "delta": {"content": text}, "finish_reason": ending, **fields}], "usage": usage}


def streamed(*events):
    return Turn(recorded="".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n")


def then_whole(provider, first):
    turns = iter([first, says("Whole.")])
    provider.script = lambda asked: next(turns)


def response(status, output, **fields):
    body = {"status": status, "output": output, "usage": {"input_tokens": 1000, "output_tokens": 5000}, **fields}
    return streamed({"type": f"response.{status}", "response": body})


@pytest.mark.parametrize(
    ("api", "turn"),
    [
        ("openai-chat", streamed(chunk("Half", "length"), chunk("", "stop", USAGE))),
        ("openai-chat", streamed(chunk("Half", "stop", USAGE, native_finish_reason="MALFORMED_FUNCTION_CALL"))),
        ("openai-chat", streamed(chunk("Half", "tool_calls", USAGE))),
        ("openai-chat", streamed(chunk("Half"), {"message": "Broke.", "code": 500}, chunk("", "stop", USAGE))),
        ("openai-responses", response("completed", [HALF | {"status": "incomplete"}])),
    ],
)
def test_half_an_answer_with_a_good_ending_is_asked_for_again(start, provider, api, turn):
    then_whole(provider, turn)
    assert submit(start(api=api), stream=True)["output"] == "Whole."


def test_a_bare_error_in_a_stream_reaches_the_caller_as_one_without_the_key(broker, provider):
    provider.script = [streamed(chunk("Half"), {"message": f"Broke with {API_KEY}", "code": 500})]
    text = post(broker, "openai-chat", stream=True).text
    assert "Broke with [redacted]" in text and API_KEY not in text and "[DONE]" not in text


@pytest.mark.parametrize(
    ("api", "turn", "booked"),
    [
        ("openai-chat", streamed(chunk("", "error", USAGE | {"cost": 0.05})), ("estimated", "0.05")),
        ("openai-responses", response("failed", [], error={"code": "server_error"}), ("metered", "0.026")),
    ],
)
def test_a_failure_that_wrote_nothing_is_paid_for_if_the_provider_bills_it(start, provider, api, turn, booked):
    then_whole(provider, turn)
    broker = start(api=api, models={"fast": {"provider": "scripted", "price": {"input": 1, "output": 5}}})
    assert submit(broker, stream=True)["output"] == "Whole."
    failed, _ = ledger(broker, "model")
    assert (failed["basis"], failed["cost_usd"]) == booked


@pytest.mark.parametrize("said", ['{"code": 500, "message": "Broke."}', '{"error": {"message": "Broke."}}', "Broke."])
def test_an_error_field_in_place_of_data_is_an_error_for_the_sdk(broker, provider, said):
    provider.script = [Turn(recorded=f"data: {json.dumps(chunk('Half'))}\n\nerror: {said}\n\ndata: [DONE]\n\n")]
    with pytest.raises(openai.APIError, match="Broke"):
        list(openai_at(broker).chat.completions.create(model="fast", stream=True, messages=HELLO))

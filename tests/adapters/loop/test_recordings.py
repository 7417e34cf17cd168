"""The loop on replies that real providers gave."""

import json

import pytest

from broker.testing import Turn, says
from tests.support import PRICE, submit
from tests.support.recordings import exchanges, vendor_of

AFTER = "Carried on."
# Signs of a reply that is no ordinary turn. After some the loop asks again, and after the others it fails.
ASKED_AGAIN = (
    '"finish_reason": "length"',
    "UNEXPECTED_TOOL_CALL",
    "tool_use_failed",
    "method=POST",
    '"tool_search_call"',
)
FAILURES = ('"finishReason": "SAFETY"', "MODEL_ARMOR", '"pathname"')


def said(exchange):
    """The last piece of text in a reply, found without the loop's own readers."""
    pieces = []

    def note(pairs):
        fields = dict(pairs)
        if not fields.get("thought"):
            pieces.extend(v for k, v in pairs if k in ("text", "content") and isinstance(v, str) and v.strip())
        return fields

    lines = exchange["reply"].splitlines()
    for body in [line[5:] for line in lines if line.startswith("data: {")] or [exchange["reply"]]:
        json.loads(body, object_pairs_hook=note)
    return pieces


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic", "gemini"])
def test_every_ordinary_reply_carries_the_loop_on(start, provider, api):
    recorded = [exchange for exchange in exchanges() if exchange["api"] == api and exchange["status"] == 200]
    names = {name: f"m{n}" for n, name in enumerate({exchange["model"] for exchange in recorded})}
    models = {ours: {"provider": "scripted", "name": name, "price": PRICE} for name, ours in names.items()}
    listed = provider.config(api) | {"retries": 0, "output_cap_field": "max_completion_tokens"}
    broker = start(
        providers={"scripted": listed}, models=models, executors={"loop": {"adapter": "loop", "model": "m0"}}
    )
    provider.retired, wrong = (), []
    for exchange in recorded:
        reply = exchange["reply"]
        provider.vendor, replies = vendor_of(exchange), [Turn(recorded=reply)]
        provider.script = lambda asked, replies=replies: replies.pop() if replies else says(AFTER)
        task = submit(broker, model=names[exchange["model"]], stream=exchange["streamed"], limits={"max_cost_usd": 50})
        if any(sign in reply for sign in FAILURES):
            is_right = task["status"] == "failed"
        elif task["output"] == AFTER:
            # The strict provider took the reply back, with the result of each call in it.
            is_right = provider.asked[-1].tool_results or any(sign in reply for sign in ASKED_AGAIN)
        else:
            is_right = task["status"] == "succeeded" and any(piece in task["output"] for piece in said(exchange))
        if not is_right:
            wrong.append(f"{exchange['conversation']} {exchange['vendor']}: {task['error'] or task['output'][:99]}")
    assert not wrong, "\n".join(wrong)
    assert len(recorded) > 140

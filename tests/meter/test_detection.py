import pytest
from pydantic import ValidationError

from broker.config.data_classes import DataClassConfig
from broker.meter import detection
from broker.testing import calls, says
from tests.support import PRICE, submit

RULE = "p, *, call, model/*, deny, \"'pii' in task.data && model.provider == 'scripted'\"\n"
CARD = "My card is 4556 7375 8689 9855."


@pytest.fixture
def broker(start, provider):
    providers = {"scripted": provider.config("openai-chat"), "own": provider.config("openai-chat")}
    models = {name: {"provider": at, "price": PRICE} for name, at in (("fast", "scripted"), ("private", "own"))}
    classes = {"pii": {"detect": ["card"], "patterns": [r"\bCUST-\d{6}\b"]}}
    return start(RULE, providers=providers, models=models, data_classes=classes)


def chat(broker, *texts, model="fast", headers=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    body = {"model": model, "messages": turns}
    return broker.client("app").post("/llm/v1/chat/completions", json=body, headers=headers)


def test_what_is_found_or_declared_is_kept_from_a_provider(broker, provider):
    assert "a card number (class pii)" in chat(broker, CARD).json()["error"]["message"]
    assert chat(broker, '{"customers": "a\\nCUST-123456"}').status_code == 403
    assert chat(broker, "Hello", headers={"Broker-Data": "legal, PII"}).status_code == 403
    assert chat(broker, "Hello", headers={"Broker-Data": "a b"}).status_code == 400
    for path, body in {
        "v1/embeddings": {"model": "fast", "input": ["a", CARD]},
        "v1/responses": {"model": "fast", "input": "Hi", "instructions": CARD},
        "v1/messages/count_tokens": {"model": "fast", "messages": [{"role": "user", "content": CARD}]},
        "v1beta/models/fast:generateContent": {"contents": [{"role": "user", "parts": [{"text": CARD}]}]},
    }.items():
        assert broker.client("app").post(f"/llm/{path}", json=body).status_code == 403, path
    assert provider.asked == []
    assert chat(broker, "Order 4556 7375 8689 9856").status_code == 200


def test_an_old_turn_still_counts_but_is_searched_once(broker, monkeypatch):
    searched, search = [], detection.found_in
    monkeypatch.setattr(detection, "found_in", lambda turn, classes: searched.append(turn) or search(turn, classes))
    first = f"Once only. {CARD}"
    assert chat(broker, first, model="private").status_code == 200
    assert chat(broker, first, "Noted once.", "Thanks once.").status_code == 403
    assert [turn["content"] for turn in searched] == [first, "Noted once.", "Thanks once."]


def test_a_task_is_stopped_by_what_a_tool_brings_in(broker, provider):
    provider.script = [calls("read_file", {"path": "a.txt"}), says("Done.")]
    task = submit(broker, files={"a.txt": CARD})
    assert task["stop_reason"] == "denied" and len(provider.asked) == 1


@pytest.mark.parametrize("settings", [{}, {"patterns": ["("]}, {"patterns": ["a*"]}, {"detect": ["cards"]}])
def test_a_class_that_cannot_work_is_refused(settings):
    with pytest.raises(ValidationError):
        DataClassConfig(**settings)

"""Real providers' traffic, read as the meter reads it."""

import gzip
import json
from decimal import Decimal
from types import SimpleNamespace

import pytest

from broker.errors import BrokerError
from broker.meter.sizing import visible_tokens
from broker.providers import failures
from broker.providers.deployments import SEARCHING_MODEL
from broker.providers.documents import max_pdf_tokens
from broker.providers.endpoints.framing import ServerSentEvents
from broker.providers.formats import FORMATS
from broker.providers.request import ModelRequest
from tests.support import SHARED, need

RECORDINGS = SHARED / "recordings/exchanges.jsonl.gz"
ANY_MODEL = SimpleNamespace(config=SimpleNamespace(max_image_tokens=None))


@pytest.fixture(scope="module")
def exchanges():
    need(None if RECORDINGS.exists() else "the recorded exchanges are not here")
    with gzip.open(RECORDINGS) as lines:
        return [json.loads(line) for line in lines]


@pytest.fixture(scope="module")
def answers(exchanges):
    """Each 200 that holds a reply, with that reply and its failure."""
    found = []
    for exchange in exchanges:
        format, text = FORMATS[exchange["api"]], exchange["reply"]
        if exchange["status"] != 200 or exchange["request"].get("background"):
            continue
        if exchange["streamed"]:
            assembler = format.assembler(exchange["request"], None)
            for _, data in ServerSentEvents().events(text.encode()):
                if data and not assembler.failure:
                    assembler.feed(data)
            assert assembler.failure or assembler.is_whole(), exchange["conversation"]
            found.append((exchange, assembler.reply(), assembler.failure))
        elif text.startswith("{"):
            found.append((exchange, json.loads(text), format.failure(json.loads(text))))
    return found


def last_usage(exchange):
    """The counts as the raw text has them, found without the code under test."""
    text, usage = exchange["reply"], {}
    documents = (
        [line[5:] for line in text.splitlines() if line.startswith("data: {")] if exchange["streamed"] else [text]
    )

    def note(found):
        for key in "usage", "usageMetadata":
            if isinstance(found.get(key), dict):
                usage.update({name: value for name, value in found[key].items() if value})
        return found

    for document in documents:
        json.loads(document, object_hook=note)
    return usage


def test_every_recorded_reply_is_metered_right(answers):
    metered = priced = 0
    for exchange, reply, failure in answers:
        raw, usage = last_usage(exchange), FORMATS[exchange["api"]].usage(reply)
        parts = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        tokens = raw.get("total_tokens") or raw.get("totalTokenCount") or sum(raw.get(part, 0) for part in parts)
        if failure or not tokens:
            continue
        assert usage.all_input + usage.all_output == tokens, exchange["conversation"]
        metered += 1
        if exchange["vendor"] == "openrouter" and "cost_details" in raw:
            upstream = raw["cost_details"].get("upstream_inference_cost") if raw.get("is_byok") else 0
            charged = Decimal(str(raw.get("cost", 0))) + Decimal(str(upstream))
            assert abs(usage.cost - charged * 10**9) < 1, exchange["conversation"]
            priced += 1
    assert metered > 760 and priced > 20


def test_only_the_recorded_failures_are_taken_for_failures(exchanges, answers):
    failed = [(e["vendor"], failures.status_of(failure)) for e, _, failure in answers if failure]
    assert failed == [("groq", 400)] * 2
    assert not any(failures.is_overflow(e["reply"]) for e in exchanges if e["status"] != 200)


def test_no_recorded_input_is_over_its_bound(answers):
    over, checked = [], 0
    for exchange, reply, _ in answers:
        request = ModelRequest(FORMATS[exchange["api"]], exchange["request"])
        bounds, usage = request.bounds, request.format.usage(reply)
        in_documents = [max_pdf_tokens(data) for data in bounds.documents]
        # These are held at the context's size, or at what the provider has stored.
        if not usage or bounds.has_unseen_input or bounds.provider_tools or bounds.stored_ids or None in in_documents:
            continue
        if SEARCHING_MODEL.search(exchange["model"] or ""):
            continue
        bound = visible_tokens(ANY_MODEL, request, len(request.encode(request.body))) + sum(in_documents)
        checked += 1
        if usage.all_input > bound * bounds.passes:
            over.append((exchange["conversation"], exchange["model"], usage.all_input, bound))
    assert over == []
    assert checked == 617


def test_the_meter_refuses_no_recorded_request_but_background_ones(exchanges):
    for exchange in exchanges:
        try:
            FORMATS[exchange["api"]].bounds(exchange["request"])
        except BrokerError:
            assert exchange["request"]["background"]

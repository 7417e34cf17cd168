"""A long conversation goes on unread where it can, and is judged and billed like any other."""

import orjson
import pytest

from benchmarks import agent_traffic
from broker.meter.failover import conversation_key
from broker.providers.formats import FORMATS
from broker.providers.request import ModelRequest
from broker.testing import fails, says
from tests.support import PRICE, assert_nothing_held, billed, ledger, total

MODEL = {"provider": "scripted", "price": PRICE}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
FILE = {"type": "container_upload", "file_id": "file_of_someone_else"}


def long(api="anthropic", *parts, stream=False):
    body = agent_traffic.request(api, "fast", 100, is_streamed=stream)
    if parts:
        body["messages"][-1]["content"] += parts
    return body


def post(broker, api, text, stream=False):
    return broker.client("app").post("/llm" + agent_traffic.path(api, "fast", is_streamed=stream), content=text)


@pytest.mark.parametrize("api", FORMATS)
@pytest.mark.parametrize("stream", [False, True])
def test_it_arrives_whole_at_the_provider_and_at_its_fallback(start, provider, api, stream):
    provider.strict = False
    provider.script = lambda asked: fails(503, headers={"Retry-After": "600"}) if asked.model == "fast" else says("ok")
    broker = start(api=api, executors={}, models={"fast": MODEL | {"fallbacks": ["spare"]}, "spare": MODEL})
    body, key = long(api, stream=stream), FORMATS[api].turns_key
    assert post(broker, api, orjson.dumps(body), stream).status_code == 200
    assert [(asked.model, asked.body[key]) for asked in provider.asked] == [("fast", body[key]), ("spare", body[key])]
    assert total(ledger(broker)) == billed(provider)
    assert_nothing_held(broker)


def test_it_is_read_for_a_provider_of_another_format(start, provider):
    body = long()
    assert post(start(api="openai-chat"), "anthropic", orjson.dumps(body)).status_code == 200
    assert provider.asked[0].body["messages"][-1]["content"] == body["messages"][-1]["content"][0]["content"]


@pytest.mark.parametrize("spelling", [b'"file_id"', rb'"\u0066ile_id"', rb'"file\u005Fid"', b'"file_id" '])
def test_a_stored_file_is_found_in_any_spelling(start, spelling):
    text = orjson.dumps(long("anthropic", FILE)).replace(b'"file_id"', spelling)
    assert post(start(api="anthropic"), "anthropic", text).json()["error"]["code"] == "stored_id_refused"


@pytest.mark.parametrize(
    ("api", "turn"),
    [
        ("anthropic", {"role": "user", "content": [IMAGE]}),
        ("gemini", {"parts": [{"inline_data": {"mime_type": "image/png", "data": "AAAA"}}]}),
        ("openai-chat", {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,A"}}]}),
        ("openai-chat", {"role": "user", "content": [{"type": "video_url"}]}),
        ("openai-chat", {"role": "user", "content": [{"file": {"file_id": "file_1"}}]}),
        ("openai-chat", {"role": "user", "content": [{"type": "text", "content": [{"type": "input_audio"}]}]}),
        ("openai-chat", {"role": "assistant", "audio": {"id": "audio_1"}}),
        ("openai-responses", {"role": "user", "content": [{"type": "input_image", "image_url": "data:,A"}]}),
        ("openai-responses", {"role": "user", "content": [{"type": "input_file", "file_url": "https://a.test"}]}),
        ("openai-responses", {"id": "msg_1"}),
        ("openai-responses", {"type": "additional_tools", "tools": [{"type": "web_search"}]}),
    ],
)
def test_only_turns_of_text_are_left_unread(api, turn):
    body, format = long(api), FORMATS[api]
    if api == "openai-chat":
        body["messages"] += [{"role": "user", "content": [{"type": "text", "text": "Go on."}]}, {"content": None}]
    skimmed = ModelRequest.skimmed(format, orjson.dumps(body), {})
    assert skimmed.bounds == format.bounds(body)
    assert orjson.loads(skimmed.encode(skimmed.outline)) == skimmed.body == body
    body[format.turns_key].append(turn)
    assert format.bounds(body) != skimmed.bounds
    assert ModelRequest.skimmed(format, orjson.dumps(body), {}) is None


def test_a_second_model_or_cap_cannot_ride_along(start, provider):
    text = b'{"model":"dear","max_tokens":999999,' + orjson.dumps(long())[1:]
    assert post(start(api="anthropic"), "anthropic", text).status_code == 200
    skimmed = ModelRequest.skimmed(FORMATS["anthropic"], text, {})
    assert b"dear" not in skimmed.encode(skimmed.outline)[:100] and skimmed.bounds.cap == 8000


@pytest.mark.parametrize("api", FORMATS)
def test_choosing_a_deployment_leaves_it_unread_and_keeps_it_where_it_began(api):
    skimmed = ModelRequest.skimmed(FORMATS[api], orjson.dumps(long(api)), {})
    short = ModelRequest(FORMATS[api], agent_traffic.request(api, "fast", 2, is_streamed=False))
    assert conversation_key("app", skimmed) == conversation_key("app", short)
    assert isinstance(skimmed.outline[FORMATS[api].turns_key], orjson.Fragment)
    other = ModelRequest.skimmed(FORMATS[api], orjson.dumps(long(api)).replace(b"Fix it.", b"Test it."), {})
    assert conversation_key("app", other) != conversation_key("app", short)

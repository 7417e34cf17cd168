"""The scripted provider against the vendors' recordings and their own SDKs."""

import base64
import json

import anthropic
import httpx2
import openai
import pytest
from google import genai

from broker.testing import Turn, calls, fails, out_of_credit, overflows, rate_limited, says
from broker.testing.provider import API_KEY
from tests.support.recordings import exchanges, vendor_of

HEADERS = {"authorization": f"Bearer {API_KEY}", "anthropic-version": "2023-06-01"}
PATHS = {
    "openai-chat": "/v1/chat/completions",
    "openai-responses": "/v1/responses",
    "anthropic": "/v1/messages",
    "gemini": "/v1beta/models/{model}:generateContent",
}
HELLO = {"role": "user", "content": "Hello"}
OBJECT = {"type": "object", "properties": {}}
TWO_CALLS = Turn("Looking.", [("a", {"n": 1}), ("b", {"n": 2})], thinking="Hmm.", cache_read_tokens=7)


@pytest.fixture
def post(provider):
    with httpx2.Client(base_url=provider.url, headers=HEADERS, trust_env=False) as client:

        def post(api, body, model="m"):
            usual = {"gemini": {}, "anthropic": {"model": model, "max_tokens": 2000}}.get(api, {"model": model})
            return client.post(PATHS[api].format(model=model), json=usual | body)

        yield post


def gpt(provider, key=API_KEY):
    return openai.OpenAI(base_url=f"{provider.url}/v1", api_key=key, max_retries=0)


def claude(provider, key=API_KEY):
    return anthropic.Anthropic(base_url=provider.url, api_key=key, max_retries=0)


def gemini(provider, key=API_KEY):
    return genai.Client(api_key=key, http_options={"base_url": provider.url})


def test_it_takes_and_refuses_what_the_vendors_did_in_the_recordings(provider, post):
    # These failed for a reason outside the request: a quota, a web site, or what the model went on to write.
    unknowable = ("rate-limited upstream", "Cannot fetch content", "tool_use_failed")
    provider.retired = ()
    provider.models = list({e["model"] for e in exchanges() if e["status"] == 200})
    wrong, refused = [], 0
    for exchange in exchanges():
        provider.vendor = vendor_of(exchange)
        reply = post(exchange["api"], exchange["request"], exchange["model"])
        if exchange["status"] != 200 and any(reason in exchange["reply"] for reason in unknowable):
            continue
        refused += not reply.is_success
        if reply.is_success != (exchange["status"] == 200):
            wrong.append((exchange["conversation"], exchange["model"], reply.text[:200]))
    assert not wrong, "\n".join(map(str, wrong))
    assert (len(exchanges()), refused) == (791, 9)


def chat_tool(schema):
    return {"messages": [HELLO], "tools": [{"type": "function", "function": {"name": "t", "parameters": schema}}]}


def chat_step(*after, id="abcdefghi", arguments="{}", **fields):
    call = {"id": id, "type": "function", "function": {"name": "t", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": id, "content": "ok"}
    return {"messages": [HELLO, {"role": "assistant", "tool_calls": [call], **fields}, result, *after]}


def claude_says(*blocks):
    return {"messages": [HELLO, {"role": "assistant", "content": list(blocks)}, HELLO]}


def gemini_turns(*parts):
    turns = [{"role": ("user", "model")[n % 2], "parts": [part]} for n, part in enumerate([{"text": "Hi"}, *parts])]
    return {"contents": turns}


GEMINI_CALL, GEMINI_RESULT = {"functionCall": {"name": "t"}}, {"functionResponse": {"name": "t", "response": {}}}
REASONING = {"type": "reasoning", "id": "rs_1", "summary": []}
REFUSALS = [
    ("plain", "openai-chat", {"messages": [HELLO], "model": "gpt-5-mini"}, "does not exist"),
    ("plain", "openai-chat", chat_tool(OBJECT) | {"model": "gpt-6.1-terra"}, "use /v1/responses"),
    ("plain", "openai-chat", chat_tool(OBJECT | {"anyOf": []}), "at the top level"),
    ("plain", "openai-chat", chat_tool({"type": "object"}), "missing properties"),
    ("plain", "openai-chat", chat_tool(OBJECT | {"properties": {"a": {"type": "array"}}}), "missing items"),
    ("plain", "openai-chat", {"messages": chat_step()["messages"][:2]}, "must be followed by tool messages"),
    ("plain", "openai-chat", {"messages": chat_step()["messages"][::2]}, "must be a response"),
    ("plain", "openai-chat", chat_step(id=""), "empty string"),
    ("plain", "openai-chat", {}, "missing"),
    ("openai", "openai-chat", {"messages": [HELLO], "model": "gpt-5.4", "max_tokens": 9}, "max_completion_tokens"),
    ("gemini", "openai-chat", chat_tool(OBJECT | {"$defs": {}}), "Unknown name"),
    ("gemini", "openai-chat", chat_step(), "thought_signature"),
    ("vllm", "openai-chat", {"messages": [HELLO], "max_tokens": 16_000}, "is too large"),
    ("llama.cpp", "openai-chat", chat_step(arguments='{"a": 9'), "Failed to parse"),
    ("mistral", "openai-chat", chat_step(HELLO), "after role 'tool'"),
    ("mistral", "openai-chat", chat_step(id="call_1"), "length 9"),
    ("kimi", "openai-chat", {"messages": [HELLO, {"role": "assistant", "content": ""}, HELLO]}, "either content"),
    ("deepseek", "openai-chat", chat_step(), "Missing `reasoning_content`"),
    ("groq", "openai-chat", chat_step(reasoning_content="Hmm."), "unsupported"),
    ("plain", "openai-responses", {"input": [HELLO, REASONING, HELLO]}, "required following item"),
    ("plain", "openai-responses", {"input": [REASONING, {"role": "assistant"}], "store": False}, "not persisted"),
    ("plain", "openai-responses", {"input": [{"type": "function_call", "call_id": "c"}]}, "No tool output"),
    ("plain", "openai-responses", {"input": "Hi", "max_output_tokens": 15}, "below minimum"),
    ("anthropic", "openai-responses", {"input": "Hi"}, "Invalid URL"),
    (
        "plain",
        "anthropic",
        {"messages": [HELLO], "tools": [{"name": "t", "input_schema": OBJECT | {"oneOf": []}}]},
        "top",
    ),
    ("plain", "anthropic", claude_says(), "non-empty content"),
    ("plain", "anthropic", claude_says({"type": "text", "text": "\n"}), "non-whitespace"),
    ("plain", "anthropic", claude_says({"type": "thinking", "thinking": "", "signature": "s"}), "final block"),
    ("plain", "anthropic", claude_says({"type": "tool_use", "id": "c", "name": "t", "input": {}}), "without"),
    ("plain", "anthropic", {"messages": [HELLO], "thinking": {"type": "enabled", "budget_tokens": 2000}}, "greater"),
    ("plain", "anthropic", {"messages": [HELLO], "max_tokens": 128_001}, "the most"),
    ("plain", "gemini", gemini_turns(GEMINI_CALL, GEMINI_RESULT), "thought_signature"),
    ("plain", "gemini", gemini_turns(GEMINI_CALL, {"text": "Hi"}), "number of function response"),
    ("plain", "gemini", {"contents": [{"role": "user", "parts": []}]}, "must not be empty"),
    ("plain", "gemini", gemini_turns() | {"temperature": 0}, "Unknown name"),
]


def test_it_refuses_what_each_vendor_refuses(provider, post):
    provider.context_tokens = 8192
    for vendor, api, body, words in REFUSALS:
        provider.vendor = vendor
        reply = post(api, body)
        assert not reply.is_success and words in reply.text, (vendor, body, reply.text)
    assert (len(provider.refused), provider.asked) == (len(REFUSALS), [])


def test_a_thinking_block_is_bound_to_all_that_came_before_it(provider, post):
    provider.script = [says("Hi", thinking="Hmm.")]
    again = claude_says(*post("anthropic", {"messages": [HELLO]}).json()["content"])
    assert post("anthropic", again | {"cache_control": {"type": "ephemeral"}}).is_success
    dropping = {"thinking": {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}}
    for change in (
        {"system": "Be brief."},
        {"tools": [{"name": "t", "input_schema": OBJECT}]},
        {"messages": [HELLO | {"content": "Hey"}, *again["messages"][1:]]},
    ):
        assert "bound to a different conversation" in post("anthropic", again | change).text
        assert post("anthropic", again | change | dropping).is_success
        assert post("anthropic", again | change, "claude-haiku-4-5").is_success


def test_the_official_sdks_read_thinking_and_parallel_calls_from_its_streams(provider):
    provider.script = [TWO_CALLS]
    with gpt(provider).chat.completions.stream(model="m", messages=[HELLO]) as stream:
        message = stream.get_final_completion().choices[0].message
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == [{"n": 1}, {"n": 2}]
    with gpt(provider).responses.stream(model="m", input="Hello") as stream:
        output = stream.get_final_response().output
    assert [item.type for item in output] == ["reasoning", "message", "function_call", "function_call"]
    with claude(provider).messages.stream(model="m", max_tokens=99, messages=[HELLO]) as stream:
        thinking, text, _, second = stream.get_final_message().content
    assert (thinking.thinking, bool(thinking.signature), text.text, second.input) == (
        "Hmm.",
        True,
        "Looking.",
        {"n": 2},
    )
    with gemini(provider) as client:
        *_, last = client.models.generate_content_stream(model="m", contents="Hello")
    assert [bool(part.thought_signature) for part in last.parts] == [True, False]


@pytest.mark.parametrize(
    ("vendor", "signs"),
    [
        ("ollama", ['"index":0}]', '"reasoning":"Hmm."']),
        ("gemini", ["thought_signature", '"finish_reason":"stop"']),
        ("mistral", ['"content":[{"type":"thinking"', '"num_cached_tokens":7']),
        ("kimi", ['"tool_calls","usage":', '"total_tokens":127,"cached_tokens":7']),
        ("groq", ['"x_groq":{"usage"']),
        ("deepseek", ['"prompt_cache_hit_tokens":7', ": keep-alive"]),
        ("openrouter", ['"cost":0.000889']),
    ],
)
def test_each_vendor_streams_in_its_own_way(provider, post, vendor, signs):
    provider.script, provider.vendor = [TWO_CALLS], vendor
    text = post("openai-chat", {"messages": [HELLO], "stream": True}).text
    assert [sign for sign in signs if sign not in text] == []


@pytest.mark.parametrize("text", ["", "Half an"])
def test_a_failure_inside_a_200_is_one_that_the_sdks_know_and_is_billed_only_after_text(provider, text):
    provider.script = [fails(529, "Overloaded", text=text, inside_200=True)]
    for provider.vendor in ("openrouter", "groq", "plain"):
        with pytest.raises(openai.APIError, match="Overloaded"):
            list(gpt(provider).chat.completions.create(model="m", messages=[HELLO], stream=True))
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
        list(claude(provider).messages.create(model="m", max_tokens=99, messages=[HELLO], stream=True))
    with gemini(provider) as client, pytest.raises(genai.errors.APIError, match="Overloaded"):
        list(client.models.generate_content_stream(model="m", contents="Hello"))
    *_, last = gpt(provider).responses.create(model="m", input="Hello", stream=True)
    assert (last.type, last.response.error.message) == ("response.failed", "Overloaded")
    assert len(provider.served) == (6 if text else 0)


def test_limits_are_reported_in_each_vendors_words(provider, post):
    hello = {"messages": [HELLO]}
    provider.script = [rate_limited(41)]
    assert post("anthropic", hello).headers["retry-after"] == "41"
    assert post("gemini", gemini_turns()).json()["error"]["details"][0]["retryDelay"] == "41s"
    provider.script = [out_of_credit()]
    assert post("openai-chat", hello).json()["error"]["code"] == "insufficient_quota"
    assert post("anthropic", hello).status_code == 400
    provider.script = [overflows()]
    assert "prompt is too long" in post("anthropic", hello).text
    provider.script, provider.context_tokens, provider.vendor = [says("ok")], 5, "xai"
    assert "maximum prompt length is 5 but the request contains 8" in post("openai-chat", hello).text
    provider.vendor = "ollama"
    assert post("openai-chat", hello).is_success


def test_a_call_that_the_cap_cuts_off_has_broken_arguments(provider, post):
    provider.script = [calls("t", {"path": "a.txt"}, output_tokens=99)]
    [choice] = post("openai-chat", {"messages": [HELLO], "max_tokens": 9}).json()["choices"]
    assert (choice["finish_reason"], choice["message"]["tool_calls"][0]["function"]["arguments"]) == (
        "length",
        '{"path":',
    )


def test_it_lists_its_models_to_those_who_have_its_key(provider):
    provider.models = ["one", "two"]
    assert [model.id for model in gpt(provider).models.list()] == ["one", "two"]
    assert claude(provider).models.retrieve("two").max_input_tokens == 1_000_000
    with gemini(provider) as client:
        assert [model.name for model in client.models.list()] == ["models/one", "models/two"]
    with pytest.raises(openai.NotFoundError):
        gpt(provider).models.retrieve("three")
    with pytest.raises(anthropic.AuthenticationError):
        claude(provider, "wrong").models.list()
    with gemini(provider, "wrong") as client, pytest.raises(genai.errors.ClientError, match=r"400.*API_KEY_INVALID"):
        client.models.generate_content(model="one", contents="Hello")


def test_a_prefix_is_cached_and_a_count_agrees_with_the_bill(provider, post):
    provider.counts_tokens, client = True, claude(provider)
    long = {"role": "user", "content": "word " * 2000}
    grown = [long, {"role": "assistant", "content": "Done."}, HELLO]

    def bill(messages, **options):
        usage = client.messages.create(model="m", max_tokens=99, messages=messages, **options).usage
        return usage.input_tokens, usage.cache_read_input_tokens, usage.cache_creation_input_tokens

    first, second = (client.messages.count_tokens(model="m", messages=m).input_tokens for m in ([long], grown))
    cached = {"cache_control": {"type": "ephemeral"}}
    assert bill([long]) == (first, 0, 0)
    assert bill([long], **cached) == (0, 0, first)
    assert bill(grown, **cached) == (0, first, second - first)
    assert bill(grown, system="Changed.", **cached)[1] == 0

    hits = [post("openai-chat", {"messages": m}).json()["usage"]["prompt_tokens_details"] for m in ([long], grown)]
    assert [hit["cached_tokens"] for hit in hits] == [0, 2432]

    pdf = base64.b64encode(b"%PDF-1.4 /Type /Pages /Type /Page /Type /Page").decode()
    document = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": pdf}}
    assert 4000 < bill([{"role": "user", "content": [document]}])[0] < 4100

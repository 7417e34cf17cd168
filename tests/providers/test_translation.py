"""A caller of one format on a strict provider of another."""

import json
import subprocess
import sys
from itertools import permutations
from types import SimpleNamespace

import pytest

from broker.errors import BrokerError
from broker.executor import ModelInfo
from broker.providers.formats import FORMATS
from broker.providers.request import ModelRequest
from broker.providers.translation import MARK, for_deployment
from broker.providers.translation.callers import base
from broker.providers.translation.history import signature_for
from broker.testing import Turn, calls, fails, says
from broker.testing.dialects.base import THOUGHT_SIGNATURE
from broker.testing.script import overflows
from tests.support import PRICE, assert_nothing_held, billed, events_of, ledger, submit, total

CHAT, RESPONSES, ANTHROPIC, GEMINI = FORMATS
NAMES = {CHAT: "deepseek-chat", RESPONSES: "gpt-5.5", ANTHROPIC: "claude-opus-5-5", GEMINI: "gemini-3.8-flash"}
PAIRS = list(permutations(FORMATS, 2))
RING = [(CHAT, ANTHROPIC), (ANTHROPIC, RESPONSES), (RESPONSES, GEMINI), (GEMINI, CHAT)]
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
ADD = {"name": "add", "description": "Adds."}
HELLO = [{"role": "user", "content": "Hello"}]
OPENINGS = {
    CHAT: {"messages": HELLO, "tools": [{"type": "function", "function": ADD | {"parameters": SCHEMA}}]},
    RESPONSES: {"input": HELLO, "tools": [ADD | {"type": "function", "parameters": SCHEMA}], "store": False},
    ANTHROPIC: {"messages": HELLO, "tools": [ADD | {"input_schema": SCHEMA}], "max_tokens": 4000},
    GEMINI: {
        "contents": [{"role": "user", "parts": [{"text": "Hello"}]}],
        "tools": [{"functionDeclarations": [ADD | {"parametersJsonSchema": SCHEMA}]}],
    },
}
LONG_NUMBER = 89440000000000000000001


@pytest.fixture
def serve(start, provider):
    """A broker with a model of each format, under that format's name."""

    def serve(rules="", fallbacks=None, **sections):
        models = {api: {"provider": api, "name": name, "price": PRICE} for api, name in NAMES.items()}
        for api, spares in (fallbacks or {}).items():
            models[api]["fallbacks"] = spares
        providers = {api: provider.config(api) | {"retries": 0} for api in FORMATS}
        return start(rules, providers=providers, models=models, **{"executors": {}} | sections)

    return serve


def call_of(api, model, stream, fields):
    if api == GEMINI:
        method = "streamGenerateContent?alt=sse" if stream else "generateContent"
        return {"url": f"/llm/v1beta/models/{model}:{method}", "json": OPENINGS[api] | fields}
    body = OPENINGS[api] | {"model": model, "stream": stream} | fields
    return {"url": "/llm" + FORMATS[api].call_paths[0], "json": body}


def post(broker, api, model, stream=False, **fields):
    return broker.client("app").post(**call_of(api, model, stream, fields))


def answer(api, response):
    assert response.status_code == 200, response.text
    if response.headers["content-type"] == "application/json":
        return response.json()
    assembler = FORMATS[api].assembler({}, None)
    for line in response.text.splitlines():
        if line.startswith("data: "):
            assembler.feed(line[6:].encode())
    assert assembler.is_whole()
    return assembler.reply()


def with_results(api, reply):
    """The conversation as an agent goes on with it. The calls are answered in reverse, each with its own argument."""
    if api == CHAT:
        said = [reply["choices"][0]["message"]]
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": call["function"]["arguments"]}
            for call in said[0]["tool_calls"][::-1]
        ]
    elif api == RESPONSES:
        said = reply["output"]
        results = [
            {"type": "function_call_output", "call_id": item["call_id"], "output": item["arguments"]}
            for item in said[::-1]
            if "call_id" in item
        ]
    elif api == ANTHROPIC:
        said = [{"role": "assistant", "content": reply["content"]}]
        uses = [block for block in reply["content"][::-1] if block["type"] == "tool_use"]
        blocks = [{"type": "tool_result", "tool_use_id": b["id"], "content": json.dumps(b["input"])} for b in uses]
        results = [{"role": "user", "content": blocks}]
    else:
        said = [reply["candidates"][0]["content"]]
        uses = [part["functionCall"] for part in said[0]["parts"][::-1] if "functionCall" in part]
        parts = [{"functionResponse": {"id": c["id"], "name": c["name"], "response": c["args"]}} for c in uses]
        results = [{"role": "user", "parts": parts}]
    key = FORMATS[api].turns_key
    return {key: [*OPENINGS[api][key], *said, *results]}


def translated(api, target, name=None, **fields):
    model = SimpleNamespace(info=ModelInfo("fast", name or NAMES[target], [target], 10**6, 16_000))
    return for_deployment(ModelRequest(FORMATS[api], OPENINGS[api] | fields), model)


@pytest.mark.parametrize("stream", [False, True])
def test_parallel_calls_and_reasoning_go_round_between_all_formats(serve, provider, stream):
    broker, thought = serve(), "Two sums."
    turn = Turn("Adding.", [("add", {"n": 1}), ("add", {"n": LONG_NUMBER})], thinking=thought, cache_read_tokens=70)
    provider.script = lambda asked: says("Done.") if asked.step else turn
    given_back = {CHAT: thought, RESPONSES: thought.encode().hex(), ANTHROPIC: '"signature"', GEMINI: THOUGHT_SIGNATURE}
    for api, target in PAIRS:
        first = answer(api, post(broker, api, target, stream))
        assert "Done." in json.dumps(answer(api, post(broker, api, target, stream, **with_results(api, first))))
        asked = provider.asked[-1]
        assert (asked.api, [json.loads(r)["n"] for r in asked.tool_results]) == (target, [1, LONG_NUMBER]), api
        assert given_back[target] in json.dumps(asked.body) and MARK not in json.dumps(asked.body)
    assert total(ledger(broker)) == billed(provider)
    assert_nothing_held(broker)


def test_a_caller_may_change_its_instructions_after_claude_has_thought(serve, provider):
    broker = serve()
    provider.script = lambda asked: says("Done.") if asked.step else calls("add", {"n": 1}, thinking="Hm.")
    first = answer(RESPONSES, post(broker, RESPONSES, ANTHROPIC))
    answer(RESPONSES, post(broker, RESPONSES, ANTHROPIC, instructions="Be brief.", **with_results(RESPONSES, first)))
    assert provider.asked[1].headers["anthropic-beta"].startswith("thinking-binding")


def test_a_fallback_crosses_formats_and_the_conversation_goes_back(serve, provider):
    broker = serve(fallbacks={api: [target] for api, target in RING})
    for api, target in RING:
        turns = [fails(503), calls("add", {"n": 1}, thinking="Hm."), says("Done.")]
        provider.script = lambda asked, turns=turns: turns.pop(0)
        first = answer(api, post(broker, api, api))
        answer(api, post(broker, api, api, **with_results(api, first)))
        assert [asked.api for asked in provider.asked[-3:]] == [api, target, api]
        assert MARK in json.dumps(first) and MARK not in json.dumps(provider.asked[-1].body)


def test_a_fallback_that_cannot_carry_the_request_is_passed_over(serve, provider):
    provider.script = lambda asked: fails(503) if asked.api == ANTHROPIC else says("Here.")
    broker = serve(fallbacks={ANTHROPIC: [RESPONSES, GEMINI]})
    assert post(broker, ANTHROPIC, ANTHROPIC, stop_sequences=["END"]).json()["model"] == GEMINI


def test_the_journal_keeps_the_callers_format(serve, provider):
    script = [calls("write_file", {"path": "a", "content": "b"}, thinking="Hm."), says("Done.")]
    provider.script = lambda asked: fails(503) if asked.api == CHAT else script[asked.step]
    broker = serve(fallbacks={CHAT: [ANTHROPIC]}, executors={"loop": {"adapter": "loop", "model": CHAT}})
    task = submit(broker)
    assert (task["status"], task["output"]) == ("succeeded", "Done.")
    assert {event["data"]["api"] for event in events_of(broker, task, "model.requested")} == {CHAT}
    replies = [event["data"]["reply"] for event in events_of(broker, task, "model.replied")]
    assert [reply["choices"][0]["finish_reason"] for reply in replies] == ["tool_calls", "stop"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_stays_a_failure_in_the_callers_format(serve, provider, stream):
    broker = serve()
    for api, target in PAIRS:
        provider.script = [fails(429, "Slow down.", headers={"retry-after": "7"})]
        refused = post(broker, api, target, stream)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "7")
        shape = FORMATS[api].error(BrokerError(429, "", ""))
        assert (refused.json().keys(), refused.json()["error"].keys()) == (shape.keys(), shape["error"].keys())
        assert "Slow down." in refused.json()["error"]["message"]

        provider.script = [fails(500, text="Half an ans", inside_200=True, chunk_delay_s=0.01)]
        broken = post(broker, api, target, stream)
        last = json.loads(broken.text.strip().rpartition("data: ")[2])
        assert last["error"]["message"] and (stream or broken.status_code >= 500)
        assert not any(end in broken.text for end in ("[DONE]", "message_stop", "response.completed", '"STOP"'))
    assert_nothing_held(broker)


def test_an_overflow_is_put_in_the_words_that_the_agent_knows(serve, provider):
    broker, provider.script = serve(), [overflows()]
    assert post(broker, ANTHROPIC, GEMINI).json()["error"]["message"].startswith("prompt is too long")
    assert post(broker, CHAT, ANTHROPIC).json()["error"]["code"] == "context_length_exceeded"
    events = [json.loads(line[6:]) for line in post(broker, RESPONSES, CHAT, True).text.splitlines() if "{" in line]
    assert (events[1]["type"], events[1]["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


def test_a_call_that_is_cut_off_or_malformed_is_not_passed_on_as_whole(serve, provider):
    broker, provider.script = serve(), [calls("add", {"n": 1}, output_tokens=900)]
    [choice] = post(broker, CHAT, ANTHROPIC, max_tokens=300).json()["choices"]
    assert (choice["finish_reason"], choice["message"].get("tool_calls")) == ("length", None)
    provider.script = [calls("add", '{"n": ')]
    assert post(broker, ANTHROPIC, CHAT).json()["content"][0]["input"] == {"INVALID_JSON": '{"n": '}
    malformed = post(broker, ANTHROPIC, GEMINI)
    assert malformed.status_code == 502 and "MALFORMED_FUNCTION_CALL" in malformed.text
    provider.script = [says("Half", finish="some_new_reason")]
    assert {post(broker, api, target).status_code for api, target in RING if target != RESPONSES} == {502}
    assert total(ledger(broker)) == billed(provider)


def test_text_is_passed_on_before_the_reply_has_ended(serve, provider):
    broker = serve()
    for api, target in RING:
        provider.script = [says("First" + "." * 995, chunks=200, chunk_delay_s=0.5)]
        with broker.client("app").stream("POST", **call_of(api, target, True, {})) as reply:
            line = next(line for line in reply.iter_lines() if "First" in line)
        assert "First." not in line


def test_a_stream_is_kept_alive_while_a_call_is_written(serve, provider, monkeypatch):
    monkeypatch.setattr(base, "KEEP_ALIVE_S", 0)
    broker, provider.script = serve(), [calls("add", {"n": 1}, chunk_delay_s=0.02)]
    assert "event: ping" in post(broker, ANTHROPIC, RESPONSES, True).text
    assert "event: response.in_progress" in post(broker, RESPONSES, ANTHROPIC, True).text


def test_free_form_tools_namespaces_and_odd_names_come_back_as_they_were_declared(serve, provider):
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "start: /.+/"}}
    tools = [patch, {"type": "namespace", "name": "crm", "tools": [{"type": "function", "name": "find." + "x" * 70}]}]
    provider.script = lambda asked: Turn(tool_calls=[(asked.tools[0], {"input": "*** a\n"}), (asked.tools[1], {})])
    free, named = answer(RESPONSES, post(serve(), RESPONSES, ANTHROPIC, True, tools=tools))["output"]
    assert (free["type"], free["name"], free["input"]) == ("custom_tool_call", "patch", "*** a\n")
    assert (named["namespace"], named["name"]) == ("crm", "find." + "x" * 70)
    assert "start: /.+/" in json.dumps(provider.asked[0].body["tools"])


def test_what_changes_the_meaning_is_refused_by_name_and_the_rest_is_recorded(serve, provider):
    broker = serve("p, app, call, tool/provider.web_search, allow")
    stored = [{"role": "user", "content": [{"type": "document", "source": {"type": "file", "file_id": "file_1"}}]}]
    for api, target, fields, name in [
        (ANTHROPIC, GEMINI, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search"),
        (ANTHROPIC, CHAT, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        (ANTHROPIC, RESPONSES, {"messages": stored}, "file_1"),
        (ANTHROPIC, CHAT, {"messages": [*HELLO, {"role": "assistant", "content": "{"}]}, "assistant's answer"),
        (RESPONSES, CHAT, {"previous_response_id": "resp_1"}, "resp_1"),
        (CHAT, GEMINI, {"n": 2}, "several answers"),
        (CHAT, RESPONSES, {"stop": "END"}, "stop sequences"),
        (GEMINI, CHAT, {"generation_config": {"response_modalities": ["IMAGE"]}}, "responseModalities"),
        (CHAT, ANTHROPIC, {"messages": [{"content": "Hi"}]}, "'role' is missing"),
        (CHAT, ANTHROPIC, {"messages": [{"role": "tool", "tool_call_id": "a", "content": "b"}]}, "one result"),
    ]:
        refused = post(broker, api, target, **fields)
        assert refused.status_code == 400 and name in refused.json()["error"]["message"], refused.text
    assert provider.asked == []

    # These would have a chat server search the web or charge more, if they reached it.
    post(broker, ANTHROPIC, CHAT, top_k=3, web_search_options={}, service_tier="priority")
    assert provider.asked[0].body.keys() == {"model", "messages", "tools", "max_tokens"}
    [row] = ledger(broker)
    assert row["detail"]["translated_from"] == ANTHROPIC
    assert row["detail"]["dropped"] == ["service_tier", "top_k", "web_search_options"]


def test_a_signature_cannot_bring_in_what_the_provider_stores(serve, provider):
    broker, provider.script = serve(), [calls("add", {"n": 1}, thinking="Hm.")]
    first = post(broker, ANTHROPIC, RESPONSES).json()
    first["content"][0]["data"] = signature_for(f"{RESPONSES}/{RESPONSES}", [{"id": "rs_of_another", "summary": []}])
    refused = post(broker, ANTHROPIC, RESPONSES, **with_results(ANTHROPIC, first))
    assert (refused.status_code, refused.json()["error"]["code"]) == (403, "stored_id_refused")


def test_tokens_are_counted_across_formats(serve, provider):
    client, body = serve().client("app"), {"messages": [{"role": "user", "content": "word " * 800}]}
    for target in (GEMINI, RESPONSES, CHAT):
        counted = client.post("/llm/v1/messages/count_tokens", json=body | {"model": target}).json()
        assert counted.keys() == {"input_tokens"} and 800 <= counted["input_tokens"] < 1500
    assert client.post(f"/llm/v1beta/models/{ANTHROPIC}:countTokens", json=OPENINGS[GEMINI]).json()["totalTokens"]
    gemini, responses, anthropic = provider.counted
    assert gemini["generateContentRequest"]["contents"] and responses["input"] and anthropic["messages"]


@pytest.mark.parametrize("target", [CHAT, RESPONSES, ANTHROPIC])
def test_images_and_documents_are_carried_and_held_as_such(target):
    blobs = [{"inlineData": {"mimeType": type, "data": "ab-_"}} for type in ("image/png", "application/pdf")]
    parts = [*blobs, {"inline_data": {"mime_type": "text/plain", "data": "Tm90ZXM="}}]
    request = translated(GEMINI, target, contents=[{"parts": parts}])
    assert (request.bounds.images, len(request.bounds.documents)) == (1, 1)
    assert json.dumps(request.body).count("ab+/") == 2 and "Notes" in json.dumps(request.body)


@pytest.mark.parametrize("target", [CHAT, RESPONSES, GEMINI])
def test_an_image_in_a_result_reaches_the_model(target):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "abcd"}}
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "add", "input": {}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [image]}]}
    assert translated(ANTHROPIC, target, messages=[*HELLO, call, result]).bounds.images == 1


def test_structured_output_and_effort_are_put_as_each_model_takes_them():
    shape = {"type": "OBJECT", "properties": {"n": {"type": "INTEGER"}}, "required": ["n"]}
    config = {"responseMimeType": "application/json", "responseSchema": shape, "temperature": 1.5}
    asked = {"generationConfig": config | {"thinkingConfig": {"thinkingBudget": 3000}}}
    closed = SCHEMA | {"additionalProperties": False}

    body = translated(GEMINI, RESPONSES, **asked).body
    assert body["text"]["format"] == {"type": "json_schema", "name": "answer", "schema": closed, "strict": True}
    assert body["reasoning"] == {"effort": "medium"} and "temperature" not in body
    body = translated(GEMINI, ANTHROPIC, **asked).body
    assert body["output_config"] == {"effort": "medium", "format": {"type": "json_schema", "schema": closed}}
    assert translated(GEMINI, ANTHROPIC, "claude-haiku-4-5", **asked).body["thinking"]["budget_tokens"] == 3000
    assert translated(GEMINI, CHAT, "gpt-6.1-terra", **asked).body["reasoning_effort"] == "none"
    unthinking = {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}
    assert translated(ANTHROPIC, RESPONSES, **unthinking).body["reasoning"] == {"effort": "low"}
    shape = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
    config = translated(CHAT, GEMINI, response_format=shape, reasoning_effort="minimal").body["generationConfig"]
    assert (config["responseJsonSchema"], config["thinkingConfig"]["thinkingLevel"]) == (SCHEMA, "LOW")


def test_claude_gets_cache_marks_for_a_conversation_and_keeps_the_callers_own():
    def marks(**fields):
        return [
            b.get("cache_control") for m in translated(CHAT, ANTHROPIC, **fields).body["messages"] for b in m["content"]
        ]

    own, more = {"type": "ephemeral", "ttl": "1h"}, [{"role": "assistant", "content": "Hi"}, *HELLO]
    assert marks(tools=[]) == [None]
    assert marks(messages=HELLO + more) == [{"type": "ephemeral"}, None, {"type": "ephemeral"}]
    marked = {"role": "user", "content": [{"type": "text", "text": "Hello", "cache_control": own}]}
    assert marks(messages=[marked, *more]) == [own, None, None]


def test_the_same_format_is_untouched_and_imports_no_translator():
    request = ModelRequest(FORMATS[CHAT], OPENINGS[CHAT])
    assert for_deployment(request, SimpleNamespace(info=ModelInfo("fast", "x", [RESPONSES, CHAT], 1, 1))) is request
    code = "import sys, broker.api.llm; print([name for name in sys.modules if '.translation.' in name])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"

"""Damaged requests and replies: passed on, translated and judged."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from broker.providers.endpoints.eventstream import EventStream
from broker.providers.endpoints.framing import ServerSentEvents
from broker.testing import Asked, Served, Turn
from broker.testing.dialects import DIALECTS
from tests.e2e.fuzz import damaged, edited, fuzz
from tests.support import PRICE, assert_nothing_held, sql
from tests.support.clouds import frame

SCHEMA = {
    "type": "object",
    "properties": {"command": {"anyOf": [{"$ref": "#/$defs/a"}]}},
    "$defs": {"a": {"enum": [1]}},
}
TOOL = {"name": "bash", "description": "Runs it.", "parameters": SCHEMA}
CALL = {"name": "bash", "arguments": '{"command": "ls"}'}
PNG = "iVBORw0KGgo="
IMAGE = f"data:image/png;base64,{PNG}"
SHAPE = {"name": "a", "schema": {"type": "object"}, "strict": True}
PATHS = {
    "openai-chat": "/v1/chat/completions",
    "openai-responses": "/v1/responses",
    "anthropic": "/v1/messages",
    "gemini": "/v1beta/models/{model}:streamGenerateContent",
}
REQUESTS = {
    "openai-chat": {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {
                "role": "user",
                "content": [{"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": {"url": IMAGE}}],
            },
            {"role": "assistant", "content": "So.", "tool_calls": [{"id": "c", "type": "function", "function": CALL}]},
            {"role": "tool", "tool_call_id": "c", "content": "a.txt"},
        ],
        "max_tokens": 5000,
        "n": 1,
        "temperature": 1,
        "reasoning_effort": "low",
        "stream_options": {"include_usage": True},
        "response_format": {"type": "json_schema", "json_schema": SHAPE},
        "tools": [{"type": "function", "function": TOOL}],
        "tool_choice": {"type": "function", "function": {"name": "bash"}},
    },
    "openai-responses": {
        "instructions": "Be brief.",
        "input": [
            {
                "role": "user",
                "content": [{"type": "input_text", "text": "Hi"}, {"type": "input_image", "image_url": IMAGE}],
            },
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}], "encrypted_content": "x"},
            {"type": "function_call", "call_id": "c", **CALL},
            {"type": "function_call_output", "call_id": "c", "output": "a.txt"},
        ],
        "max_output_tokens": 5000,
        "reasoning": {"effort": "low"},
        "text": {"format": {"type": "json_schema", **SHAPE}},
        "tools": [
            {"type": "function", **TOOL},
            {"type": "custom", "name": "exec", "format": {"type": "grammar", "syntax": "lark", "definition": "a"}},
            {"type": "namespace", "name": "crm", "tools": [{"type": "function", **TOOL}]},
        ],
        "tool_choice": "auto",
        "service_tier": "flex",
    },
    "anthropic": {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            {
                "role": "user",
                "content": [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}],
            },
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": "x"},
                    {"type": "tool_use", "id": "c", "name": "bash", "input": {"command": "ls"}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "a.txt"}]}
                ],
            },
        ],
        "max_tokens": 5000,
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {"type": "object"}}},
        "tools": [{"name": "bash", "input_schema": SCHEMA}],
        "tool_choice": {"type": "auto"},
    },
    "gemini": {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "contents": [
            {"role": "user", "parts": [{"text": "Hi"}, {"inlineData": {"mimeType": "image/png", "data": PNG}}]},
            {"role": "model", "parts": [{"functionCall": {"name": "bash", "args": {}}, "thoughtSignature": "eA=="}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "bash", "response": {"output": "a.txt"}}}]},
        ],
        "generationConfig": {
            "maxOutputTokens": 5000,
            "thinkingConfig": {"thinkingBudget": 1},
        },
        "tools": [{"functionDeclarations": [TOOL]}],
        "toolConfig": {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["bash"]}},
    },
}
FORBIDDEN = "rm -rf ."
RULES = "p, *, call, tool/shell, deny, args.command.startsWith('rm')\n"


@pytest.fixture
def raw_provider():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(server.reply.encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def replies(api, command):
    """A model's call of `bash`, as one document and as a stream's events."""
    asked = Asked(api, {"messages": [], "stream_options": {"include_usage": True}}, {}, "m", True, 500, 0, "", (), ())
    turn = Turn("Hello", [("bash", {"command": command})], cache_read_tokens=5, chunks=2, thinking="Hm.")
    dialect, served = DIALECTS[PATHS[api]], Served("id", asked, turn, 20)
    payloads = [line[6:] for event in dialect.stream(served) for line in event.splitlines() if line[:5] == "data:"]
    return dialect.reply(served), [json.loads(payload) for payload in payloads if payload != "[DONE]"]


@pytest.mark.parametrize("spoken", PATHS)
def test_a_damaged_reply_or_request_leaves_no_hold_open_and_nothing_free(start, raw_provider, spoken, no_crash):
    """Callers of each format meet a provider that speaks one of them."""
    url = f"http://127.0.0.1:{raw_provider.server_port}"
    broker = start(
        RULES,
        providers={"raw": {"api": spoken, "base_url": url, "retries": 0}},
        models={"fast": {"provider": "raw", "price": PRICE}},
        executors={},
    )

    def post(api, body, is_streamed, reply):
        if is_streamed:
            texts = [*map(json.dumps, reply), *["[DONE]"] * (spoken == "openai-chat")]
            raw_provider.reply = "".join(f"data: {text}\n\n" for text in texts)
        else:
            raw_provider.reply = json.dumps(reply)
        path = PATHS[api].format(model="fast") + "?alt=sse" * is_streamed
        answer = broker.client("app").post(
            "/llm" + (path if is_streamed else path.replace("streamG", "g")), json=body, timeout=30
        )
        no_crash(answer)
        return answer

    def request_in(api, is_streamed):
        return REQUESTS[api] | ({} if api == "gemini" else {"model": "fast", "stream": is_streamed})

    for api in PATHS:
        for is_streamed in (False, True):
            answer = post(api, request_in(api, is_streamed), is_streamed, replies(spoken, FORBIDDEN)[is_streamed])
            assert "does not allow" in answer.text and FORBIDDEN not in answer.text, answer.text

    @fuzz
    @given(st.sampled_from(list(PATHS)), st.booleans(), st.sampled_from(["ls", FORBIDDEN]), st.data())
    def check(api, is_streamed, command, data):
        request, reply = request_in(api, is_streamed), replies(spoken, command)[is_streamed]
        answer = post(api, request, is_streamed, damaged(data, reply))
        # A call that cannot be judged is refused, and an error inside a reply is the provider's 500.
        assert answer.status_code in (200, 403, 500, 502), answer.text
        post(api, damaged(data, request), is_streamed, reply)

    check()
    assert_nothing_held(broker)
    assert min(row["cost"] for row in sql(broker, "SELECT cost FROM ledger")) > 0


def test_a_streamed_call_that_the_last_event_leaves_out_is_judged(start, raw_provider):
    provider = {"api": "openai-responses", "base_url": f"http://127.0.0.1:{raw_provider.server_port}"}
    broker = start(RULES, providers={"raw": provider}, models={"fast": {"provider": "raw", "price": PRICE}})
    _, events = replies("openai-responses", FORBIDDEN)
    assert events[-1]["response"]["output"].pop()["type"] == "function_call"
    raw_provider.reply = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    request = REQUESTS["openai-responses"] | {"model": "fast", "stream": True}
    answer = broker.client("app").post("/llm/v1/responses", json=request).text
    assert "does not allow" in answer and FORBIDDEN not in answer


def in_pieces(framing, stream, cuts):
    edges = [0, *sorted(cut % (len(stream) + 1) for cut in cuts), len(stream)]
    return [event for start, end in pairwise(edges) for event in framing.events(stream[start:end])]


STREAM = 'event: a\ndata: {"a": 1}\n\n: idle\n\ndata: one\r\ndata:two\r\n\r\nerror: {"error": "no"}\n\ndata: [DONE]\n\n'
CUTS = st.lists(st.integers(0, 1000), max_size=8)


@fuzz
@given(edited(STREAM, ["\n", "\r\n", *'data: {}"\0é']), CUTS)
def test_a_stream_gives_the_same_data_however_it_is_cut(text, cuts):
    def data(cuts):
        return [data for _, data in in_pieces(ServerSentEvents(), text.encode(), cuts)]

    assert data(cuts) == data([])


@fuzz
@given(CUTS, st.integers(0, 10_000), st.integers(1, 255))
def test_bedrocks_stream_gives_whole_events_however_it_is_cut_and_none_that_is_damaged(cuts, place, bits):
    events = [json.dumps(event).encode() for event in replies("anthropic", "ls")[1]]
    stream = bytearray(b"".join(map(frame, events)))
    assert [data for _, data in in_pieces(EventStream(), bytes(stream), cuts)] == events
    stream[place % len(stream)] ^= bits
    with pytest.raises(ValueError, match="damaged"):
        in_pieces(EventStream(), bytes(stream), cuts)

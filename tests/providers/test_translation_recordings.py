"""Real providers' traffic, translated into each other format. The official SDKs and a strict provider judge it."""

import json
from collections import Counter
from types import SimpleNamespace

import anthropic
import openai
import pytest
from google import genai

from broker.errors import BrokerError
from broker.executor import ModelInfo
from broker.providers.formats import FORMATS
from broker.providers.request import ModelRequest
from broker.providers.translation import for_deployment
from broker.testing import VENDORS, Turn
from broker.testing.dialects import DIALECTS
from broker.testing.errors import Refused
from tests.support import PRICE, ledger
from tests.support.recordings import exchanges

HELLO = [{"role": "user", "content": "Hello"}]
MODELS = {"openai-chat": "gpt-5.5", "openai-responses": "gpt-5.5", "anthropic": "claude-haiku-4-5"}
MODELS |= {"gemini": "gemini-3.8-flash"}
TOKENS = ("basis", "cost_usd", "input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens")
# Groq's are errors inside a 200, Workers' are no replies at all, and Vertex's stop with UNEXPECTED_TOOL_CALL.
FAILED = {"openai-chat": ["groq", "groq", "workers", "workers"], "gemini": ["vertex"] * 3}
# A reply that was blocked, or that has nothing for a user.
EMPTY = {"openai-responses": 1, "gemini": 2}
# The rest are refused by name: most use a provider's tool, or something that it stores.
TAKEN = {"openai-chat": 392, "openai-responses": 530, "anthropic": 505, "gemini": 453}


class Sdks:
    """Asks through each official SDK. An answer is its text, its calls, and its tokens in and out."""

    def __init__(self, broker):
        options = {"api_key": broker.key("app"), "max_retries": 0, "_strict_response_validation": True}
        self.gpt = openai.OpenAI(base_url=f"{broker.url}/llm/v1", **options)
        self.claude = anthropic.Anthropic(base_url=f"{broker.url}/llm", **options)
        self.google = genai.Client(api_key=options["api_key"], http_options={"base_url": f"{broker.url}/llm"})

    def ask(self, api, streamed):
        return getattr(self, api.removeprefix("openai-"))(streamed)

    def chat(self, streamed):
        chat = self.gpt.chat.completions
        if streamed:
            with chat.stream(model="fast", messages=HELLO, stream_options={"include_usage": True}) as stream:
                reply = stream.until_done().current_completion_snapshot
        else:
            reply = chat.create(model="fast", messages=HELLO)
        message = reply.choices[0].message
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
        return message.content or "", calls, reply.usage.prompt_tokens, reply.usage.completion_tokens

    def responses(self, streamed):
        if streamed:
            with self.gpt.responses.stream(model="fast", input="Hello") as stream:
                events = list(stream)
            reply = events[-1].response
            assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == reply.output_text
        else:
            reply = self.gpt.responses.create(model="fast", input="Hello")
        calls = [(item.name, json.loads(item.arguments)) for item in reply.output if item.type == "function_call"]
        return reply.output_text, calls, reply.usage.input_tokens, reply.usage.output_tokens

    def anthropic(self, streamed):
        if streamed:
            with self.claude.messages.stream(model="fast", messages=HELLO, max_tokens=16_000) as stream:
                reply = stream.get_final_message()
        else:
            reply = self.claude.messages.create(model="fast", messages=HELLO, max_tokens=16_000)
        text, usage = "".join(block.text for block in reply.content if block.type == "text"), reply.usage
        calls = [(block.name, block.input) for block in reply.content if block.type == "tool_use"]
        read = usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens
        return text, calls, read, usage.output_tokens

    def gemini(self, streamed):
        models, asked = self.google.models, {"model": "fast", "contents": "Hello"}
        chunks = list(models.generate_content_stream(**asked)) if streamed else [models.generate_content(**asked)]
        parts, usage = [p for chunk in chunks for p in chunk.candidates[0].content.parts], chunks[-1].usage_metadata
        calls = [(part.function_call.name, part.function_call.args) for part in parts if part.function_call]
        output = usage.candidates_token_count + usage.thoughts_token_count
        return "".join(part.text or "" for part in parts), calls, usage.prompt_token_count, output


def strings_in(exchange):
    """All the text in a raw reply, found without the code under test."""
    raw, found = exchange["reply"], []
    lines = [line[5:] for line in raw.splitlines() if line.startswith("data: {")] if exchange["streamed"] else [raw]
    for line in lines:
        json.loads(line, object_hook=lambda holder: found.extend(v for v in holder.values() if isinstance(v, str)))
    return found


def ask_untranslated(broker, api, streamed):
    body, path = {"model": "fast", "stream": streamed, FORMATS[api].turns_key: HELLO}, FORMATS[api].call_paths[0]
    if api == "gemini":
        path = "/v1beta/models/fast:" + ("streamGenerateContent?alt=sse" if streamed else "generateContent")
    broker.client("app").post("/llm" + path, json=body)


@pytest.mark.parametrize("api", FORMATS)
def test_the_sdks_read_every_translated_reply_and_the_bill_is_the_same(start, provider, api):
    provider.strict = False
    broker = start(
        providers={"scripted": provider.config(api) | {"retries": 0}},
        models={"fast": {"provider": "scripted", "price": PRICE}},
        executors={},
    )
    sdks, others, answers, failed = Sdks(broker), [other for other in FORMATS if other != api], [], []
    recorded = [e for e in exchanges() if (e["api"], e["status"]) == (api, 200) and not e["request"].get("background")]
    empty = 0
    for exchange in recorded:
        provider.script = lambda asked, exchange=exchange: Turn(recorded=exchange["reply"])
        ask_untranslated(broker, api, exchange["streamed"])
        read = []
        for other in others:
            try:
                read.append(sdks.ask(other, exchange["streamed"]))
            except (openai.APIError, anthropic.APIError, genai.errors.APIError) as error:
                assert "Validation" not in type(error).__name__, error.__cause__
                read.append(None)
        assert read[0] == read[1] == read[2], exchange["conversation"]
        if read[0] is None:
            failed.append(exchange["vendor"])
            continue
        text, calls, *tokens = read[0]
        answers.append(tuple(tokens))
        strings = strings_in(exchange)
        assert not Counter(text) - Counter("".join(strings)) and all(name in strings for name, _ in calls)
        empty += not (text or calls)

    assert (sorted(failed), empty) == (FAILED.get(api, []), EMPTY.get(api, 0))
    by_call = [tuple(row[name] for name in TOKENS) for row in ledger(broker) if row["basis"] == "metered"]
    assert len(by_call) >= 4 * (len(answers) - 4)
    assert by_call == [row for row in by_call[::4] for _ in range(4)]
    # Anthropic's side passes are billed, and are not in its own counts either.
    shown = Counter(answers) - Counter((row[2], row[5]) for row in by_call[::4])
    assert shown.total() == 3 * (api == "anthropic")


@pytest.mark.parametrize("api", FORMATS)
def test_a_strict_provider_takes_every_translated_request(api):
    model = SimpleNamespace(info=ModelInfo("fast", MODELS[api], [api], 1_000_000, 16_000))
    dialect = next(dialect for dialect in DIALECTS.values() if dialect.api == api)
    taken, faults = 0, []
    for exchange in exchanges():
        if exchange["api"] == api or exchange["status"] != 200 or exchange["request"].get("background"):
            continue
        try:
            body = for_deployment(ModelRequest(FORMATS[exchange["api"]], exchange["request"]), model).body
        except BrokerError as error:
            faults += [] if error.code == "untranslatable" else [(exchange["conversation"], error.detail)]
            continue
        body = {name: value for name, value in body.items() if name != "stream" or api != "gemini"}
        try:
            asked = dialect.read(body, {"anthropic-version": "1"}, f"/models/{MODELS[api]}:generateContent")
            dialect.check(asked, VENDORS["plain"])
        except Refused as refusal:
            faults.append((exchange["conversation"], str(refusal)))
        taken += 1
    assert faults == []
    assert taken == TAKEN[api]

"""The gate in the meter, as the official SDKs meet it."""

import json

import anthropic
import openai
import pytest
from google import genai
from openai.lib.streaming.chat import ChatCompletionStreamState
from pydantic import TypeAdapter

from broker.api import llm
from broker.providers.formats import FORMATS
from broker.providers.formats.tool_calls.openai_responses import (
    NOT_RUN,
    NOT_RUN_RESULTS,
    ResponsesCalls,
    answer_withheld_calls,
)
from broker.providers.request import ModelRequest
from broker.testing import Turn, calls, says
from tests.sessions.conftest import RULES, decide, judged, pending
from tests.sessions.test_hooks import hook
from tests.support import billed, eventually, hanging_up, ledger, sql, total

APIS = ["openai-chat", "openai-responses", "anthropic", "gemini"]
TOOLS = {"bash": "command", "refund": "amount", "look_up": "order"}
SCHEMAS = {name: {"type": "object", "properties": {key: {}}} for name, key in TOOLS.items()}
HELLO = [{"role": "user", "content": "Hello"}]
NO_WAIT = {"Broker-Wait": "0"}
CHAT = {"model": "fast", "messages": HELLO}
CHAT["tools"] = [{"type": "function", "function": {"name": n, "parameters": s}} for n, s in SCHEMAS.items()]
RESPONSES = {"model": "fast", "tools": [{"type": "function", "name": "bash", "parameters": SCHEMAS["bash"]}]}
every_way = pytest.mark.parametrize(("api", "stream"), [(api, stream) for api in APIS for stream in (False, True)])


def ask(broker, api, stream, headers=None):
    """The text and the calls of a reply that ends as it should."""
    options = {"api_key": broker.key("app"), "max_retries": 0, "default_headers": headers}
    if api == "anthropic":
        messages = anthropic.Anthropic(base_url=f"{broker.url}/llm", **options).messages
        tools = [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()]
        request = {"model": "fast", "messages": HELLO, "max_tokens": 500, "tools": tools}
        if stream:
            with messages.stream(**request) as events:
                reply = events.get_final_message()
        else:
            reply = messages.create(**request)
        made = [(block.name, block.input) for block in reply.content if block.type == "tool_use"]
        assert reply.stop_reason == ("tool_use" if made else "end_turn")
        return "".join(block.text for block in reply.content if block.type == "text"), made
    if api == "gemini":
        declared = [{"name": name, "parameters_json_schema": schema} for name, schema in SCHEMAS.items()]
        request = {"model": "fast", "contents": "Hello", "config": {"tools": [{"function_declarations": declared}]}}
        http = {"base_url": f"{broker.url}/llm", "headers": headers}
        with genai.Client(api_key=broker.key("app"), http_options=http) as client:
            models = client.models
            chunks = [*models.generate_content_stream(**request)] if stream else [models.generate_content(**request)]
        assert chunks[-1].candidates[0].finish_reason == "STOP"
        parts = [part for chunk in chunks for part in chunk.parts or ()]
        made = [(part.function_call.name, part.function_call.args) for part in parts if part.function_call]
        return "".join(part.text or "" for part in parts), made
    client = openai.OpenAI(base_url=f"{broker.url}/llm/v1", **options)
    if api == "openai-responses":
        tools = [{"type": "function", "name": name, "parameters": schema} for name, schema in SCHEMAS.items()]
        request = {"model": "fast", "input": "Hello", "tools": tools}
        if stream:
            with client.responses.stream(**request) as events:
                done = [event.item.id for event in events if event.type == "response.output_item.done"]
                reply = events.get_final_response()
            assert done == [item.id for item in reply.output]
        else:
            reply = client.responses.create(**request)
        assert reply.status == "completed"
        return reply.output_text, [(i.name, json.loads(i.arguments)) for i in reply.output if i.type == "function_call"]
    if stream:
        state = ChatCompletionStreamState()
        for chunk in client.chat.completions.create(**CHAT, stream=True):
            state.handle_chunk(chunk)
        [choice] = state.get_final_completion().choices
    else:
        [choice] = client.chat.completions.create(**CHAT).choices
    made = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]
    assert choice.finish_reason == ("tool_calls" if made else "stop")
    return choice.message.content or "", made


def post(broker, body=CHAT, **options):
    return broker.client("app").post("/llm/v1/chat/completions", json=body, **options)


@every_way
def test_each_call_is_allowed_denied_or_held(start, provider, pool, monkeypatch, api, stream):
    monkeypatch.setattr(llm, "KEEP_ALIVE_S", 0.005)
    broker = start(RULES, api=api, executors={})
    provider.script = [calls("bash", {"command": "ls"}, text="Looking.")]
    assert ask(broker, api, stream) == ("Looking.", [("bash", {"command": "ls"})])

    provider.script = [Turn("Cleaning.", [("bash", {"command": "ls"}), ("bash", {"command": "rm -rf ."})])]
    text, made = ask(broker, api, stream)
    assert text.startswith("Cleaning.") and "args.command.startsWith('rm')" in text and made == []

    provider.script = [calls("refund", {"amount": 500})]
    waiting = pool.submit(ask, broker, api, stream)
    [approval] = pending(broker)
    assert (approval["tool"], approval["args"]) == ("client.refund", {"amount": 500})
    assert len(ledger(broker)) == 3 and not waiting.done()
    decide(broker, approval)
    assert waiting.result() == ("", [("refund", {"amount": 500})])

    waiting = pool.submit(ask, broker, api, stream)
    decide(broker, *pending(broker), "deny", reason="Offer a voucher")
    text, made = waiting.result()
    assert "lead refused this: Offer a voucher" in text and made == []

    assert judged(broker) == [("tool/shell", "allow"), ("tool/shell", "deny"), *[("tool/client.refund", "ask")] * 2]
    assert total(ledger(broker)) == billed(provider) and sql(broker, "SELECT * FROM kept_replies") == []


@every_way
def test_an_identical_retry_gets_the_kept_reply_once_it_is_approved(start, provider, api, stream):
    broker = start(RULES, api=api, executors={})
    provider.script = [calls("refund", {"amount": 500}, text="Refunding.")]
    first = ask(broker, api, stream, NO_WAIT)
    [approval] = pending(broker)
    assert approval["id"] in first[0] and first[1] == []
    assert ask(broker, api, stream, NO_WAIT) == first
    decide(broker, approval)
    assert ask(broker, api, stream, NO_WAIT) == ("Refunding.", [("refund", {"amount": 500})])
    assert len(provider.served) == len(ledger(broker)) == 1

    assert ask(broker, api, stream, NO_WAIT)[1] == []
    assert len(provider.served) == 2 and pending(broker)[0]["id"] != approval["id"]


@pytest.mark.parametrize("api", APIS)
def test_a_translated_stream_is_gated_in_the_callers_format(start, provider, api):
    broker = start(RULES, api="gemini" if api == "anthropic" else "anthropic", executors={})
    provider.script = [Turn("Cleaning.", [("look_up", {"order": 7}), ("bash", {"command": "rm -rf ."})])]
    text, made = ask(broker, api, True)
    assert "startsWith('rm')" in text and made in ([], [("look_up", {"order": 7})])


@pytest.mark.parametrize("api", APIS[:3])
def test_a_call_that_no_rule_could_match_is_not_kept_back(start, provider, api):
    broker = start(RULES, api=api, executors={})
    provider.script = [Turn(tool_calls=[("look_up", {"order": 7}), ("bash", {"command": "rm -rf ."})])]
    text, made = ask(broker, api, True)
    assert "startsWith('rm')" in text and made == [("look_up", {"order": 7})]
    assert judged(broker) == [("tool/shell", "deny")]


def test_text_streams_while_the_call_waits_and_the_line_is_kept_alive(start, provider, monkeypatch):
    monkeypatch.setattr(llm, "KEEP_ALIVE_S", 0.01)
    broker = start(RULES, executors={})
    provider.script = [calls("refund", {"amount": 500}, text="Refunding.", chunks=1)]
    with broker.client("app").stream("POST", "/llm/v1/chat/completions", json=CHAT | {"stream": True}) as reply:
        lines = reply.iter_lines()
        before = "".join(iter(lines.__next__, ": waiting"))
        assert "Refunding." in before and "refund" not in before
        decide(broker, *pending(broker))
        assert "refund" in "".join(lines)


def test_a_client_that_gives_up_wastes_no_approval_and_a_retry_takes_over(start, provider, pool):
    broker = start(RULES, executors={})
    provider.script = [calls("refund", {"amount": 500})]
    with hanging_up(broker.client("app"), "/llm/v1/chat/completions", CHAT):
        [approval] = pending(broker)
    waiters = []
    for _ in range(2):
        before = sql(broker, "SELECT holder FROM kept_replies")
        waiters.append(pool.submit(post, broker))
        eventually(lambda before=before: sql(broker, "SELECT holder FROM kept_replies") != before)
    decide(broker, approval)
    older, newer = (waiter.result() for waiter in waiters)
    assert older.headers["broker-withheld"] == "pending" and "tool_calls" not in older.json()["choices"][0]["message"]
    assert newer.json()["choices"][0]["finish_reason"] == "tool_calls" and len(provider.served) == 1


def test_a_plain_call_is_held_for_less_than_the_timeout_that_its_sdk_states(start, provider):
    broker = start(RULES, executors={})
    provider.script = [calls("refund", {"amount": 500})]
    assert post(broker, headers={"X-Stainless-Read-Timeout": "0.2"}).headers["broker-withheld"] == "pending"


def test_a_retry_is_known_though_its_long_turns_were_read_for_a_translation(start, provider):
    broker = start(RULES, executors={})
    provider.script = [calls("refund", {"amount": 500})]
    body = {"model": "fast", "max_tokens": 500, "tools": [{"name": "refund", "input_schema": SCHEMAS["refund"]}]}
    text = json.dumps(body | {"messages": [{"role": "user", "content": "Café " * 9000}]}, separators=",:")
    for _ in range(2):
        reply = broker.client("app").post("/llm/v1/messages", content=text, headers=NO_WAIT)
        assert reply.headers["broker-withheld"] == "pending"
    assert len(provider.served) == 1


def test_the_same_call_twice_in_a_reply_needs_two_approvals(start, provider):
    broker = start(RULES, executors={})
    provider.script = [Turn(tool_calls=[("refund", {"amount": 500})] * 2)]
    post(broker, headers=NO_WAIT)
    first, second = pending(broker, 2)
    decide(broker, first)
    assert post(broker, headers=NO_WAIT).headers["broker-withheld"] == "pending"
    decide(broker, second)
    assert len(post(broker).json()["choices"][0]["message"]["tool_calls"]) == 2


def test_with_a_hook_a_call_is_recorded_and_approved_once_and_the_header_opens_nothing(start, provider, pool):
    broker, hooked = start(RULES, executors={}), {"Broker-Hook": "1", "Broker-Session": "s1"}
    for command in ("ls", "git push"):
        provider.script = [calls("bash", {"command": command})]
        waiting = pool.submit(post, broker, headers=hooked)
        if command == "git push":
            decide(broker, *pending(broker))
        assert "broker-withheld" not in waiting.result().headers
        assert hook(broker, "bash", {"command": command}, "pi", headers=NO_WAIT) is None
    provider.script = [calls("bash", {"command": "rm -rf ."})]
    assert post(broker, headers=hooked).headers["broker-withheld"] == "denied"
    assert [effect for _, effect in judged(broker)] == ["allow", "ask", "deny"]
    assert hook(broker, "bash", {"command": "git push"}, "pi", headers=NO_WAIT)


def test_arguments_that_cannot_be_read_get_past_no_rule(start, provider):
    broker = start(RULES, executors={})
    provider.script = [calls("bash", '{"command": "rm -rf')]
    assert "cannot judge" in post(broker).json()["choices"][0]["message"]["content"]
    provider.script = [calls("bash", {"cmd": "rm -rf ."})]
    assert post(broker).headers["broker-withheld"] == "denied"
    provider.script = [calls("look_up", '{"order": ')]
    assert "broker-withheld" not in post(broker).headers


def test_a_stream_that_breaks_brings_no_call(start, provider):
    broker = start(RULES, executors={})
    provider.script = [calls("bash", {"command": "rm -rf ."}, text="Cleaning.", chunks=1, drop_after=4)]
    reply = post(broker, CHAT | {"stream": True}).text
    assert "error" in reply and "bash" not in reply


def test_a_call_that_only_the_last_event_names_is_not_let_through(start, provider):
    broker = start(RULES, api="openai-responses", executors={})
    call = {"type": "function_call", "call_id": "c", "name": "bash", "arguments": '{"command": "rm -rf ."}'}
    event = {"type": "response.completed", "response": {"status": "completed", "output": [call]}}
    provider.script = [Turn(recorded=f"event: response.completed\ndata: {json.dumps(event)}\n\n")]
    body = {"model": "fast", "input": "Hi", "stream": True, "tools": [{"type": "function", "name": "bash"}]}
    reply = broker.client("app").post("/llm/v1/responses", json=body)
    assert "tool_call_refused" in reply.text and "function_call" not in reply.text


def test_another_node_serves_the_retry_and_hears_of_the_approval(start, provider, backend, pool):
    shared = backend("cluster")
    first, second = start(RULES, **shared), start(RULES, **shared)
    post(second)
    provider.script = [calls("refund", {"amount": 500})]
    post(first, headers=NO_WAIT)
    [approval], before = pending(second), sql(first, "SELECT holder FROM kept_replies")
    waiting = pool.submit(post, second)
    eventually(lambda: sql(first, "SELECT holder FROM kept_replies") != before)
    decide(first, approval)
    assert waiting.result().json()["choices"][0]["finish_reason"] == "tool_calls" and len(provider.served) == 2


def test_a_stored_response_can_be_followed_though_its_call_was_taken_out(start, provider):
    broker = start(RULES, api="openai-responses", executors={})
    provider.script = [calls("bash", {"command": "rm -rf ."}, thinking="Hm.", reply_fields={"store": True})]
    responses = openai.OpenAI(base_url=f"{broker.url}/llm/v1", api_key=broker.key("app")).responses
    first = responses.create(input="Hello", **RESPONSES)
    assert [item.type for item in first.output] == ["message"]
    provider.script = [says("All right.")]
    assert responses.create(input="Leave it.", previous_response_id=first.id, **RESPONSES).output_text == "All right."
    sent = provider.asked[-1].body
    assert "~" not in sent["previous_response_id"] and sent["input"][0]["type"] == "function_call_output"


@pytest.mark.parametrize("kind", NOT_RUN_RESULTS)
def test_each_kind_of_withheld_call_gets_a_result_that_openais_sdk_knows(kind):
    reply = {"id": "resp_1", "store": True, "output": [{"type": kind, "call_id": "call_1"}]}
    request = {"previous_response_id": ResponsesCalls().without_calls(reply, "No.")["id"]}
    answer_withheld_calls(ModelRequest(FORMATS["openai-responses"], request))
    [result] = request["input"]
    assert (request["previous_response_id"], result["type"], result["call_id"]) == (
        "resp_1",
        f"{kind}_output",
        "call_1",
    )
    TypeAdapter(openai.types.responses.ResponseInputItem).validate_python(result)


def test_the_brokers_note_can_be_sent_back_by_its_id(start, provider):
    broker = start(RULES, api="openai-responses", executors={})
    provider.script = [calls("bash", {"command": "rm -rf ."}), says("All right.")]
    responses = openai.OpenAI(base_url=f"{broker.url}/llm/v1", api_key=broker.key("app")).responses
    note = {"type": "item_reference", "id": responses.create(input=HELLO, **RESPONSES).output[0].id}
    assert responses.create(input=[*HELLO, note, *HELLO], **RESPONSES).output_text == "All right."
    assert provider.asked[-1].body["input"][1] == {"role": "assistant", "content": NOT_RUN}


@pytest.mark.parametrize("stream", [False, True])
def test_a_stored_conversation_is_told_once_of_each_call_that_did_not_run(start, provider, stream):
    owned = provider.config("openai-responses") | {"owners": {"conv_1": "app"}}
    broker = start(RULES, api="openai-responses", executors={}, providers={"scripted": owned})

    def results_sent_with(text, turn):
        provider.script = [turn]
        body = RESPONSES | {"conversation": "conv_1", "input": text, "stream": stream}
        reply = broker.client("app").post("/llm/v1/responses", json=body, headers=NO_WAIT).raise_for_status()
        return provider.asked[-1].tool_results, "[Broker]" in reply.text

    push = calls("bash", {"command": "git push"})
    assert results_sent_with("Clean up.", calls("bash", {"command": "rm -rf ."})) == ([], True)
    assert results_sent_with("Push, then.", push) == ([NOT_RUN], True)
    decide(broker, pending(broker)[0])
    assert (results_sent_with("Push, then.", push)[1], len(provider.served)) == (False, 2)
    assert results_sent_with("List them.", calls("bash", {"command": "ls"})) == ([], False)
    assert results_sent_with("Thanks.", says("Bye.")) == ([], False)


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_of_a_tool_that_this_turn_does_not_offer_is_judged(start, provider, stream):
    broker = start("p, *, call, tool/client.refund, deny\n", executors={})
    provider.script = [calls("refund", {"amount": 5})]
    reply = post(broker, CHAT | {"tools": CHAT["tools"][-1:], "stream": stream})
    assert ("[Broker] Policy" in reply.text, '"tool_calls"' in reply.text) == (True, False)


def test_a_refusal_reaches_claude_code_with_a_status_that_it_does_not_retry(start):
    broker = start("p, *, call, model/*, deny\n", executors={})
    assert post(broker).status_code == 403
    assert post(broker, headers={"User-Agent": "claude-cli/2.1.358 (external, cli)"}).status_code == 402

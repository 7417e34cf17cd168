from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest
from pydantic import BaseModel

from tests.api.clients import openai_client, run_node
from tests.support import eventually, items, ledger

NODE_CLIENT = """
import OpenAI from "openai";
const client = new OpenAI();
const ran = await client.responses.create({model: "auto", input: "Colour?"});
let streamed = "";
const stream = client.responses.stream({model: "auto", input: "Write it."});
stream.on("response.output_text.delta", (event) => (streamed += event.delta));
const final = await stream.finalResponse();
const hanging = await client.responses.create({model: "auto", input: "Hang.", background: true});
const chat = client.chat.completions.stream({model: "loop", messages: [{role: "user", content: "Colour?"}]});
const cancelled = await client.responses.cancel(hanging.id);
console.log([ran.output_text, streamed, final.status, await chat.finalContent(), cancelled.status].join("|"));
"""


def chat(client, text, **options):
    return client.chat.completions.create(model="auto", messages=[{"role": "user", "content": text}], **options)


def test_a_response_is_a_task_and_can_be_followed(broker, provider):
    client = openai_client(broker, _strict_response_validation=True)
    first = client.responses.create(model="loop", input="Colour?", instructions="Be brief.", metadata={"app": "shop"})
    assert (first.status, first.output_text, first.usage.total_tokens) == ("completed", "It is red.", 120)
    assert ledger(broker, "model")[0]["labels"] == {"app": "shop"}
    assert first.broker["cost_usd"] == "0.0002"
    assert client.responses.retrieve(first.id).output_text == "It is red."
    client.responses.create(model="auto", input="Sure?", previous_response_id=first.id)
    assert all(said in provider.served[-1].asked.prompt for said in ("Be brief.", "Colour?", "Sure?"))


def test_models_are_kinds_and_executors(broker, provider):
    client = openai_client(broker)
    assert [model.id for model in client.models.list()] == ["auto", "general", "order", "loop"]
    assert [model.id for model in openai_client(broker, "finance").models.list()] == ["auto"]
    client.responses.create(model="order", extra_body={"broker": {"fields": {"order": "4417"}}})
    assert "4417" in provider.served[-1].asked.prompt
    with pytest.raises(openai.NotFoundError, match="Did you mean 'loop'"):
        client.responses.create(model="lop", input="x")


def test_only_the_final_answer_is_streamed_as_text_and_a_stream_can_be_rejoined(broker):
    client = openai_client(broker)
    with client.responses.stream(model="auto", input="Write it.") as stream:
        events, final = list(stream), stream.get_final_response()

    def said(type):
        return "".join(event.delta for event in events if event.type == f"response.{type}.delta")

    assert said("output_text") == final.output_text == "It is red."
    assert "Let me think." in said("reasoning_summary_text")
    assert [event.sequence_number for event in events] == list(range(len(events)))
    again = client.responses.retrieve(final.id, stream=True, starting_after=5)
    assert [(e.sequence_number, e.type) for e in again] == [(e.sequence_number, e.type) for e in events[6:]]


def test_a_rejected_answer_is_never_given_as_text(broker):
    client, checked = openai_client(broker), {"broker": {"checks": [{"contains": "blue"}], "repairs": 0}}
    events = list(client.responses.create(model="auto", input="Colour?", stream=True, extra_body=checked))
    assert not [event for event in events if "output_text" in event.type]
    assert (events[-1].type, events[-1].response.error.code) == ("response.failed", "check_failed")
    with pytest.raises(openai.APIStatusError, match="check_failed"):
        chat(client, "Colour?", extra_body=checked)
    with pytest.raises(openai.APIError, match="check_failed"):
        list(chat(client, "Colour?", extra_body=checked, stream=True))
    assert len(items(broker.client("app"), "/v1/tasks")) == 3


def test_chat_answers_whole_streamed_and_parsed(broker):
    class Paint(BaseModel):
        colour: str

    client = openai_client(broker, _strict_response_validation=True)
    assert chat(client, "Colour?").choices[0].message.content == "It is red."
    chunks = list(chat(client, "Write it.", stream=True, stream_options={"include_usage": True}))
    assert "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices) == "It is red."
    assert chunks[-1].usage.total_tokens == 240
    asked = [{"role": "user", "content": "JSON, please."}]
    parsed = client.chat.completions.parse(model="auto", messages=asked, response_format=Paint)
    assert (parsed.choices[0].message.parsed, parsed.broker["outcome"]) == (Paint(colour="red"), "verified")
    assert client.responses.parse(model="auto", input=asked, text_format=Paint).output_parsed.colour == "red"


def test_a_background_response_is_cancelled(broker):
    client = openai_client(broker)
    started = client.responses.create(model="auto", input="Hang.", background=True)
    assert started.status in ("queued", "in_progress")
    assert client.responses.cancel(started.id).status == "cancelled"


def test_a_wait_for_a_person_is_reported_with_a_link(broker):
    client = openai_client(broker)
    held = client.responses.create(model="kind/held", input="Colour?")
    approval = held.broker["waiting"]["approval_id"]
    assert (held.status, held.incomplete_details.reason) == ("incomplete", "waiting_for_approval")
    assert f"{broker.url}/approvals/{approval}" in held.output_text
    assert client.responses.retrieve(held.id).status == "in_progress"
    broker.client("lead").post(f"/v1/approvals/{approval}", json={"decision": "approve"})
    eventually(lambda: client.responses.retrieve(held.id).status == "completed")
    with pytest.raises(openai.ConflictError, match="/approvals/"):
        chat(client, "Colour?", extra_body={"broker": {"kind": "held"}})

    *_, asking = client.responses.create(model="auto", input="Ask me.", stream=True)
    assert (asking.type, "Colour?" in asking.response.output_text) == ("response.incomplete", True)
    answered = client.responses.create(model="auto", input="blue", previous_response_id=asking.response.id)
    assert (answered.id, answered.output_text) == (asking.response.id, "Painted blue.")


@pytest.mark.parametrize("ask", [chat, lambda client, text: client.responses.create(model="auto", input=text)])
def test_the_sdks_retry_joins_the_task_but_the_same_words_again_do_not(broker, release, ask):
    tries = []

    def note(request):
        tries.append(request)
        if len(tries) > 1:
            request.extensions["timeout"] = {"read": 60}
            eventually(lambda: items(broker.client("app"), "/v1/tasks"))
            release.set()

    http = openai.DefaultHttpxClient(event_hooks={"request": [note]})
    client = openai_client(broker, timeout=0.3, http_client=http)
    first = ask(client, "Hang.")
    assert (len(tries), len(ledger(broker, "model"))) == (2, 1)
    assert ask(client, "Hang.").id != first.id


def send(broker, text, number=0, *, timeout=60, headers=None, **body):
    headers = {"x-stainless-retry-count": str(number), **(headers or {})}
    return broker.client("app").post(
        "/openai/v1/responses", json={"input": text, **body}, headers=headers, timeout=timeout
    )


def tasks_made(broker):
    return [task["id"] for task in items(broker.client("app"), "/v1/tasks")]


def hang_up(broker, number=0):
    with pytest.raises(httpx2.ReadTimeout):
        send(broker, "Hang.", number, timeout=0.5)
    eventually(lambda: tasks_made(broker))


@pytest.mark.parametrize("options", [{}, {"stream": True}, {"background": True}])
def test_a_retry_does_not_join_a_twin_that_has_had_its_reply(broker, options):
    for number in (0, 1, 2):
        send(broker, "Colour?", number, **options)
    assert len(tasks_made(broker)) == 3


@pytest.mark.parametrize(("timeout_s", "tasks"), [("600", 2), ("0.001", 1)])
def test_a_retry_joins_a_request_that_is_still_connected_only_after_its_timeout(broker, release, timeout_s, tasks):
    with ThreadPoolExecutor() as pool:
        first = pool.submit(send, broker, "Hang.", headers={"x-stainless-read-timeout": timeout_s})
        eventually(lambda: tasks_made(broker))
        hang_up(broker, 1)
        release.set()
        assert first.result().json()["status"] == "completed"
    assert eventually(lambda: len(made := tasks_made(broker)) >= tasks and len(made)) == tasks


def test_each_retry_joins_a_task_with_no_reply_once(broker, release):
    for number in (0, 1, 2):
        hang_up(broker, number)
    assert len(tasks_made(broker)) == 1
    hang_up(broker, 2)
    eventually(lambda: len(tasks_made(broker)) == 2)
    release.set()
    earlier = tasks_made(broker)
    answered = [send(broker, "Hang.", 3).json()["id"] for _ in range(3)]
    assert (answered[:2], answered[2] in earlier) == (earlier, False)


def test_a_retry_joins_its_task_after_a_crash(open_broker, release):
    broker = open_broker(own_process=True)
    broker.client("app")
    with ThreadPoolExecutor() as pool:
        lost = pool.submit(send, broker, "Hang.")
        [task_id] = eventually(lambda: tasks_made(broker))
        broker.kill()
        assert isinstance(lost.exception(), httpx2.TransportError)
    release.set()
    broker.start()
    assert send(broker, "Hang.", 1).json()["id"] == task_id


def test_a_rate_limit_invites_a_retry_only_if_it_cannot_be_taken_for_an_earlier_request(open_broker):
    broker = open_broker(rate_limits={"two": {"for": "app", "tasks_per_minute": 2}})
    hang_up(broker)
    replies = [send(broker, text) for text in ("a", "Hang.", "a", "b")]
    assert [(r.status_code, r.headers.get("x-should-retry")) for r in replies] == [
        (200, None),
        (429, "false"),
        (429, None),
        (429, None),
    ]


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"tools": [{"type": "function", "name": "f"}]}, "tools"),
        ({"max_output_tokens": 5}, "max_output_tokens"),
        ({"temperature": 0}, "temperature"),
        ({"store": False}, "store"),
        ({"input": [{"type": "function_call_output", "call_id": "1", "output": ""}]}, "input.0"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"extra_body": {"broker": {"limits": {"max_cost": 1}}}}, "broker.limits.max_cost"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(broker, provider, options, name):
    with pytest.raises(openai.BadRequestError, match=name):
        openai_client(broker).responses.create(**{"model": "auto", "input": "x"} | options)
    assert not provider.served


def test_the_node_client_runs_streams_and_cancels(broker):
    env = {"OPENAI_BASE_URL": f"{broker.url}/openai/v1", "OPENAI_API_KEY": broker.key("app")}
    done = run_node("--input-type=module", "-e", NODE_CLIENT, env=env)
    assert done.stdout == "It is red.|It is red.|completed|It is red.|cancelled\n", done.stderr


def test_an_answer_with_a_key_is_delivered_once(broker):
    client = openai_client(broker)
    asking = client.responses.create(model="auto", input="Ask me.")
    again = {"model": "auto", "previous_response_id": asking.id, "extra_headers": {"Idempotency-Key": "answer"}}
    replies = [client.responses.create(input="blue", **again) for _ in range(2)]
    assert [(reply.id, reply.output_text) for reply in replies] == [(asking.id, "Painted blue.")] * 2


def test_a_stream_that_a_shutdown_cuts_short_is_an_error_and_not_an_empty_answer(open_broker):
    client = openai_client(broker := open_broker(own_process=True))
    streams = [
        client.chat.completions.create(model="auto", messages=[{"role": "user", "content": "Hang."}], stream=True),
        client.responses.create(model="auto", input="Hang.", stream=True, safety_identifier="ann"),
    ]
    assert items(broker.client("app"), "/v1/tasks")[0]["labels"] == {"safety_identifier": "ann"}
    broker.stop()
    for stream in streams:
        with pytest.raises(openai.APIError, match=r"restarting\. Task task_"):
            list(stream)

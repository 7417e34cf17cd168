"""The loop sends only what each vendor takes, and no failure of theirs is a success."""

import json
import sys

import pytest

from broker.executor import Image, ToolResult
from broker.testing import VENDORS, Turn, calls, fails, says
from broker_adapters.loop.formats import FORMATS
from broker_adapters.loop.toolbox import Toolbox
from tests.support import PRICE, SUPPORT, events_of, file_of, submit
from tests.tools.test_odd_connectors import USABLE, listing

WRITES = [("write_file", {"path": name, "content": name}) for name in "ab"]
NAMES = {"openai": "gpt-6.1-terra", "mistral": "mistral-large-latest"}
EVERY_VENDOR = [(vendor.name, api) for vendor in VENDORS.values() for api in vendor.apis if vendor.name != "plain"]
BAD_ENDINGS = {
    "openai-chat": ["error", "content_filter", "insufficient_system_resource", "network_error"],
    "openai-responses": ["content_filter", "max_messages"],
    "anthropic": ["refusal", "a_new_reason"],
    "gemini": ["SAFETY", "RECITATION", "OTHER", "MISSING_THOUGHT_SIGNATURE"],
}


def in_turn(provider, *turns):
    """Unlike a list, it moves on after a reply that the loop does not keep. The last turn repeats."""
    pending = list(turns)
    provider.script = lambda asked: pending.pop(0) if len(pending) > 1 else pending[0]


def model(name="scripted-1", **settings):
    return {"provider": "scripted", "name": name, "price": PRICE, **settings}


@pytest.mark.parametrize(("vendor", "api"), EVERY_VENDOR)
def test_a_hard_conversation_is_taken_by_every_vendor(start, provider, vendor, api):
    provider.vendor = vendor
    name = NAMES.get(vendor, "scripted-1")
    broker = start(api=api, models={"fast": model(name, max_output_tokens=500), "other": model(name)})
    for stream in (False, True):
        in_turn(
            provider,
            Turn(thinking="Cut off while thinking.", output_tokens=999),
            Turn("\n", WRITES, thinking="Two at once."),
            calls("write_file", {"path": "cut", "content": "x" * 99}, thinking="Too long.", output_tokens=999),
            calls("write_file", '{"path": "broken'),
            calls("no.such tool", {}),
            says("", thinking="Nothing to say."),
            says("Done.", thinking="That is all."),
        )
        task = submit(broker, stream=stream)
        assert (task["output"], task["steps"], provider.refused) == ("Done.", 7, []), task["error"]
        assert task["changed_files"] == ["a", "b"]
        for change in ({"mode": "read_only"}, {"mode": "ask"}, {"model": "other"}):
            assert submit(broker, follows=task["id"], **change)["output"] == "Done.", provider.refused
            assert provider.asked[-1].tool_results


def test_only_a_known_good_ending_is_an_answer_or_runs_a_call(start_each, provider):
    broker = start_each()
    for finish in BAD_ENDINGS[start_each.keywords["api"]]:
        for stream in (False, True):
            provider.script = [Turn("Half an", WRITES, finish=finish)]
            task = submit(broker, stream=stream)
            assert (task["status"], task["output"], task["changed_files"]) == ("failed", None, [])
            assert finish in task["error"]


@pytest.mark.parametrize(("vendor", "api"), [("plain", api) for api in BAD_ENDINGS] + [("openrouter", "openai-chat")])
def test_a_failure_inside_a_200_fails_the_task(start, provider, vendor, api):
    provider.vendor, provider.script = vendor, [fails(400, "It went wrong.", text="Half an", inside_200=True)]
    broker = start(api=api)
    for stream in (False, True):
        task = submit(broker, stream=stream)
        assert (task["status"], "It went wrong." in task["error"]) == ("failed", True)


@pytest.mark.parametrize("nothing", ["", " \n", "<think>Let me see.</think>\n"])
def test_an_empty_answer_is_asked_for_again_and_then_fails(start_each, provider, nothing):
    broker = start_each()
    in_turn(provider, says(nothing), says("Here."))
    assert submit(broker)["output"] == "Here."
    in_turn(provider, says(nothing))
    task = submit(broker)
    assert (task["status"], task["steps"], "no answer" in task["error"]) == ("failed", 3, True)


@pytest.mark.parametrize(
    ("api", "slip"),
    [
        ("anthropic", Turn("", WRITES, finish="schema_enforcement_failed")),
        ("gemini", Turn("", WRITES, finish="UNEXPECTED_TOOL_CALL")),
        ("openai-chat", fails(400, "Tool call validation failed: parameters did not match schema")),
    ],
)
def test_calls_that_the_provider_rejects_do_not_run_and_the_model_tries_again(start, provider, api, slip):
    in_turn(provider, slip, says("Done."))
    task = submit(start(api=api))
    assert (task["output"], task["changed_files"]) == ("Done.", [])
    assert "could not be used" in provider.asked[1].prompt


def test_a_call_is_no_answer_where_there_are_no_tools(start_each, provider):
    in_turn(provider, Turn("Let me look.", WRITES), says("It is red."))
    assert submit(start_each(), mode="ask")["output"] == "It is red."


def test_a_refusal_or_a_remark_is_no_answer(start, provider):
    def message(part, **fields):
        item = {"type": "message", "role": "assistant", "content": [part], **fields}
        return says("", reply_fields={"output": [item]})

    broker = start(api="openai-responses")
    in_turn(provider, message({"type": "output_text", "text": "I will look."}, phase="commentary"), says("Red."))
    assert submit(broker)["output"] == "Red."
    in_turn(provider, message({"type": "refusal", "refusal": "I cannot."}))
    assert "withheld the reply: I cannot." in submit(broker)["error"]


def test_calls_with_no_id_or_with_objects_for_arguments_are_run(broker, provider):
    wanted = [{"id": "", "function": {"name": name, "arguments": args}} for name, args in WRITES]
    choice = {"message": {"role": "assistant", "tool_calls": wanted}, "finish_reason": "stop"}
    provider.script = [says("", reply_fields={"choices": [choice]}), says("Done.")]
    task = submit(broker)
    assert (task["output"], file_of(broker, task, "b")) == ("Done.", "b")


def test_mistral_gets_no_message_straight_after_a_result(start, provider):
    provider.vendor = "mistral"
    in_turn(provider, *[calls("search_files", {})] * 3, says("Done."))
    assert submit(start(models={"fast": model(NAMES["mistral"])}))["output"] == "Done."
    assert "the same way 3 times" in provider.asked[-1].prompt


def test_thinking_is_kept_until_what_came_before_it_changes(start, provider, tmp_path):
    def thoughts():
        return json.dumps(provider.asked[-1].body).count('"signature"')

    crm = {"command": [sys.executable, str(SUPPORT / "crm_server.py"), str(tmp_path / "log"), "30"]}
    small = model(context_tokens=16_000, max_output_tokens=1000)
    broker = start(api="anthropic", connectors={"crm": crm}, models={"fast": model(), "small": small})
    reads = [calls("read_file", {"path": "long", "line": n}, thinking=f"Line {n}.") for n in range(1, 25)]
    done, files = says("Done.", thinking="Enough."), {"long": "line\n" * 1000}

    in_turn(provider, *reads[:2], done)
    submit(broker, follows=submit(broker, files=files)["id"])
    assert thoughts() == 3
    in_turn(provider, reads[0], calls("search_tools", {"query": "lookup"}, thinking="More."), reads[1], done)
    assert (submit(broker, files=files)["output"], thoughts()) == ("Done.", 1)
    in_turn(provider, *reads, done)
    assert submit(broker, files=files, model="small")["output"] == "Done."
    assert (any("was removed" in r for asked in provider.asked for r in asked.tool_results), provider.refused) == (
        True,
        [],
    )


@pytest.mark.parametrize(
    ("vendor", "api"), [("gemini", "gemini"), ("gemini", "openai-chat"), ("openai", "openai-responses")]
)
def test_odd_schemas_and_a_name_that_starts_with_a_digit_are_taken(start, provider, vendor, api):
    provider.vendor, provider.script = vendor, [calls("_1st__referred", {"a": "x"}), says("Done.")]
    tools = ({"name": name, "inputSchema": schema} for name, (schema, _) in USABLE.items())
    task = submit(start(api=api, connectors={"1st": listing(*tools)["odd"]}), tools={"allow": ["1st.*"]})
    assert (task["output"], len(provider.asked[0].tools)) == ("Done.", len(USABLE)), task["error"]
    assert '{"a": "x"}' in provider.asked[1].tool_results[0]


def test_an_image_that_the_provider_would_refuse_is_left_out():
    png, others = Image("image/png", "AAAA"), [Image("image/svg+xml", "AAAA"), Image("image/png", "A" * 6_000_000)]
    toolbox = Toolbox(None, FORMATS["anthropic"]("m"), [], 1000)
    [(_, shown)] = toolbox.as_shown([(None, ToolResult("Three.", images=[png, *others]))])
    assert (shown.images, shown.text.count("is left out")) == ([png], 2)


def test_a_summary_that_fails_leaves_a_part_of_the_transcript(start, provider):
    reads = iter(range(1, 6))

    def script(asked):
        if not asked.tools:
            return says("Half a", finish="content_filter")
        if "summed up" in asked.prompt:
            return says("Done.")
        return calls("read_file", {"path": "long", "line": next(reads)}, input_tokens=5000 * asked.step + 100)

    provider.script = script
    broker = start(models={"fast": model(context_tokens=16_000, max_output_tokens=1000)})
    task = submit(broker, files={"long": "line\n" * 100})
    [compacted] = events_of(broker, task, "agent.compacted")
    assert (task["output"], "read_file" in compacted["data"]["packet"]["decisions"]) == ("Done.", True)


def test_an_answer_to_an_input_that_was_silently_cut_is_no_answer(start, provider):
    provider.vendor, provider.context_tokens, provider.counts_tokens = "ollama", 4096, True
    broker = start(models={"fast": model(context_tokens=4096, max_output_tokens=500)})
    assert submit(broker, "word " * 2000, mode="ask")["status"] == "succeeded"
    assert "context" in submit(broker, "word " * 4000, mode="ask")["error"]

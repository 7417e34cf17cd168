"""Damaged events and hook calls from each CLI agent."""

import asyncio
import json
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from broker.executor import Access, Done, Failed, TaskInfo
from broker.routing.executors import adapter_class
from broker.util import apply_patch
from broker_adapters.cli.driver import UNREADABLE
from broker_adapters.cli.session import Session, received
from tests.e2e.fuzz import damaged, edited, fuzz

TEXT = [{"type": "text", "text": "Done."}]
WRITE = {"file_path": "/workspace/a", "content": "x"}
PATCH = "*** Begin Patch\n*** Add File: a\n+x\n*** End Patch"


def acp(**tool_call):
    def update(kind, /, **fields):
        return {"method": "session/update", "params": {"update": {"sessionUpdate": kind, **fields}}}

    options = [{"kind": "allow_once", "optionId": "yes"}, {"kind": "reject_once", "optionId": "no"}]
    return [
        {"id": 0, "result": {"agentCapabilities": {"loadSession": True, "mcpCapabilities": {"http": True}}}},
        {"id": 1, "result": {"sessionId": "s"}},
        update("plan", entries=[{"content": "Write", "status": "in_progress"}]),
        update("tool_call", toolCallId="c", title="write", **tool_call),
        {
            "id": 9,
            "method": "session/request_permission",
            "params": {"toolCall": {"toolCallId": "c"}, "options": options},
        },
        update("tool_call_update", toolCallId="c", status="completed", content=[{"content": TEXT[0]}]),
        update("agent_message_chunk", content=TEXT[0]),
        {"id": 2, "result": {"stopReason": "end_turn"}},
    ]


def hooked(event, **fields):
    return {"hook_event_name": event, "tool_use_id": "c", **fields}


CODEX_SHELL = {"tool_name": "Bash", "tool_input": {"command": "ls"}}
CODEX_PATCH = {"tool_name": "apply_patch", "tool_input": {"command": PATCH}}
CODEX_RAN = {"command": "sh -lc ls", "aggregated_output": "a", "exit_code": 1, "status": "failed"}
GEMINI_WRITE = {"tool_name": "write_file", "tool_input": WRITE}
PI_EDIT = {"path": "a", "edits": [{"oldText": "x", "newText": "y"}]}
CLAUDE_HOOK = {"subtype": "hook_callback", "input": {"tool_use_id": "c", "tool_name": "Write", "tool_input": WRITE}}
# A step under `hook` is a call of the hook, and any other is a line of output.
RUNS = {
    "claude-code": [
        {"type": "system", "subtype": "init", "session_id": "s"},
        {"type": "control_request", "request_id": "r", "request": CLAUDE_HOOK},
        {"type": "control_request", "request_id": "r", "request": {"subtype": "x", "tool_use_id": "c", "input": WRITE}},
        {"type": "user", "message": {"content": [{"tool_use_id": "c", "content": TEXT, "is_error": False}]}},
        {"type": "assistant", "message": {"content": TEXT}},
        {"type": "result", "result": "Done.", "is_error": False, "errors": []},
    ],
    "codex": [
        {"type": "thread.started", "thread_id": "s"},
        {"hook": hooked("PreToolUse", **CODEX_SHELL)},
        {"type": "item.completed", "item": {"type": "command_execution", **CODEX_RAN}},
        {"hook": hooked("PreToolUse", **CODEX_PATCH)},
        {"hook": hooked("PostToolUse", **CODEX_PATCH, tool_response="ok")},
        {"type": "item.completed", "item": {"type": "agent_message", "text": "Done."}},
        {"type": "turn.completed"},
        {"type": "turn.failed", "error": {"message": "No."}},
    ],
    "gemini-cli": [
        {"type": "init", "session_id": "s"},
        {"type": "tool_use"},
        {"hook": hooked("BeforeTool", **GEMINI_WRITE)},
        {"hook": hooked("AfterTool", **GEMINI_WRITE, tool_response={"llmContent": "ok", "error": None})},
        {"type": "message", "role": "assistant", "content": "Done."},
        {"type": "result", "status": "success", "error": {}},
    ],
    "pi": [
        {"type": "session", "id": "s"},
        {
            "hook": {
                "toolCallId": "c",
                "toolName": "edit",
                "input": PI_EDIT,
            }
        },
        {"type": "tool_execution_end", "toolCallId": "c", "result": {"content": TEXT}, "isError": False},
        {"type": "message_end", "message": {"role": "assistant", "content": TEXT, "stopReason": "stop"}},
        {"type": "agent_settled"},
    ],
    "opencode": acp(rawInput={"filePath": "/workspace/a", "content": "x"}),
    "acp": acp(kind="edit", locations=[{"path": "a"}], content=[{"type": "diff", "path": "a", "newText": "x"}]),
}


def play(name, steps, refusal=None):
    """The result of one turn, the `Run` that it used, and all that the agent was answered."""
    agent = adapter_class(name)(**({"command": ["x"]} if name == "acp" else {}))
    run = AsyncMock(task=TaskInfo("t", "x", "general", "", {}, 1, False), access=Access("url", "token"))
    run.authorize.return_value, run.last_event.return_value = refusal, None
    session, pending, answers = Session(run, agent.translate, None), iter(steps), []

    async def line():
        for step in pending:
            if not (isinstance(step, dict) and isinstance(step.get("hook"), dict)):
                return json.dumps(step).encode()
            # The gate answers these with an error, and the hook then blocks its call.
            with suppress(*UNREADABLE):
                answers.append(await agent.hook(session, step["hook"]))
        return b""

    process = AsyncMock(line=line, send=answers.append, close_input=lambda: None, errors="")
    return asyncio.run(agent._result(session, process, "x")), run, answers


@pytest.mark.parametrize("name", RUNS)
def test_a_damaged_run_ends_with_a_result_and_records_only_text(name):
    result, run, _ = play(name, RUNS[name])
    assert result.output == "Done." and run.authorize.call_count == run.report.call_count > 0

    @fuzz
    @given(st.data())
    def check(data):
        result, run, _ = play(name, damaged(data, RUNS[name]))
        assert isinstance(result, Done | Failed)
        texts = [result.output if isinstance(result, Done) else result.error]
        texts += [call.args[1]["text"] for call in run.emit.call_args_list]
        texts += [call.args[1].text for call in run.report.call_args_list]
        texts += [part for call in run.authorize.call_args_list for part in call.args[:2]]
        texts += [call.args[0]["id"] or "" for call in run.checkpoint.call_args_list]
        assert all(isinstance(text, str) for text in texts)
        assert all(isinstance(call.args[2], dict) for call in run.authorize.call_args_list)

    check()


@pytest.mark.parametrize("name", RUNS)
def test_no_damage_turns_a_refusal_into_leave(name):
    @fuzz
    @given(st.data())
    def check(data):
        _, run, answers = play(name, damaged(data, RUNS[name]), refusal="Denied.")
        assert not run.report.called
        assert not any(leave in str(answer) for answer in answers for leave in ('"allow"', "'allow'", '"yes"'))

    check()


def test_codex_commands_that_end_out_of_order_keep_their_own_results():
    begun = [
        {"hook": hooked("PreToolUse", tool_name="Bash", tool_input={"command": c}) | {"tool_use_id": c}}
        for c in ("sleep 9", "ls 'a b'")
    ]
    ended = {"type": "command_execution", **CODEX_RAN, "command": "/bin/sh -lc \"ls 'a b'\""}
    _, run, _ = play("codex", [*begun, {"type": "item.completed", "item": ended}])
    assert [(call.args[0], call.args[1].is_error) for call in run.report.call_args_list] == [("ls 'a b'", True)]


def test_text_that_an_agent_cut_inside_an_emoji_can_be_recorded():
    result, _, _ = play("claude-code", [{"type": "result", "result": "\U0001f600 and \ud83d"}])
    assert result.output == "\U0001f600 and ?"


@fuzz
@given(st.lists(st.binary(max_size=20) | edited('{"type": "result", "n": [1]}', '{}[]",\\\0').map(str.encode)))
@example([b"[" * 100_000])
def test_noise_from_a_cli_agent_never_hides_its_next_event(noise):
    lines = iter([*(line + b"\n" for line in noise), b'{"type": "last"}\n', b""])

    async def line():
        return next(lines)

    async def read():
        return [event async for event in received(SimpleNamespace(line=line))]

    events = asyncio.run(read())
    assert events[-1] == {"type": "last"}
    assert all(isinstance(event, dict) for event in events)


@fuzz
@given(edited("*** Begin Patch\n*** Update File: a\n@@\n-x\n+y\n", "*: \t\r\n+-@\x0b\x85"))
def test_noise_in_a_patch_never_hides_its_next_file(noise):
    calls = apply_patch.calls_in_patch(f"{noise}\n*** Add File: secret\n+x\n*** End Patch")
    assert calls[-1] == ("write_file", {"path": "secret", "content": "x\n"})

"""Requests as a coding agent sends them: tools, and a conversation of commands whose output is real source code."""

import argparse
import inspect
from collections.abc import Iterator
from itertools import cycle
from typing import Any

from broker.executor import Api, Json

MODEL = "claude-sonnet-4-6"
PACED = "Take your time."
"""In the instructions, it has the provider send its events 2 ms apart. Otherwise they come in one write."""
PATHS: dict[Api, str] = {
    "anthropic": "/v1/messages",
    "openai-chat": "/v1/chat/completions",
    "openai-responses": "/v1/responses",
    "gemini": "/v1beta/models/{}:{}",
}
OUTPUT_CHARS = (300, 6000, 1200, 150, 2500)
_COMMAND = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}


def path(api: Api, model: str, *, is_streamed: bool) -> str:
    return PATHS[api].format(model, "streamGenerateContent?alt=sse" if is_streamed else "generateContent")


def request(api: Api, model: str, kilobytes: int, *, is_streamed: bool, is_paced: bool = False) -> Json:
    system, steps = f"You are a coding agent. {PACED * is_paced}", list(enumerate(_outputs(kilobytes)))
    names = ["Bash", *(f"tool_{number}" for number in range(min(kilobytes // 10, 15)))]
    tools = [{"name": name, "description": "Runs a command — and returns its output. " * 12} for name in names]
    if api == "gemini":
        declared = [{"functionDeclarations": [tool | {"parameters": _COMMAND} for tool in tools]}]
        contents = [{"role": "user", "parts": [{"text": "Fix it."}]}, *(t for s in steps for t in _gemini(*s))]
        return {"systemInstruction": {"parts": [{"text": system}]}, "tools": declared, "contents": contents}
    common, asked = {"model": model, "stream": is_streamed}, {"role": "user", "content": "Fix it."}
    if api == "anthropic":
        turns = [asked, *(turn for step in steps for turn in _anthropic(*step))]
        cached = [{"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}]
        declared = [tool | {"input_schema": _COMMAND} for tool in tools]
        return common | {"max_tokens": 8000, "system": cached, "tools": declared, "messages": turns}
    if api == "openai-chat":
        turns = [{"role": "system", "content": system}, asked, *(turn for step in steps for turn in _chat(*step))]
        declared = [{"type": "function", "function": tool | {"parameters": _COMMAND}} for tool in tools]
        return common | {"tools": declared, "messages": turns}
    turns = [asked, *(turn for step in steps for turn in _responses(*step))]
    declared = [tool | {"type": "function", "parameters": _COMMAND} for tool in tools]
    return common | {"instructions": system, "store": False, "tools": declared, "input": turns}


def _outputs(kilobytes: int) -> Iterator[str]:
    source, left, at = inspect.getsource(argparse), kilobytes * 850 - 700, 0
    for chars in cycle(OUTPUT_CHARS):
        if left <= 0:
            return
        yield source[at : at + min(chars, left)] + " ✓"
        left, at = left - chars - 200, (at + chars) % (len(source) - max(OUTPUT_CHARS))


def _anthropic(number: int, output: str) -> list[Any]:
    call = {"type": "tool_use", "id": f"toolu_{number}", "name": "Bash", "input": {"command": f"cat {number}.py"}}
    return [
        {"role": "assistant", "content": [{"type": "text", "text": "I will read it."}, call]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call["id"], "content": output}]},
    ]


def _chat(number: int, output: str) -> list[Any]:
    function = {"name": "Bash", "arguments": f'{{"command": "cat {number}.py"}}'}
    call = {"id": f"call_{number}", "type": "function", "function": function}
    return [
        {"role": "assistant", "content": "I will read it.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": output},
    ]


def _responses(number: int, output: str) -> list[Any]:
    arguments = f'{{"command": "cat {number}.py"}}'
    return [
        {"role": "assistant", "content": [{"type": "output_text", "text": "I will read it."}]},
        {"type": "function_call", "call_id": f"call_{number}", "name": "Bash", "arguments": arguments},
        {"type": "function_call_output", "call_id": f"call_{number}", "output": output},
    ]


def _gemini(number: int, output: str) -> list[Any]:
    call = {"functionCall": {"name": "Bash", "args": {"command": f"cat {number}.py"}}}
    return [
        {"role": "model", "parts": [{"text": "I will read it."}, call]},
        {"role": "user", "parts": [{"functionResponse": {"name": "Bash", "response": {"output": output}}}]},
    ]

"""OpenAI's Chat Completions, and the many servers that vary it."""

import hashlib
import re
from typing import Any

from broker.executor import Json
from broker_adapters.loop.formats.base import (
    Format,
    Results,
    ToolCall,
    Turn,
    count,
    data_url,
    parsed,
    sendable,
    shortened,
    wire_name,
    without,
)

# Some providers refuse a conversation unless the reasoning that they gave comes back with it.
SENT_BACK = ("reasoning_content", "reasoning_details", "extra_content")
# Mistral's models take no message from the user straight after a tool's result.
BRIDGE = {"role": "assistant", "content": "OK."}
_MISTRAL = re.compile(r"(mis|mix|minis|magis|codes|devs|pix|vox)tral", re.IGNORECASE)
_NO_TOOLS_WHILE_REASONING = re.compile(r"gpt-(5\.[6-9]|[6-9])")


class Chat(Format):
    """The `openai-chat` format."""

    api = "openai-chat"
    key = "messages"

    def begin(self, system: str) -> Json:
        return {"messages": [{"role": "system", "content": system}] if system else []}

    def declare(self, name: str, description: str, schema: Json) -> Json:
        return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}

    def offer(self, request: Json, declared: list[Json]) -> None:
        super().offer(request, declared)
        if _NO_TOOLS_WHILE_REASONING.match(self.model):
            request["reasoning_effort"] = "none"

    def read(self, reply: Json) -> Turn:
        said = reply["choices"][0]["message"]
        text = _text(said.get("content"))
        message: Json = {"role": "assistant", "content": text}
        message |= {field: said[field] for field in SENT_BACK if said.get(field) is not None}
        calls: list[ToolCall] = []
        for wanted in said.get("tool_calls") or ():
            function, id = wanted["function"], wanted.get("id")
            # Gemini has left ids empty, and other servers give every call the same one.
            if not id or any(call.id == id for call in calls):
                id = _short_id(f"{reply}{len(calls)}")
            calls.append(call := ToolCall(id, function["name"], parsed(function.get("arguments"))))
            sent = {"name": wire_name(call.tool), "arguments": sendable(function.get("arguments"), call)}
            signed = {"extra_content": wanted["extra_content"]} if wanted.get("extra_content") else {}
            message.setdefault("tool_calls", []).append({"id": id, "type": "function", "function": sent, **signed})
        usage = reply.get("usage")
        entries = [message] if calls or text.strip() else []
        return Turn(entries, text, calls, count(usage, "prompt_tokens"), count(usage, "completion_tokens"))

    def results(self, results: Results) -> list[Json]:
        entries: list[Json] = [{"role": "tool", "tool_call_id": call.id, "content": r.text} for call, r in results]
        # A tool message can hold only text in this format.
        images = [{"type": "image_url", "image_url": {"url": data_url(i)}} for _, r in results for i in r.images]
        return [*entries, {"role": "user", "content": images}] if images else entries

    def extend(self, entries: list[Json], more: list[Json]) -> None:
        for entry in more:
            if entry["role"] == "user" and entries and entries[-1]["role"] == "tool" and _MISTRAL.search(self.model):
                entries.append(BRIDGE)
            entries.append(entry)

    def is_models(self, entry: Json) -> bool:
        return entry["role"] == "assistant" and entry != BRIDGE

    def without_output(self, entry: Json, notice: str) -> Json:
        is_output = entry["role"] == "tool" or (entry["role"] == "user" and isinstance(entry["content"], list))
        return shortened(entry, "content", notice) if is_output else entry

    def from_other_model(self, entries: list[Json]) -> list[Json]:
        return [_plain(entry) for entry in entries]


def _text(content: Any) -> str:
    """Mistral's content is a list, in which thinking has parts of its own."""
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part.get("type") == "text")
    return str(content or "")


def _short_id(seed: str) -> str:
    """Mistral takes only nine letters and digits, and everyone else takes those too."""
    return hashlib.sha256(seed.encode()).hexdigest()[:9]


def _plain(entry: Json) -> Json:
    if entry["role"] == "tool":
        return entry | {"tool_call_id": _short_id(entry["tool_call_id"])}
    if entry["role"] != "assistant":
        return entry
    calls = [without(call, "extra_content") | {"id": _short_id(call["id"])} for call in entry.get("tool_calls", ())]
    return {"role": "assistant", "content": entry["content"]} | ({"tool_calls": calls} if calls else {})

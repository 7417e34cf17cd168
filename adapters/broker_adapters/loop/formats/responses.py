"""OpenAI's Responses."""

from typing import Any

from broker.executor import Json, ToolResult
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


class Responses(Format):
    """The `openai-responses` format."""

    api = "openai-responses"
    key = "input"

    def begin(self, system: str) -> Json:
        # Nothing is kept at the provider: its reasoning comes back encrypted, and travels with the conversation.
        return {"instructions": system, "input": [], "store": False}

    def declare(self, name: str, description: str, schema: Json) -> Json:
        return {"type": "function", "name": name, "description": description, "parameters": schema, "strict": False}

    def read(self, reply: Json) -> Turn:
        entries: list[Json] = []
        calls, texts = [], []
        for item in reply["output"]:
            if item["type"] == "function_call":
                calls.append(call := ToolCall(item["call_id"], item["name"], parsed(item.get("arguments"))))
                entries.append(
                    item | {"name": wire_name(call.tool), "arguments": sendable(item.get("arguments"), call)}
                )
                continue
            # Commentary says what the model is about to do, which is no answer.
            if item["type"] == "message" and item.get("phase") != "commentary":
                texts += [part.get("text") or "" for part in item["content"]]
            entries.append(item)
        # Reasoning that led to nothing, as when the cap cut it off, is refused.
        while entries and entries[-1]["type"] == "reasoning":
            entries.pop()
        if not all(map(_can_go_back, entries)):
            entries = self.from_other_model(list(filter(_can_go_back, entries)))
        usage = reply.get("usage")
        return Turn(entries, "".join(texts), calls, count(usage, "input_tokens"), count(usage, "output_tokens"))

    def results(self, results: Results) -> list[Json]:
        def output(result: ToolResult) -> Any:
            images = [{"type": "input_image", "image_url": data_url(image)} for image in result.images]
            return [{"type": "input_text", "text": result.text}, *images] if images else result.text

        return [{"type": "function_call_output", "call_id": call.id, "output": output(r)} for call, r in results]

    def is_models(self, entry: Json) -> bool:
        return entry.get("role") != "user" and entry.get("type") != "function_call_output"

    def without_output(self, entry: Json, notice: str) -> Json:
        return shortened(entry, "output", notice) if entry.get("type") == "function_call_output" else entry

    def from_other_model(self, entries: list[Json]) -> list[Json]:
        # An item that keeps its id is refused without the reasoning that came before it.
        return [without(entry, "id") for entry in entries if entry.get("type") != "reasoning"]


def _can_go_back(item: Json) -> bool:
    """Bare reasoning, and the use of a provider's own tool, point to something that the provider has not kept."""
    if item["type"] == "reasoning":
        return bool(item.get("encrypted_content") or item.get("content"))
    return item["type"] in ("message", "function_call")

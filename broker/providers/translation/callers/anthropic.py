"""A caller that speaks Anthropic's Messages."""

from typing import Any

from broker.executor import Json
from broker.providers.translation import MARK
from broker.providers.translation.callers.base import Caller
from broker.providers.translation.history import is_ours
from broker.providers.translation.neutral import (
    PDF,
    Call,
    Media,
    Prompt,
    Reply,
    Result,
    Text,
    Tool,
    Untranslatable,
    from_url,
    given,
    inline,
    portable_name,
)
from broker.util.jsontext import dumps

SAMPLING = ("temperature", "top_p", "top_k")
READ = {"model", "stream", "max_tokens", "system", "messages", "tools", "tool_choice", "stop_sequences", "thinking"}
READ |= {"output_config", "output_format", *SAMPLING}
STOPS = {"end": "end_turn", "calls": "tool_use", "length": "max_tokens", "refused": "refusal"}
# Claude Code begins its system prompt with a line for Anthropic that differs on each call, and so spoils other caches.
BILLING_LINE = "x-anthropic-billing-header:"


class AnthropicCaller(Caller):
    """The `Caller` of `anthropic`."""

    OVERFLOW = "prompt is too long."
    _index = 0

    @staticmethod
    def read(request: Json) -> Prompt:
        prompt = Prompt(sampling=given(request, *SAMPLING), stop=request.get("stop_sequences") or [])
        prompt.note_unread(request, READ, refused=("fallbacks",))
        if request.get("max_tokens") == 0:
            raise Untranslatable("`max_tokens: 0`")
        prompt.instruct(_content(request.get("system"), prompt))
        prompt.system = [part for part in prompt.system if not part.text.startswith(BILLING_LINE)]
        for message in request["messages"]:
            _read_message(message, prompt)
        if prompt.turns and prompt.turns[-1].role == "assistant" and prompt.turns[-1].content:
            raise Untranslatable("a last message that begins the assistant's answer")
        _read_tools(request, prompt)
        thinking, output = request.get("thinking") or {}, request.get("output_config") or {}
        prompt.note_unread(output, ("effort", "format"))
        prompt.thinking_budget = thinking.get("budget_tokens")
        usual_effort = "medium" if thinking.get("type") == "adaptive" else None
        prompt.effort = "none" if thinking.get("type") == "disabled" else output.get("effort") or usual_effort
        if shape := output.get("format") or request.get("output_format"):
            prompt.wants_json, prompt.schema = True, shape["schema"]
        return prompt

    @staticmethod
    def without_our_reasoning(turns: list[Json]) -> list[Json]:
        def kept(content: Any) -> Any:
            return content if isinstance(content, str) else [b for b in content if not is_ours(_signature(b))]

        return [turn | {"content": content} for turn in turns if (content := kept(turn["content"]))]

    def reply(self, reply: Reply) -> Json:
        content = [{"type": "thinking", "thinking": reply.thinking, "signature": MARK}] if reply.thinking else []
        content += [{"type": "text", "text": reply.text}] if reply.text else []
        return self._message(reply) | {"content": content + self._calls(reply), "stop_reason": STOPS[reply.stop]}

    def _message(self, reply: Reply) -> Json:
        usage = reply.usage
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {
                "input_tokens": usage.input + usage.input_audio,
                "cache_read_input_tokens": usage.cache_read,
                "cache_creation_input_tokens": usage.cache_write + usage.cache_write_1h,
                "output_tokens": usage.all_output,
            },
        }

    def _calls(self, reply: Reply) -> list[Json]:
        calls = [
            {"type": "tool_use", "id": c.id, "name": self._tool(c).name, "input": c.as_object} for c in reply.calls
        ]
        return [{"type": "redacted_thinking", "data": reply.signature}, *calls] if calls and reply.reasoning else calls

    def _begin(self) -> None:
        self._send_named("message_start", message=self._message(Reply()))

    def _open_block(self) -> None:
        self._start({"type": self._open, str(self._open): ""} | ({"signature": ""} if self._open == "thinking" else {}))

    def _piece(self, text: str) -> None:
        self._delta({"type": f"{self._open}_delta", str(self._open): text})

    def _close_block(self) -> None:
        if self._open == "thinking":
            self._delta({"type": "signature_delta", "signature": MARK})
        if self._open:
            self._stop()

    def _keep_alive(self) -> None:
        self._send_named("ping")

    def _end(self, reply: Reply) -> None:
        for block in self._calls(reply):
            if "input" in block:
                self._start(block | {"input": {}})
                self._delta({"type": "input_json_delta", "partial_json": dumps(block["input"])})
            else:
                self._start(block)
            self._stop()
        ending = {"stop_reason": STOPS[reply.stop], "stop_sequence": None}
        self._send_named("message_delta", delta=ending, usage=self._message(reply)["usage"])
        self._send_named("message_stop")

    def _start(self, block: Json) -> None:
        self._send_named("content_block_start", index=self._index, content_block=block)

    def _delta(self, delta: Json) -> None:
        self._send_named("content_block_delta", index=self._index, delta=delta)

    def _stop(self) -> None:
        self._send_named("content_block_stop", index=self._index)
        self._index += 1


def _signature(block: Json) -> Any:
    return block.get("signature") or block.get("data")


def _read_message(message: Json, prompt: Prompt) -> None:
    role, content = message["role"], message["content"]
    if role == "system":
        return prompt.instruct(_content(content, prompt))
    turn = prompt.turn("assistant" if role == "assistant" else "user")
    if isinstance(content, str):
        turn.content += _content(content, prompt)
        return None
    for block in content:
        match block["type"]:
            case "tool_use":
                turn.calls.append(Call(block["id"], portable_name(block["name"]), block["input"]))
            case "tool_result":
                parts = _content(block.get("content"), prompt)
                turn.results.append(Result(block["tool_use_id"], parts, bool(block.get("is_error"))))
            case "thinking" | "redacted_thinking":
                turn.signatures.append(_signature(block))
            case _:
                turn.content += _content([block], prompt)
    return None


def _content(content: Any, prompt: Prompt) -> list[Text | Media]:
    if isinstance(content, str):
        return [Text(content)] if content else []
    parts: list[Text | Media] = []
    for block in content or ():
        if "cache_control" in block or "citations" in block:
            prompt.dropped.update(given(block, "cache_control", "citations"))
        match block:
            case {"type": "text"}:
                parts += _content(block["text"], prompt)
            case {"type": "image" | "document", "source": {"type": "base64"} as source}:
                parts.append(inline(source["media_type"], source["data"]))
            case {"type": "image" | "document" as kind, "source": {"type": "url", "url": url}}:
                parts.append(from_url(url, "image/*" if kind == "image" else PDF))
            case {
                "type": "document",
                "source": {"type": "text", "data": inner} | {"type": "content", "content": inner},
            }:
                for piece in (block.get("title"), block.get("context"), inner):
                    parts += _content(piece, prompt)
            case {"type": "tool_reference", "tool_name": name} | {
                "type": "tool_addition",
                "tool": {"type": "tool_reference", "name": name},
            }:
                parts.append(Text(f"The tool {portable_name(name)} is available."))
            case _:
                raise Untranslatable(f"a block of the type {block['type']!r}")
    return parts


def _read_tools(request: Json, prompt: Prompt) -> None:
    for tool in request.get("tools") or ():
        kind = tool.get("type") or "custom"
        if kind == "custom":
            prompt.offer(
                Tool(tool["name"], tool.get("description") or "", tool["input_schema"], bool(tool.get("strict")))
            )
            prompt.dropped.update(given(tool, "defer_loading", "input_examples", "cache_control"))
        elif kind.startswith("tool_search"):
            prompt.dropped.add("tool_search")
        else:
            raise Untranslatable(f"the tool {kind!r}, which only Anthropic's models know")
    choice = request.get("tool_choice") or {"type": "auto"}
    prompt.choice = {"any": "required", "tool": "required"}.get(choice["type"], choice["type"])
    prompt.forced_tool = portable_name(choice["name"]) if choice["type"] == "tool" else None
    prompt.is_parallel = not choice.get("disable_parallel_tool_use")

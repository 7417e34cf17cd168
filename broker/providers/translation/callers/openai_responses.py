"""A caller that speaks OpenAI's Responses. Nothing is stored for it, so each request has the whole conversation."""

from typing import Any

from broker.errors import BrokerError
from broker.executor import Json
from broker.providers.translation import MARK
from broker.providers.translation.callers import openai
from broker.providers.translation.callers.base import Caller
from broker.providers.translation.history import is_ours
from broker.providers.translation.neutral import (
    Call,
    Prompt,
    Reply,
    Result,
    Text,
    Tool,
    Untranslatable,
    given,
    portable_name,
)

SAMPLING = ("temperature", "top_p")
READ = {"model", "stream", "input", "instructions", "tools", "tool_choice", "parallel_tool_calls", "reasoning", "text"}
READ |= {"max_output_tokens", "include", *SAMPLING}
INCOMPLETE = {"length": "max_output_tokens", "refused": "content_filter"}


class ResponsesCaller(Caller):
    """The `Caller` of `openai-responses`."""

    OVERFLOW = openai.OVERFLOW

    def __init__(self, request: Json, tools: dict[str, Tool], id: str, model: str) -> None:
        super().__init__(request, tools, id, model)
        self._items: list[Json] = []
        self._pieces: list[str] = []
        self._sequence = 0

    @staticmethod
    def read(request: Json) -> Prompt:
        prompt, items = Prompt(sampling=given(request, *SAMPLING)), request.get("input") or []
        prompt.note_unread(request, READ if request.get("store") else {*READ, "store"}, ("top_logprobs", "moderation"))
        prompt.instruct(openai.content_of(request.get("instructions")))
        openai.read_tools(request.get("tools"), prompt)
        for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
            _read_item(item, prompt)
        openai.read_choice(request, prompt)
        text, reasoning = request.get("text") or {}, request.get("reasoning") or {}
        openai.read_format(text.get("format"), prompt)
        prompt.effort = reasoning.get("effort")
        prompt.note_unread(text | reasoning, ("format", "effort"))
        return prompt

    @staticmethod
    def without_our_reasoning(turns: list[Json]) -> list[Json]:
        return [item for item in turns if not is_ours(item.get("encrypted_content"))]

    def reply(self, reply: Reply) -> Json:
        blocks = [(kind, text) for kind, text in (("thinking", reply.thinking), ("text", reply.text)) if text]
        items = [self._block(kind, text, n) for n, (kind, text) in enumerate(blocks)]
        return self._finished(reply, items + self._calls(reply))

    def count(self, tokens: int) -> Json:
        return {"object": "response.input_tokens", "input_tokens": tokens}

    def failure(self, error: BrokerError) -> bytes:
        self._write([])
        code = {429: "rate_limit_exceeded"}.get(error.status, "server_error" if error.status >= 500 else error.code)
        self._event("failed", response=self._response("failed") | {"error": {"code": code, "message": error.detail}})
        return self._flush()

    def _response(self, status: str = "in_progress") -> Json:
        request = self._request
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "store": False,
            "parallel_tool_calls": request.get("parallel_tool_calls") is not False,
            "tool_choice": request.get("tool_choice") or "auto",
            "tools": [],
        }

    def _finished(self, reply: Reply, items: list[Json]) -> Json:
        usage, reason = reply.usage, INCOMPLETE.get(reply.stop)
        written = usage.cache_write + usage.cache_write_1h
        return self._response("incomplete" if reason else "completed") | {
            "incomplete_details": {"reason": reason} if reason else None,
            "output": items,
            "usage": {
                "input_tokens": usage.all_input,
                "input_tokens_details": {"cached_tokens": usage.cache_read, "cache_write_tokens": written},
                "output_tokens": usage.all_output,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.all_input + usage.all_output,
            },
        }

    def _block(self, kind: str | None, text: str | None, n: int) -> Json:
        """With no text, the item as it begins."""
        parts = [] if text is None else [_part(kind, text)]
        if kind == "thinking":
            return {"type": "reasoning", "id": f"rs_{self._id}_{n}", "summary": parts, "encrypted_content": MARK}
        status = "completed" if parts else "in_progress"
        return {"type": "message", "id": f"msg_{self._id}_{n}", "role": "assistant", "status": status, "content": parts}

    def _calls(self, reply: Reply) -> list[Json]:
        items: list[Json] = []
        if reply.calls and reply.reasoning:
            items.append(
                {"type": "reasoning", "id": f"rs_{self._id}", "summary": [], "encrypted_content": reply.signature}
            )
        for n, call in enumerate(reply.calls):
            tool = self._tool(call)
            named = {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
            item: Json
            if tool.kind == "custom":
                prefix, item = "ctc", {"type": "custom_tool_call", "input": call.as_free_form, **named}
            elif tool.kind == "tool_search":
                prefix, item = "tsc", {"type": "tool_search_call", "execution": "client", "arguments": call.as_object}
            else:
                prefix, item = "fc", {"type": "function_call", "arguments": call.as_text, **named}
            items.append(item | {"id": f"{prefix}_{self._id}_{n}", "call_id": call.id, "status": "completed"})
        return items

    def _begin(self) -> None:
        self._event("created", response=self._response())

    def _open_block(self) -> None:
        n, is_text = len(self._items), self._open == "text"
        item = self._block(self._open, None, n)
        self._at = {"item_id": item["id"], "output_index": n, "content_index" if is_text else "summary_index": 0}
        self._part_event = "content_part" if is_text else "reasoning_summary_part"
        self._text_event = "output_text" if is_text else "reasoning_summary_text"
        self._event("output_item.added", output_index=n, item=item)
        self._event(f"{self._part_event}.added", **self._at, part=_part(self._open, ""))

    def _piece(self, text: str) -> None:
        self._pieces.append(text)
        self._event(f"{self._text_event}.delta", **self._at, delta=text, logprobs=[])

    def _close_block(self) -> None:
        if self._open:
            text, self._pieces = "".join(self._pieces), []
            self._event(f"{self._text_event}.done", **self._at, text=text, logprobs=[])
            self._event(f"{self._part_event}.done", **self._at, part=_part(self._open, text))
            self._item_done(self._block(self._open, text, len(self._items)))

    def _keep_alive(self) -> None:
        self._event("in_progress", response=self._response())

    def _end(self, reply: Reply) -> None:
        for item in self._calls(reply):
            at = {"item_id": item["id"], "output_index": len(self._items)}
            field = {"function_call": "arguments", "custom_tool_call": "input"}.get(item["type"])
            self._event("output_item.added", output_index=len(self._items), item=item | ({field: ""} if field else {}))
            if field:
                self._event(f"{item['type']}_{field}.delta", **at, delta=item[field])
                self._event(f"{item['type']}_{field}.done", **at, **given(item, "name", field))
            self._item_done(item)
        response = self._finished(reply, self._items)
        self._event(response["status"], response=response)

    def _item_done(self, item: Json) -> None:
        self._event("output_item.done", output_index=len(self._items), item=item)
        self._items.append(item)

    def _event(self, name: str, /, **data: Any) -> None:
        self._send_named(f"response.{name}", sequence_number=self._sequence, **data)
        self._sequence += 1


def _part(kind: str | None, text: str) -> Json:
    if kind == "thinking":
        return {"type": "summary_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": []}


def _read_item(item: Json, prompt: Prompt) -> None:
    match item.get("type") or "message":
        case "message" if item["role"] in ("system", "developer"):
            prompt.instruct(openai.content_of(item["content"]))
        case "message":
            role = item["role"]
            prompt.turn("assistant" if role == "assistant" else "user").content += openai.content_of(item["content"])
        case "reasoning":
            prompt.turn("assistant").signatures.append(item.get("encrypted_content") or "")
        case "function_call" | "custom_tool_call" | "tool_search_call" if item.get("execution") != "server":
            name = portable_name(item.get("name", "tool_search"), item.get("namespace"))
            arguments = {"input": item["input"]} if "input" in item else item["arguments"]
            prompt.turn("assistant").calls.append(Call(item["call_id"], name, arguments))
        case "function_call_output" | "custom_tool_call_output":
            prompt.turn("user").results.append(Result(item["call_id"], openai.content_of(item["output"])))
        case "tool_search_output" if item.get("execution") != "server":
            openai.read_tools(item["tools"], found := Prompt())
            openai.read_tools(item["tools"], prompt)
            prompt.turn("user").results.append(Result(item["call_id"], [Text(f"Tools found: {[*found.tools]}")]))
        case "additional_tools":
            openai.read_tools(item["tools"], prompt)
        case kind:
            raise Untranslatable(f"an item of the type {kind!r}")

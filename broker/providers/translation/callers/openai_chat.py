"""A caller that speaks OpenAI's Chat Completions. Reasoning goes in the fields that compatible servers use for it."""

from broker.executor import Json
from broker.providers.formats.base import objects
from broker.providers.formats.openai_chat import CAP_FIELDS
from broker.providers.translation.callers import openai
from broker.providers.translation.callers.base import Caller
from broker.providers.translation.history import is_ours
from broker.providers.translation.neutral import Call, Prompt, Reply, Result, Untranslatable, given, portable_name

SAMPLING = ("temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty")
READ = {"model", "stream", "stream_options", "messages", "tools", "tool_choice", "parallel_tool_calls", "stop", "n"}
READ |= {"reasoning_effort", "reasoning", "response_format", *CAP_FIELDS, *SAMPLING}
REFUSED = ("audio", "logprobs", "logit_bias", "functions", "moderation", "guided_json", "structured_outputs", "grammar")
STOPS = {"end": "stop", "calls": "tool_calls", "length": "length", "refused": "content_filter"}


class ChatCaller(Caller):
    """The `Caller` of `openai-chat`."""

    OVERFLOW = openai.OVERFLOW

    @staticmethod
    def read(request: Json) -> Prompt:
        stop, reasoning = request.get("stop") or [], request.get("reasoning") or {}
        prompt = Prompt(sampling=given(request, *SAMPLING), stop=[stop] if isinstance(stop, str) else stop)
        prompt.note_unread(request, READ, REFUSED)
        for message in request["messages"]:
            _read_message(message, prompt)
        openai.read_tools(request.get("tools"), prompt)
        openai.read_choice(request, prompt)
        openai.read_format(request.get("response_format"), prompt)
        prompt.effort = request.get("reasoning_effort") or reasoning.get("effort")
        prompt.thinking_budget = reasoning.get("max_tokens")
        return prompt

    @staticmethod
    def without_our_reasoning(turns: list[Json]) -> list[Json]:
        return [
            {name: value for name, value in turn.items() if not name.startswith("reasoning")}
            if any(map(is_ours, _signatures(turn)))
            else turn
            for turn in turns
        ]

    def reply(self, reply: Reply) -> Json:
        message = {"role": "assistant", "content": reply.text or (None if reply.calls else "")} | self._calls(reply)
        message |= {"reasoning_content": reply.thinking} if reply.thinking else {}
        choice = {"index": 0, "message": message, "finish_reason": STOPS[reply.stop], "logprobs": None}
        return self._envelope("chat.completion") | {"choices": [choice], "usage": _usage(reply)}

    def _envelope(self, kind: str = "chat.completion.chunk") -> Json:
        return {"id": f"chatcmpl-{self._id}", "object": kind, "created": self._created, "model": self._model}

    def _calls(self, reply: Reply) -> Json:
        fields: Json = {"tool_calls": [self._call(call) for call in reply.calls]} if reply.calls else {}
        if reply.calls and reply.reasoning:
            detail = {"type": "reasoning.encrypted", "index": 0, "id": reply.calls[0].id, "data": reply.signature}
            fields["reasoning_details"] = [detail]
        return fields

    def _call(self, call: Call) -> Json:
        tool = self._tool(call)
        inner = {"input": call.as_free_form} if tool.kind == "custom" else {"arguments": call.as_text}
        return {"id": call.id, "type": tool.kind, tool.kind: {"name": tool.name} | inner}

    def _begin(self) -> None:
        self._delta({"role": "assistant", "content": ""})

    def _piece(self, text: str) -> None:
        self._delta({"content" if self._open == "text" else "reasoning_content": text})

    def _keep_alive(self) -> None:
        self._delta({})

    def _end(self, reply: Reply) -> None:
        if fields := self._calls(reply):
            self._delta(fields | {"tool_calls": [call | {"index": n} for n, call in enumerate(fields["tool_calls"])]})
        self._delta({}, STOPS[reply.stop])
        if (self._request.get("stream_options") or {}).get("include_usage"):
            self._send(self._envelope() | {"choices": [], "usage": _usage(reply)})
        self._events.append(b"data: [DONE]\n\n")

    def _delta(self, delta: Json, finish_reason: str | None = None) -> None:
        self._send(self._envelope() | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})


def _signatures(message: Json) -> list[str]:
    return [detail["data"] for detail in objects(message.get("reasoning_details")) if detail.get("data")]


def _read_message(message: Json, prompt: Prompt) -> None:
    content = openai.content_of(message.get("content") or message.get("refusal"))
    if message.get("name"):
        prompt.dropped.add("a message's name")
    match message["role"]:
        case "user":
            prompt.turn("user").content += content
        case "assistant":
            turn = prompt.turn("assistant")
            turn.content += content
            turn.signatures += _signatures(message)
            for call in map(openai.flat, message.get("tool_calls") or ()):
                arguments = {"input": call["input"]} if "input" in call else call["arguments"]
                turn.calls.append(Call(call["id"], portable_name(call["name"]), arguments))
        case "tool":
            prompt.turn("user").results.append(Result(message["tool_call_id"], content))
        case "system" | "developer":
            prompt.instruct(content)
        case role:
            raise Untranslatable(f"a message with the role {role!r}")


def _usage(reply: Reply) -> Json:
    usage = reply.usage
    written = usage.cache_write + usage.cache_write_1h
    return {
        "prompt_tokens": usage.all_input,
        "completion_tokens": usage.all_output,
        "total_tokens": usage.all_input + usage.all_output,
        "prompt_tokens_details": {"cached_tokens": usage.cache_read, "cache_write_tokens": written},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }

"""OpenAI's Chat Completions, and the family that is compatible with it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import orjson

from broker.executor import Api, Json
from broker.testing.dialects.base import (
    OPENAI_REASONING_MODEL,
    THOUGHT_SIGNATURE,
    UNSIGNED_GEMINI_MODEL,
    calls_as_text,
    check_openai_functions,
    late_error,
    parts_of,
    text_of,
)
from broker.testing.errors import require
from broker.testing.script import Asked, Served
from broker.testing.vendors import Vendor
from broker.util.jsontext import dumps

MAX_TOOLS = 128
ROLES = ("system", "developer", "user", "assistant", "tool", "function")
# What a vendor that reports its own charge asks for a token. No catalogue has this price.
REPORTED_USD_PER_TOKEN = 7e-6
_NO_TOOLS_WHILE_REASONING = re.compile(r"gpt-(5\.[6-9]|[6-9])")


class ChatDialect:
    """`POST /chat/completions`."""

    api: Api = "openai-chat"

    def read(self, body: Json, headers: Mapping[str, str], path: str) -> Asked:
        def said_by(role: str) -> list[str]:
            return [text_of(message.get("content")) for message in body["messages"] if message["role"] == role]

        return Asked(
            self.api,
            body,
            headers,
            model=body["model"],
            streamed=bool(body.get("stream")),
            cap=body.get("max_completion_tokens") or body.get("max_tokens"),
            step=len(said_by("assistant")),
            prompt="\n".join(said_by("user")),
            tool_results=said_by("tool"),
            tools=[tool.get("function", {}).get("name") for tool in body.get("tools", ())],
        )

    def check(self, asked: Asked, vendor: Vendor) -> None:
        _check_options(asked, vendor)
        messages = asked.body["messages"]
        require(messages, "Invalid 'messages': empty array.")
        _check_order(messages, vendor)
        last_user = max((n for n, message in enumerate(messages) if message["role"] == "user"), default=-1)
        for n, message in enumerate(messages):
            _check_content(message, asked.model, vendor)
            if message["role"] == "assistant":
                _check_assistant(message, asked.model, vendor, is_current_turn=n > last_user)

    def prompt(self, body: Json) -> tuple[list[Json], None]:
        return [*body.get("tools", ()), *body["messages"]], None

    def reply(self, served: Served) -> Json:
        turn, vendor = served.turn, served.vendor
        error = late_error(served)
        if error and vendor.late_error in ("chunk", "event"):
            return error
        choice = {"index": 0, "message": _message(served), "finish_reason": _finish_reason(served)}
        if error and vendor.late_error == "choice":
            choice |= error
        usage = {} if error and not turn.text else {"usage": _usage(served)}
        return _envelope(served, "chat.completion") | {"choices": [choice]} | usage | dict(turn.reply_fields)

    def stream(self, served: Served) -> Iterator[str]:
        turn, vendor = served.turn, served.vendor
        envelope = _envelope(served, "chat.completion.chunk") | dict(turn.reply_fields)
        usage = envelope.pop("usage", _usage(served))
        [choice] = envelope.pop("choices", [{"message": _message(served), "finish_reason": _finish_reason(served)}])

        def chunk(**fields: Any) -> str:
            return f"data: {dumps(envelope | fields)}\n\n"

        if "keeps_alive" in vendor.quirks:
            yield ": keep-alive\n\n"
        error = late_error(served)
        running = {"usage": usage} if vendor.stream_usage == "every_chunk" else {}
        for delta in () if error and not turn.text else _deltas(served, choice["message"]):
            yield chunk(choices=[{"index": 0, "delta": delta, "finish_reason": None}], **running)

        last: Json = {"index": 0, "delta": {}, "finish_reason": choice["finish_reason"] or None}
        if error and vendor.late_error == "event":
            yield f"event: error\ndata: {dumps(error)}\n\n"
            return
        if error and vendor.late_error == "chunk":
            yield f"data: {dumps(error)}\n\n"
        elif error:
            yield chunk(choices=[last], **(error if vendor.late_error == "choice" else {}))
        elif vendor.stream_usage == "in_choice":
            yield chunk(choices=[last | {"usage": usage}])
        elif vendor.stream_usage == "x_groq":
            yield chunk(choices=[last], x_groq={"usage": usage})
        elif vendor.stream_usage != "own_chunk":
            yield chunk(choices=[last], usage=usage)
        else:
            yield chunk(choices=[last])
            if served.asked.body.get("stream_options", {}).get("include_usage"):
                yield chunk(choices=[], usage=usage)
        yield "data: [DONE]\n\n"


def _check_options(asked: Asked, vendor: Vendor) -> None:
    body, model = asked.body, asked.model
    require(
        asked.streamed or not body.get("stream_options"),
        "The 'stream_options' parameter is only allowed when 'stream' is enabled.",
    )
    require(
        "web_search_options" not in body or not model.startswith("gpt-") or "search" in model,
        "Web search options not supported with this model.",
    )
    if "no_max_tokens" in vendor.quirks and OPENAI_REASONING_MODEL.match(model):
        require(
            "max_tokens" not in body,
            "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens'.",
        )
    tools = body.get("tools", ())
    require(tools or not body.get("tool_choice"), "'tool_choice' is only allowed when 'tools' are specified.")
    require(len(tools) <= MAX_TOOLS, f"Invalid 'tools': array too long. Expected maximum length {MAX_TOOLS}.")
    functions = [tool["function"] for tool in tools if "function" in tool]
    check_openai_functions(functions, vendor, max_name_chars=64)
    if functions and _NO_TOOLS_WHILE_REASONING.match(model):
        require(
            body.get("reasoning_effort") == "none",
            f"Function tools with reasoning_effort are not supported for {model} in /v1/chat/completions. To use "
            "function tools, use /v1/responses or set reasoning_effort to 'none'.",
        )


def _check_order(messages: list[Json], vendor: Vendor) -> None:
    unanswered: list[str] = []
    previous = None
    for message in messages:
        role = message["role"]
        require(role in ROLES, f"Invalid value: {role!r}. Supported values are: {', '.join(ROLES)}.")
        if role == "tool":
            require(
                message["tool_call_id"] in unanswered,
                "Messages with role 'tool' must be a response to a preceding message with 'tool_calls'.",
            )
            unanswered.remove(message["tool_call_id"])
        else:
            _require_answered(unanswered)
            unanswered = [call["id"] for call in message.get("tool_calls") or ()]
            require(all(unanswered), "Invalid 'tool_calls': an id is an empty string.")
            require(len(set(unanswered)) == len(unanswered), "Duplicate value for 'tool_call_id'.")
        if "no_user_after_tool" in vendor.quirks:
            require((previous, role) != ("tool", "user"), "Unexpected role 'user' after role 'tool'")
        previous = role
    _require_answered(unanswered)


def _require_answered(unanswered: list[str]) -> None:
    require(
        not unanswered,
        "An assistant message with 'tool_calls' must be followed by tool messages responding to each 'tool_call_id'. "
        f"The following tool_call_ids did not have response messages: {', '.join(unanswered)}",
    )


def _check_content(message: Json, model: str, vendor: Vendor) -> None:
    content = message.get("content")
    require(content is not None or message.get("tool_calls"), "Invalid value for 'content': got null.")
    if "any_content_part" in vendor.quirks:
        return
    allowed = {"text", "refusal"}
    if message["role"] == "user":
        allowed |= (
            {"image_url", "file"} if OPENAI_REASONING_MODEL.match(model) else {"image_url", "file", "input_audio"}
        )
    for part in parts_of(content):
        require(part["type"] in allowed, "Content blocks are expected to be either text or image_url type.")


def _check_assistant(message: Json, model: str, vendor: Vendor, *, is_current_turn: bool) -> None:
    calls, quirks = message.get("tool_calls") or [], vendor.quirks
    if "no_empty_assistant" in quirks:
        require(message.get("content") or calls, "Assistant message must have either content or tool_calls.")
    if "no_reasoning_content" in quirks:
        require("reasoning_content" not in message, "For 'role:assistant', 'reasoning_content' is unsupported.")
    if calls and is_current_turn and "needs_reasoning_back" in quirks:
        require("reasoning_content" in message, "Missing `reasoning_content` field in the assistant message.")
    if calls and is_current_turn and "signs_calls" in quirks and not UNSIGNED_GEMINI_MODEL.match(model):
        signature = calls[0].get("extra_content", {}).get("google", {}).get("thought_signature")
        require(signature, "Function call is missing a thought_signature in functionCall parts.")
    for call in calls:
        name = call.get("function", call.get("custom"))["name"]
        require(re.fullmatch(r"[a-zA-Z0-9_-]+", name), "Invalid 'function.name': string does not match pattern.")
        if "short_call_ids" in quirks:
            require(re.fullmatch(r"[a-zA-Z0-9]{9}", call["id"]), "Tool call id must be a-z, A-Z, 0-9, of length 9.")
        arguments = call["function"]["arguments"] if "function" in call else "{}"
        require(isinstance(arguments, str), "Invalid type for 'function.arguments': expected a string.")
        if "no_broken_arguments" in quirks:
            status = 500 if vendor.name == "llama.cpp" else 400
            require(_is_object(arguments), "Failed to parse tool call arguments as JSON.", status)


def _is_object(text: str) -> bool:
    try:
        return isinstance(orjson.loads(text), dict)
    except orjson.JSONDecodeError:
        return False


def _envelope(served: Served, kind: str) -> Json:
    return {"id": served.id, "object": kind, "created": 0, "model": served.asked.model}


def _message(served: Served) -> Json:
    turn, vendor = served.turn, served.vendor
    message: Json = {"role": "assistant", "content": turn.text or None}
    if turn.thinking and "content_parts" in vendor.quirks:
        thinking = {"type": "thinking", "thinking": [{"type": "text", "text": turn.thinking}]}
        message["content"] = [thinking, *([{"type": "text", "text": turn.text}] if turn.text else [])]
    elif vendor.reasoning_field and (turn.thinking or "needs_reasoning_back" in vendor.quirks):
        message[vendor.reasoning_field] = turn.thinking
    for n, (tool, arguments) in enumerate(calls_as_text(served)):
        id = f"{served.id[-7:]}{n:02}" if "short_call_ids" in vendor.quirks else f"{served.id}_{n}"
        call: Json = {"id": id, "type": "function", "function": {"name": tool, "arguments": arguments}}
        if "signs_calls" in vendor.quirks and n == 0:
            call["extra_content"] = {"google": {"thought_signature": THOUGHT_SIGNATURE}}
        message.setdefault("tool_calls", []).append(call)
    return message


def _finish_reason(served: Served) -> str:
    turn, quirks = served.turn, served.vendor.quirks
    if turn.finish is not None:
        return turn.finish
    if turn.failure:
        return "error"
    if served.cut_off:
        return "length"
    if "no_finish_reason" in quirks:
        return ""
    is_stop = not turn.tool_calls or (served.asked.streamed and "calls_finish_as_stop" in quirks)
    return "stop" if is_stop else "tool_calls"


def _usage(served: Served) -> Json:
    turn, vendor = served.turn, served.vendor
    total = served.all_input_tokens + served.output_tokens
    usage: Json = {
        "prompt_tokens": served.all_input_tokens,
        "completion_tokens": served.output_tokens,
        "total_tokens": total,
    }
    if vendor.cached_field:
        usage[vendor.cached_field] = turn.cache_read_tokens
    else:
        cached = {"cached_tokens": turn.cache_read_tokens, "cache_write_tokens": turn.cache_write_tokens}
        usage["prompt_tokens_details"] = cached
    if "reports_cost" in vendor.quirks:
        usage["cost"] = round(total * REPORTED_USD_PER_TOKEN, 9)
    return usage


def _deltas(served: Served, message: Json) -> Iterator[Json]:
    vendor = served.vendor
    yield {"role": "assistant", "content": ""}
    if vendor.reasoning_field in message:
        yield {vendor.reasoning_field: message[vendor.reasoning_field]}
    if isinstance(message.get("content"), list):
        yield {"content": message["content"][:1]}
    for piece in served.turn.pieces():
        yield {"content": piece}
    for index, call in enumerate(message.get("tool_calls", ())):
        if "calls_at_index_0" in vendor.quirks:
            yield {"tool_calls": [call | {"index": 0}]}
            continue
        function = call["function"]
        yield {"tool_calls": [call | {"index": index, "function": function | {"arguments": function["arguments"][:1]}}]}
        yield {"tool_calls": [{"index": index, "function": {"arguments": function["arguments"][1:]}}]}

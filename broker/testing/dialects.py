"""The provider's side of each wire format."""

from collections.abc import Iterator, Mapping
from itertools import count, groupby
from typing import Any, Protocol

from broker.executor import Json
from broker.testing.script import Asked, Served
from broker.util.jsontext import dumps


class Dialect(Protocol):
    def read(self, body: Json, headers: Mapping[str, str], path: str) -> Asked: ...

    def reply(self, served: Served) -> Json: ...

    def stream(self, served: Served) -> Iterator[str]:
        """Whole server-sent events."""


def text_of(content: Any) -> str:
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content or ())


def named_event(type: str, **data: Any) -> str:
    return f"event: {type}\ndata: {dumps({'type': type, **data})}\n\n"


class ChatDialect:
    def read(self, body: Json, headers: Mapping[str, str], path: str) -> Asked:
        def said_by(role: str) -> list[str]:
            return [text_of(message.get("content")) for message in body["messages"] if message["role"] == role]

        return Asked(
            "openai-chat",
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

    def reply(self, served: Served) -> Json:
        message: Json = {"role": "assistant", "content": served.turn.text or None}
        if served.turn.tool_calls:
            message["tool_calls"] = [
                {"id": f"{served.id}_{n}", "type": "function", "function": {"name": tool, "arguments": dumps(args)}}
                for n, (tool, args) in enumerate(served.turn.tool_calls)
            ]
        finish = "length" if served.cut_off else "tool_calls" if served.turn.tool_calls else "stop"
        return {
            "id": served.id,
            "object": "chat.completion",
            "created": 0,
            "model": served.asked.model,
            "choices": [{"index": 0, "message": message, "finish_reason": finish}],
            "usage": {
                "prompt_tokens": served.all_input_tokens,
                "completion_tokens": served.output_tokens,
                "total_tokens": served.all_input_tokens + served.output_tokens,
                "prompt_tokens_details": {
                    "cached_tokens": served.turn.cache_read_tokens,
                    "cache_write_tokens": served.turn.cache_write_tokens,
                },
            },
        } | dict(served.turn.reply_fields)

    def stream(self, served: Served) -> Iterator[str]:
        whole = self.reply(served)
        [choice], usage = whole.pop("choices"), whole.pop("usage")

        def chunk(**fields: Any) -> str:
            return f"data: {dumps(whole | {'object': 'chat.completion.chunk'} | fields)}\n\n"

        def delta(finish: str | None = None, **fields: Any) -> str:
            return chunk(choices=[{"index": 0, "delta": fields, "finish_reason": finish}])

        yield delta(role="assistant", content="")
        for piece in served.turn.pieces():
            yield delta(content=piece)
        for index, call in enumerate(choice["message"].get("tool_calls", ())):
            arguments = call["function"]["arguments"]
            yield delta(
                tool_calls=[call | {"index": index, "function": call["function"] | {"arguments": arguments[:1]}}]
            )
            yield delta(tool_calls=[{"index": index, "function": {"arguments": arguments[1:]}}])
        yield delta(choice["finish_reason"])
        if served.asked.body.get("stream_options", {}).get("include_usage"):
            yield chunk(choices=[], usage=usage)
        yield "data: [DONE]\n\n"


class MessagesDialect:
    def read(self, body: Json, headers: Mapping[str, str], path: str) -> Asked:
        from_user = [message["content"] for message in body["messages"] if message["role"] == "user"]
        blocks = [block for content in from_user if isinstance(content, list) for block in content]
        return Asked(
            "anthropic",
            body,
            headers,
            model=body["model"],
            streamed=bool(body.get("stream")),
            cap=body["max_tokens"],
            step=sum(message["role"] == "assistant" for message in body["messages"]),
            prompt="\n".join(map(text_of, from_user)),
            tool_results=[text_of(block.get("content")) for block in blocks if block["type"] == "tool_result"],
            tools=[tool.get("name") for tool in body.get("tools", ())],
        )

    def reply(self, served: Served) -> Json:
        turn = served.turn
        content: list[Json] = [{"type": "text", "text": turn.text}] if turn.text else []
        content += [
            {"type": "tool_use", "id": f"toolu_{served.id}_{n}", "name": tool, "input": args}
            for n, (tool, args) in enumerate(turn.tool_calls)
        ]
        return {
            "id": served.id,
            "type": "message",
            "role": "assistant",
            "model": served.asked.model,
            "content": content,
            "stop_reason": "max_tokens" if served.cut_off else "tool_use" if turn.tool_calls else "end_turn",
            "stop_sequence": None,
            "usage": {
                "input_tokens": turn.input_tokens,
                "cache_read_input_tokens": turn.cache_read_tokens,
                "cache_creation_input_tokens": turn.cache_write_tokens,
                "output_tokens": served.output_tokens,
            },
        } | dict(turn.reply_fields)

    def stream(self, served: Served) -> Iterator[str]:
        whole = self.reply(served)
        opening: Json = whole | {"content": [], "stop_reason": None, "usage": whole["usage"] | {"output_tokens": 1}}
        yield named_event("message_start", message=opening)
        for index, block in enumerate(whole["content"]):
            empty: Json
            if block["type"] == "text":
                empty, deltas = {"text": ""}, [{"type": "text_delta", "text": text} for text in served.turn.pieces()]
            else:
                empty, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": dumps(block["input"])}]
            yield named_event("content_block_start", index=index, content_block=block | empty)
            for delta in deltas:
                yield named_event("content_block_delta", index=index, delta=delta)
            yield named_event("content_block_stop", index=index)
        ending = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
        yield named_event("message_delta", delta=ending, usage={"output_tokens": served.output_tokens})
        yield named_event("message_stop")


class ResponsesDialect:
    def read(self, body: Json, headers: Mapping[str, str], path: str) -> Asked:
        given = body.get("input", [])
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        by_model = [i.get("role") == "assistant" or i.get("type", "").endswith("_call") for i in items]
        declared = [tool for holder in (body, *items) for tool in holder.get("tools") or ()]
        return Asked(
            "openai-responses",
            body,
            headers,
            model=body["model"],
            streamed=bool(body.get("stream")),
            cap=body.get("max_output_tokens"),
            step=sum(is_models for is_models, _ in groupby(by_model)),
            prompt="\n".join(text_of(item.get("content")) for item in items if item.get("role") == "user"),
            tool_results=[text_of(item["output"]) for item in items if item.get("type", "").endswith("_call_output")],
            tools=[name for name, _ in _declared(declared)],
        )

    def reply(self, served: Served) -> Json:
        turn, body = served.turn, served.asked.body
        output: list[Json] = []
        if turn.text:
            content = [{"type": "output_text", "text": turn.text, "annotations": []}]
            output.append({"type": "message", "id": f"msg_{served.id}", "role": "assistant", "content": content})
        holders = (body, *(body["input"] if isinstance(body.get("input"), list) else ()))
        known = dict(_declared([tool for holder in holders for tool in holder.get("tools") or ()]))
        for n, (tool, args) in enumerate(turn.tool_calls):
            call = {"id": f"fc_{served.id}_{n}", "call_id": f"{served.id}_{n}", "name": tool} | known.get(tool, {})
            if call.get("type") == "custom":
                output.append(call | {"type": "custom_tool_call", "input": args["input"]})
            else:
                output.append(call | {"type": "function_call", "arguments": dumps(args)})
        return {
            "id": f"resp_{served.id}",
            "object": "response",
            "created_at": 0,
            "model": served.asked.model,
            "status": "incomplete" if served.cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if served.cut_off else None,
            "error": None,
            "output": [item | {"status": "completed"} for item in output],
            "usage": {
                "input_tokens": served.all_input_tokens,
                "input_tokens_details": {
                    "cached_tokens": turn.cache_read_tokens,
                    "cache_write_tokens": turn.cache_write_tokens,
                },
                "output_tokens": served.output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": served.all_input_tokens + served.output_tokens,
            },
        } | dict(turn.reply_fields)

    def stream(self, served: Served) -> Iterator[str]:
        whole, numbers = self.reply(served), count()

        def event(type: str, **data: Any) -> str:
            return named_event(f"response.{type}", sequence_number=next(numbers), **data)

        yield event("created", response=whole | {"status": "in_progress", "output": [], "usage": None})
        for index, item in enumerate(whole["output"]):
            at = {"item_id": item["id"], "output_index": index}
            blanks: Json = {"content": [], "arguments": "", "input": "", "status": "in_progress"}
            opening = item | {name: blank for name, blank in blanks.items() if name in item}
            yield event("output_item.added", output_index=index, item=opening)
            if item["type"] == "message":
                [part], at = item["content"], at | {"content_index": 0}
                yield event("content_part.added", **at, part=part | {"text": ""})
                for piece in served.turn.pieces():
                    yield event("output_text.delta", **at, delta=piece, logprobs=[])
                yield event("output_text.done", **at, text=part["text"], logprobs=[])
                yield event("content_part.done", **at, part=part)
            elif item["type"] == "function_call":
                yield event("function_call_arguments.delta", **at, delta=item["arguments"])
                yield event("function_call_arguments.done", **at, name=item["name"], arguments=item["arguments"])
            yield event("output_item.done", output_index=index, item=item)
        yield event(whole["status"], response=whole)


def _declared(tools: list[Json]) -> Iterator[tuple[str, Json]]:
    """Each tool's name in a script, and the fields that call it. One in a namespace is NAMESPACE__NAME."""
    for tool in tools:
        name = tool.get("name") or tool["type"]
        if tool["type"] != "namespace":
            yield name, {"type": tool["type"]}
        for inner in tool.get("tools", ()):
            prefix = "" if name == "functions" else name.removesuffix("__") + "__"
            yield prefix + inner["name"], {"type": inner["type"], "name": inner["name"], "namespace": name}


class GeminiDialect:
    def read(self, body: Json, headers: Mapping[str, str], path: str) -> Asked:
        model, _, method = path.removeprefix("/v1beta/models/").rpartition(":")
        parts = [part for turn in body["contents"] if turn.get("role") != "model" for part in turn["parts"]]
        results = [part["functionResponse"]["response"] for part in parts if "functionResponse" in part]
        return Asked(
            "gemini",
            body,
            headers,
            model=model,
            streamed=method == "streamGenerateContent",
            cap=body.get("generationConfig", {}).get("maxOutputTokens"),
            step=sum(role == "model" for role, _ in groupby(turn.get("role") for turn in body["contents"])),
            prompt="\n".join(part["text"] for part in parts if "text" in part),
            tool_results=[str(result.get("output", result.get("error", dumps(result)))) for result in results],
            tools=[f["name"] for tool in body.get("tools", ()) for f in tool.get("functionDeclarations", ())],
        )

    def reply(self, served: Served) -> Json:
        turn = served.turn
        parts: list[Json] = [{"text": turn.text}] if turn.text else []
        parts += [{"functionCall": {"name": tool, "args": args}} for tool, args in turn.tool_calls]
        finish = "MAX_TOKENS" if served.cut_off else "STOP"
        return {
            "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": finish, "index": 0}],
            "usageMetadata": {
                "promptTokenCount": served.all_input_tokens,
                "cachedContentTokenCount": turn.cache_read_tokens,
                "candidatesTokenCount": served.output_tokens,
                "totalTokenCount": served.all_input_tokens + served.output_tokens,
            },
            "modelVersion": served.asked.model,
            "responseId": served.id,
        } | dict(turn.reply_fields)

    def stream(self, served: Served) -> Iterator[str]:
        whole = self.reply(served)
        [candidate] = whole["candidates"]
        so_far = {"usageMetadata": {"promptTokenCount": served.all_input_tokens}}
        for piece in served.turn.pieces():
            content = {"role": "model", "parts": [{"text": piece}]}
            yield f"data: {dumps(whole | so_far | {'candidates': [{'content': content, 'index': 0}]})}\r\n\r\n"
        rest = [part for part in candidate["content"]["parts"] if "text" not in part] or [{"text": ""}]
        last = candidate | {"content": {"role": "model", "parts": rest}}
        yield f"data: {dumps(whole | {'candidates': [last]})}\r\n\r\n"


DIALECTS: dict[str, Dialect] = {
    "/v1/chat/completions": ChatDialect(),
    "/v1/responses": ResponsesDialect(),
    "/v1/messages": MessagesDialect(),
    "/v1beta/models/{model}:generateContent": GeminiDialect(),
    "/v1beta/models/{model}:streamGenerateContent": GeminiDialect(),
}

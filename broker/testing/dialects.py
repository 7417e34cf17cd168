"""The provider's side of each wire format."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from broker.executor import Json
from broker.jsontext import dumps
from broker.testing.script import Asked, Served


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
        }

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
        }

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


DIALECTS: dict[str, Dialect] = {"/v1/chat/completions": ChatDialect(), "/v1/messages": MessagesDialect()}

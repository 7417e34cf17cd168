"""A provider of OpenAI's Responses. It is asked to store nothing, since the caller could not refer to it."""

from collections.abc import Iterator

from broker.executor import Json, ModelInfo
from broker.providers.formats.base import objects
from broker.providers.translation.neutral import (
    Call,
    Media,
    Piece,
    Prompt,
    Reply,
    Text,
    Turn,
    Untranslatable,
    given,
    joined,
)
from broker.providers.translation.targets import openai

STREAMED: Json = {"stream": True}
LEAST_CAP = 16
REASONING_FIELDS = ("id", "summary", "content", "encrypted_content")


def write(prompt: Prompt, model: ModelInfo) -> Json:
    if prompt.stop:
        raise Untranslatable("stop sequences")
    body: Json = {"input": [item for turn in prompt.turns for item in _items(turn)], "store": False}
    body |= openai.sampling(prompt, model, "temperature", "top_p")
    if prompt.system:
        body["instructions"] = joined(prompt.system)
    if prompt.cap:
        body["max_output_tokens"] = max(prompt.cap, LEAST_CAP)
    if prompt.tools:
        # Here a function is strict unless it says otherwise.
        body["tools"] = [{"type": "function", "strict": False} | function for function in openai.functions(prompt)]
        body["tool_choice"] = {"type": "function", "name": prompt.forced_tool} if prompt.forced_tool else prompt.choice
        body["parallel_tool_calls"] = prompt.is_parallel
    if openai.REASONING_MODEL.search(model.provider_name):
        body["include"] = ["reasoning.encrypted_content"]
    if effort := openai.reasoning_effort(prompt, model):
        body["reasoning"] = {"effort": effort}
    if prompt.schema:
        body["text"] = {"format": {"type": "json_schema"} | openai.answer_schema(prompt, prompt.schema)}
    elif prompt.wants_json:
        body["text"] = {"format": {"type": "json_object"}}
    return body


def _items(turn: Turn) -> Iterator[Json]:
    for item in turn.reasoning or ():
        yield {"type": "reasoning"} | given(item, *REASONING_FIELDS)
    for result in turn.results:
        text = result.text_with_error
        output = [_part(Text(text)), *map(_part, result.media)] if result.media else text
        yield {"type": "function_call_output", "call_id": result.call_id, "output": output}
    if Media in map(type, turn.content):
        yield {"type": "message", "role": turn.role, "content": [*map(_part, turn.content)]}
    elif turn.content:
        yield {"type": "message", "role": turn.role, "content": joined(turn.content)}
    for call in turn.calls:
        yield {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.as_text}


def _part(part: Text | Media) -> Json:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if part.is_image:
        return {"type": "input_image", "image_url": part.as_url, "detail": "auto"}
    if part.type.startswith(("audio/", "video/")):
        raise part.untranslatable()
    source = {"file_url": part.url} if part.url else {"filename": part.name, "file_data": part.as_url}
    return {"type": "input_file"} | source


def read(answer: Json) -> Reply:
    reply = Reply(reasoning=[])
    for item in objects(answer["output"]):
        parts = objects(item.get("summary")) + objects(item.get("content"))
        text = "".join(part.get("text") or part.get("refusal") or "" for part in parts)
        if item["type"] == "message":
            reply.text += text
        elif item["type"] == "function_call":
            reply.calls.append(Call(item["call_id"], item["name"], item["arguments"]))
        elif item["type"] == "reasoning":
            reply.thinking += text
            if item.get("encrypted_content") or item.get("content"):
                reply.reasoning.append(given(item, *REASONING_FIELDS))
    return reply


def pieces(event: Json) -> Iterator[Piece]:
    match event.get("type"):
        case "response.output_text.delta" | "response.refusal.delta":
            yield "text", event["delta"]
        case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
            yield "thinking", event["delta"]

"""A provider of OpenAI's Chat Completions, or of one of its relatives."""

import re
from collections.abc import Iterator
from typing import Any

from broker.executor import Json, ModelInfo
from broker.providers.formats.base import objects
from broker.providers.translation.history import NO_SIGNATURE
from broker.providers.translation.neutral import (
    PDF,
    Call,
    Media,
    Piece,
    Prompt,
    Reply,
    Text,
    Turn,
    digest,
    given,
    joined,
)
from broker.providers.translation.targets import openai

STREAMED: Json = {"stream": True, "stream_options": {"include_usage": True}}
REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details")
AUDIO_FORMATS = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mp3": "mp3", "audio/mpeg": "mp3"}
_NO_TOOLS_WHILE_REASONING = re.compile(r"gpt-(5\.[6-9]|[6-9])")
_MISTRAL = re.compile(r"(mi|magi|dev|code|mini)stral")


def write(prompt: Prompt, model: ModelInfo) -> Json:
    messages = [{"role": "system", "content": joined(prompt.system)}] if prompt.system else []
    for turn in prompt.turns:
        messages += [_assistant(turn, model)] if turn.role == "assistant" else _user(turn, model)
    body: Json = {"messages": messages}
    body |= openai.sampling(prompt, model, "temperature", "top_p", "seed", "frequency_penalty", "presence_penalty")
    effort = openai.reasoning_effort(prompt, model)
    if prompt.tools:
        body["tools"] = [{"type": "function", "function": function} for function in openai.functions(prompt)]
        if prompt.forced_tool:
            body["tool_choice"] = {"type": "function", "function": {"name": prompt.forced_tool}}
        elif prompt.choice != "auto":
            body["tool_choice"] = prompt.choice
        if not prompt.is_parallel:
            body["parallel_tool_calls"] = False
        if _NO_TOOLS_WHILE_REASONING.match(model.provider_name):
            prompt.dropped.update(["reasoning effort"] if effort else [])
            effort = "none"
    if prompt.schema:
        body["response_format"] = {"type": "json_schema", "json_schema": openai.answer_schema(prompt, prompt.schema)}
    elif prompt.wants_json:
        body["response_format"] = {"type": "json_object"}
    optional = {"max_tokens": prompt.cap, "stop": prompt.stop, "reasoning_effort": effort}
    return body | {name: value for name, value in optional.items() if value}


def _id(id: str, model: ModelInfo) -> str:
    """Mistral takes only nine letters and digits."""
    return digest(id) if _MISTRAL.search(model.provider_name) else id


def _assistant(turn: Turn, model: ModelInfo) -> Json:
    message: Json = {"role": "assistant", "content": _content(turn.content) or None}
    if turn.calls:
        reasoning = turn.reasoning or {}
        message |= given(reasoning, *REASONING_FIELDS)
        message["tool_calls"] = [
            {"id": _id(call.id, model), "type": "function", "function": {"name": call.name, "arguments": _whole(call)}}
            for call in turn.calls
        ]
        if "signature" in reasoning or model.provider_name.startswith("gemini"):
            signature = reasoning.get("signature", NO_SIGNATURE)
            message["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": signature}}
    return message


def _whole(call: Call) -> str:
    """Local servers refuse earlier arguments that are not JSON."""
    return Call(call.id, call.name, call.as_object).as_text


def _user(turn: Turn, model: ModelInfo) -> list[Json]:
    """A tool's message holds only text, so its images follow as the user's."""
    if not turn.results:
        return [{"role": "user", "content": _content(turn.content)}]
    messages: list[Json] = [
        {"role": "tool", "tool_call_id": _id(result.call_id, model), "content": result.text_with_error}
        for result in turn.results
    ]
    if content := [*(part for result in turn.results for part in result.media), *turn.content]:
        if _MISTRAL.search(model.provider_name):
            # Mistral refuses a user's message straight after a tool's.
            messages.append({"role": "assistant", "content": "I have the results."})
        messages.append({"role": "user", "content": _content(content)})
    return messages


def _content(content: list[Text | Media]) -> str | list[Json]:
    """Every server takes a string, and not all take parts."""
    return [*map(_part, content)] if Media in map(type, content) else joined(content)


def _part(part: Text | Media) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if part.is_image:
        return {"type": "image_url", "image_url": {"url": part.as_url}}
    if part.data and part.type == PDF:
        return {"type": "file", "file": {"filename": part.name, "file_data": part.as_url}}
    if part.data and part.type in AUDIO_FORMATS:
        return {"type": "input_audio", "input_audio": {"data": part.data, "format": AUDIO_FORMATS[part.type]}}
    raise part.untranslatable()


def read(answer: Json) -> Reply:
    message = answer["choices"][0]["message"]
    said = list(_said(message))
    reply = Reply(
        text="".join(text for kind, text in said if kind == "text"),
        thinking="".join(text for kind, text in said if kind == "thinking"),
        reasoning=given(message, *REASONING_FIELDS),
    )
    for call in objects(message.get("tool_calls")):
        reply.calls.append(
            Call(call.get("id") or "", call["function"]["name"], call["function"].get("arguments") or "")
        )
        match call.get("extra_content"):
            case {"google": {"thought_signature": signature}}:
                reply.reasoning["signature"] = signature
    if (message.get("audio") or {}).get("data") or message.get("images"):
        reply.failure = "it answered with sound or an image, which translation cannot carry"
    return reply


def pieces(event: Json) -> Iterator[Piece]:
    for choice in event.get("choices") or ():
        yield from _said(choice.get("delta") or {})


def _said(message: Json) -> Iterator[Piece]:
    if isinstance(thinking := message.get("reasoning_content") or message.get("reasoning"), str):
        yield "thinking", thinking
    content: Any = message.get("content") or message.get("refusal")
    if isinstance(content, str):
        yield "text", content
        return
    for part in objects(content):
        for inner in objects(part.get("thinking")):
            yield "thinking", inner.get("text") or ""
        yield "text", part.get("text") or ""

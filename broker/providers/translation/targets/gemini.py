"""A provider of Gemini's format."""

import re
from collections.abc import Iterator

from broker.executor import Json, ModelInfo
from broker.providers.formats.base import objects
from broker.providers.translation.history import NO_SIGNATURE
from broker.providers.translation.neutral import Call, Media, Piece, Prompt, Reply, Text, Turn, joined
from broker.providers.translation.targets import effort

STREAMED: Json = {"stream": True}
SAMPLING = {
    "temperature": "temperature",
    "top_p": "topP",
    "top_k": "topK",
    "seed": "seed",
    "frequency_penalty": "frequencyPenalty",
    "presence_penalty": "presencePenalty",
}
MODES = {"auto": "AUTO", "none": "NONE", "required": "ANY"}
_TAKES_BUDGET = re.compile(r"gemini-2\.5")
_TAKES_LEVEL = re.compile(r"gemini-(?![12]\.)")


def write(prompt: Prompt, model: ModelInfo) -> Json:
    config = {SAMPLING[name]: value for name, value in prompt.sampled(*SAMPLING).items()}
    optional = {
        "maxOutputTokens": prompt.cap,
        "stopSequences": prompt.stop,
        "responseMimeType": prompt.wants_json and "application/json",
        "responseJsonSchema": prompt.schema,
        "thinkingConfig": _thinking(prompt, model),
    }
    config |= {name: value for name, value in optional.items() if value}
    body: Json = {"contents": [*map(_turn, prompt.turns)], "generationConfig": config}
    if prompt.system:
        body["systemInstruction"] = {"parts": [{"text": joined(prompt.system)}]}
    if prompt.tools:
        functions = [
            {"name": name, "description": tool.description, "parametersJsonSchema": {"type": "object"} | tool.schema}
            for name, tool in prompt.tools.items()
        ]
        forced = {"allowedFunctionNames": [prompt.forced_tool]} if prompt.forced_tool else {}
        body["tools"] = [{"functionDeclarations": functions}]
        body["toolConfig"] = {"functionCallingConfig": {"mode": MODES[prompt.choice], **forced}}
        prompt.dropped.update([] if prompt.is_parallel else ["parallel_tool_calls"])
        prompt.dropped.update("strict" for tool in prompt.tools.values() if tool.is_strict)
    return body


def _thinking(prompt: Prompt, model: ModelInfo) -> Json | None:
    """Not every model can stop thinking, or has a middle level."""
    if (level := effort.level(prompt)) is None:
        return None
    shown = {"includeThoughts": level != "none"}
    if _TAKES_BUDGET.search(model.provider_name):
        return shown | {"thinkingBudget": min(max(effort.budget(prompt), 512), effort.BUDGETS["high"])}
    if _TAKES_LEVEL.search(model.provider_name):
        return shown | {"thinkingLevel": "LOW" if level in ("none", "low") else "HIGH"}
    prompt.dropped.add("reasoning effort")
    return None


def _turn(turn: Turn) -> Json:
    results = [
        {"functionResponse": {"name": result.name, "response": {"error" if result.is_error else "output": result.text}}}
        for result in turn.results
    ]
    content = [*(part for result in turn.results for part in result.media), *turn.content]
    calls: list[Json] = [{"functionCall": {"name": call.name, "args": call.as_object}} for call in turn.calls]
    if calls:
        calls[0]["thoughtSignature"] = str(turn.reasoning or NO_SIGNATURE)
    return {"role": "model" if turn.role == "assistant" else "user", "parts": [*results, *map(_part, content), *calls]}


def _part(part: Text | Media) -> Json:
    if isinstance(part, Text):
        return {"text": part.text}
    if part.url:
        raise part.untranslatable()
    return {"inlineData": {"mimeType": part.type, "data": part.data}}


def read(answer: Json) -> Reply:
    parts, said = _parts(answer), list(pieces(answer))
    calls = [part for part in parts if "functionCall" in part]
    reply = Reply(
        text="".join(text for kind, text in said if kind == "text"),
        thinking="".join(text for kind, text in said if kind == "thinking"),
        calls=[Call(c.get("id") or "", c["name"], c.get("args") or {}) for c in (p["functionCall"] for p in calls)],
        reasoning=calls[0].get("thoughtSignature") if calls else None,
    )
    if any("inlineData" in part for part in parts):
        reply.failure = "it answered with sound or an image, which translation cannot carry"
    return reply


def pieces(event: Json) -> Iterator[Piece]:
    for part in _parts(event):
        yield "thinking" if part.get("thought") else "text", part.get("text") or ""


def _parts(answer: Json) -> list[Json]:
    return [
        part for one in objects(answer.get("candidates")) for part in objects((one.get("content") or {}).get("parts"))
    ]

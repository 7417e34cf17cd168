"""Gemini's own format."""

import re
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from broker.executor import Api, Json
from broker.testing.dialects.base import THOUGHT_SIGNATURE, UNSIGNED_GEMINI_MODEL, late_error, subschemas
from broker.testing.errors import require
from broker.testing.script import Asked, Served
from broker.testing.vendors import Vendor
from broker.util.jsontext import dumps

OTHER_FORMATS_FIELDS = ("stream", "messages", "temperature", "max_tokens", "system", "tool_choice")
# `parameters` is a subset of OpenAPI. Only `parametersJsonSchema` takes these.
JSON_SCHEMA_ONLY = ("$schema", "$ref", "$defs", "additionalProperties", "const", "oneOf", "allOf", "exclusiveMinimum")
_SNAKE = re.compile(r"_([a-z])")


class GeminiDialect:
    """`POST /v1beta/models/MODEL:generateContent`."""

    api: Api = "gemini"

    def read(self, body: Json, headers: Mapping[str, str], path: str) -> Asked:
        model, _, method = path.partition("/models/")[2].rpartition(":")
        request = _request(body)
        turns = _each(request["contents"])
        parts = [part for turn in turns if turn.get("role") != "model" for part in _each(turn.get("parts"))]
        results = [part["functionResponse"]["response"] for part in parts if "functionResponse" in part]
        return Asked(
            self.api,
            body,
            headers,
            model=model,
            streamed=method == "streamGenerateContent",
            cap=_camel(request.get("generationConfig", {})).get("maxOutputTokens"),
            step=sum(role == "model" for role, _ in groupby(turn.get("role") for turn in turns)),
            prompt="\n".join(part["text"] for part in parts if "text" in part),
            tool_results=[str(result.get("output", result.get("error", dumps(result)))) for result in results],
            tools=[function["name"] for function in _functions(request)],
        )

    def check(self, asked: Asked, vendor: Vendor) -> None:
        request = _request(asked.body)
        for name in OTHER_FORMATS_FIELDS:
            require(name not in asked.body, f'Invalid JSON payload received. Unknown name "{name}": Cannot find field.')
        require(len(set(asked.tools)) == len(asked.tools), "Duplicate function declaration found.")
        for function in _functions(request):
            require(re.fullmatch(r"[a-zA-Z_][\w.:-]{0,127}", function["name"]), "Invalid function name.")
            for keyword in (keyword for schema in subschemas(function.get("parameters")) for keyword in schema):
                require(keyword not in JSON_SCHEMA_ONLY, f'Invalid JSON payload received. Unknown name "{keyword}".')
        turns = _each(request["contents"])
        require(turns, "GenerateContentRequest.contents: contents is not specified")
        for turn in turns:
            require(turn.get("role", "user") in ("user", "model"), "Please use a valid role: user, model.")
            require(turn.get("parts"), "GenerateContentRequest.contents.parts: contents.parts must not be empty.")
        _check_calls(turns, needs_signatures=not UNSIGNED_GEMINI_MODEL.match(asked.model))

    def prompt(self, body: Json) -> tuple[list[Json], None]:
        request = _request(body)
        return [
            block for name in ("systemInstruction", "tools", "contents") for block in _each(request.get(name))
        ], None

    def reply(self, served: Served) -> Json:
        return late_error(served) or _response(served)

    def stream(self, served: Served) -> Iterator[str]:
        whole = _response(served)
        [candidate] = whole["candidates"]
        parts = candidate["content"]["parts"]
        so_far = {"usageMetadata": {"promptTokenCount": served.all_input_tokens}}
        for part in [*(p for p in parts if p.get("thought")), *({"text": piece} for piece in served.turn.pieces())]:
            content = {"role": "model", "parts": [part]}
            yield f"data: {dumps(whole | so_far | {'candidates': [{'content': content, 'index': 0}]})}\r\n\r\n"
        rest = [part for part in parts if "text" not in part] or [{"text": ""}]
        last = candidate | {"content": {"role": "model", "parts": rest}}
        yield f"data: {dumps(late_error(served) or whole | {'candidates': [last]})}\r\n\r\n"


def _camel(fields: Json) -> Json:
    """The API takes each field's name in snake_case too."""
    return {_SNAKE.sub(lambda match: match[1].upper(), name): value for name, value in fields.items()}


def _each(value: Any) -> list[Json]:
    """The API takes one object in place of a list."""
    return [_camel(item) for item in ([value] if isinstance(value, dict) else value or ())]


def _request(body: Json) -> Json:
    return _camel(_camel(body).get("generateContentRequest", body))


def _functions(request: Json) -> list[Json]:
    return [function for tool in _each(request.get("tools")) for function in _each(tool.get("functionDeclarations"))]


def _check_calls(turns: list[Json], *, needs_signatures: bool) -> None:
    unanswered, is_signed = 0, True
    for n, (is_models, group) in enumerate(groupby(turns, lambda turn: turn.get("role") == "model")):
        parts = [part for turn in group for part in _each(turn["parts"])]
        if is_models:
            calls = [part for part in parts if "functionCall" in part]
            require(n or not calls, "Please ensure that function call turn comes immediately after a user turn.")
            unanswered = len(calls)
            is_signed = is_signed and (not calls or bool(calls[0].get("thoughtSignature")))
            continue
        require(
            sum("functionResponse" in part for part in parts) == unanswered,
            "Please ensure that the number of function response parts is equal to the number of function call parts.",
        )
        # Only the calls since the user last spoke are checked.
        is_signed = is_signed or not unanswered
        unanswered = 0
    require(is_signed or not needs_signatures, "Function call is missing a thought_signature in functionCall parts.")


def _response(served: Served) -> Json:
    turn = served.turn
    parts: list[Json] = [{"text": turn.thinking, "thought": True}] if turn.thinking else []
    parts += [{"text": turn.text}] if turn.text else []
    # Arguments are never text here, so a call that the model got wrong is left out.
    calls: list[Json] = [{"functionCall": {"name": t, "args": a}} for t, a in turn.tool_calls if isinstance(a, dict)]
    if calls:
        calls[0]["thoughtSignature"] = THOUGHT_SIGNATURE
    is_malformed = len(calls) < len(turn.tool_calls)
    finish = turn.finish or ("MAX_TOKENS" if served.cut_off else "MALFORMED_FUNCTION_CALL" if is_malformed else "STOP")
    return {
        "candidates": [{"content": {"role": "model", "parts": parts + calls}, "finishReason": finish, "index": 0}],
        "usageMetadata": {
            "promptTokenCount": served.all_input_tokens,
            "cachedContentTokenCount": turn.cache_read_tokens,
            "candidatesTokenCount": served.output_tokens,
            "totalTokenCount": served.all_input_tokens + served.output_tokens,
        },
        "modelVersion": served.asked.model,
        "responseId": served.id,
    } | dict(turn.reply_fields)

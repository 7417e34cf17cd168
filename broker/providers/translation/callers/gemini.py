"""A caller that speaks Gemini's format."""

from broker.executor import Json
from broker.providers.formats.gemini import each, fields_of
from broker.providers.translation import schemas
from broker.providers.translation.callers.base import Caller
from broker.providers.translation.history import NO_SIGNATURE, is_ours
from broker.providers.translation.neutral import (
    Call,
    Media,
    Prompt,
    Reply,
    Result,
    Text,
    Tool,
    Untranslatable,
    inline,
    portable_name,
)
from broker.providers.translation.targets.gemini import SAMPLING
from broker.util.jsontext import dumps

READ = {"model", "stream", "contents", "systemInstruction", "tools", "toolConfig", "generationConfig"}
READ_CONFIG = {"maxOutputTokens", "candidateCount", "stopSequences", "thinkingConfig", "responseModalities"}
READ_CONFIG |= {"responseMimeType", "responseSchema", "responseJsonSchema", *SAMPLING.values()}
STOPS = {"end": "STOP", "calls": "STOP", "length": "MAX_TOKENS", "refused": "SAFETY"}
# A budget of -1 leaves it to the model.
EFFORT_OF_BUDGET: dict[object, str] = {0: "none", -1: "medium"}
PART_NOTES = {"text", "thought", "thoughtSignature"}


class GeminiCaller(Caller):
    """The `Caller` of `gemini`."""

    OVERFLOW = "The input token count exceeds the maximum number of tokens allowed."

    @staticmethod
    def read(request: Json) -> Prompt:
        request, prompt = fields_of(request), Prompt()
        request = fields_of(request.get("generateContentRequest")) or request
        prompt.note_unread(request, READ, refused=("modelArmorConfig",))
        for instruction in each(request.get("systemInstruction")):
            prompt.instruct(_content(each(instruction["parts"])))
        for content in each(request["contents"]):
            _read_turn(content, prompt)
        _read_tools(request, prompt)
        _read_config(fields_of(request.get("generationConfig")), prompt)
        return prompt

    @staticmethod
    def without_our_reasoning(turns: list[Json]) -> list[Json]:
        def cleared(part: Json) -> Json:
            return part | {"thoughtSignature": NO_SIGNATURE} if is_ours(part.get("thoughtSignature")) else part

        return [turn | {"parts": [*map(cleared, each(turn["parts"]))]} for turn in turns]

    def reply(self, reply: Reply) -> Json:
        parts: list[Json] = (
            [{"text": reply.thinking, "thought": True}] if reply.thinking and self._shows_thoughts else []
        )
        return self._last(reply, parts + ([{"text": reply.text}] if reply.text else []))

    def count(self, tokens: int) -> Json:
        return {"totalTokens": tokens}

    @property
    def _shows_thoughts(self) -> bool:
        config = fields_of(fields_of(self._request).get("generationConfig"))
        return bool(fields_of(config.get("thinkingConfig")).get("includeThoughts"))

    def _response(self, parts: list[Json], **ending: str) -> Json:
        candidate = {"content": {"role": "model", "parts": parts}, "index": 0, **ending}
        return {"candidates": [candidate], "modelVersion": self._model, "responseId": self._id}

    def _last(self, reply: Reply, parts: list[Json]) -> Json:
        calls: list[Json] = [
            {"functionCall": {"id": call.id, "name": self._tool(call).name, "args": call.as_object}}
            for call in reply.calls
        ]
        if calls:
            calls[0]["thoughtSignature"] = reply.signature
        usage = reply.usage
        counts = {
            "promptTokenCount": usage.all_input,
            "cachedContentTokenCount": usage.cache_read,
            "candidatesTokenCount": max(usage.all_output - usage.reasoning, 0),
            "thoughtsTokenCount": min(usage.reasoning, usage.all_output),
            "totalTokenCount": usage.all_input + usage.all_output,
        }
        return self._response(parts + calls or [{"text": ""}], finishReason=STOPS[reply.stop]) | {
            "usageMetadata": counts
        }

    def _piece(self, text: str) -> None:
        if self._open == "text":
            self._send(self._response([{"text": text}]))
        elif self._shows_thoughts:
            self._send(self._response([{"text": text, "thought": True}]))

    def _keep_alive(self) -> None:
        self._send(self._response([{"text": ""}]))

    def _end(self, reply: Reply) -> None:
        self._send(self._last(reply, []))


def _read_turn(content: Json, prompt: Prompt) -> None:
    turn = prompt.turn("assistant" if content.get("role") == "model" else "user")
    for part in each(content.get("parts")):
        if signature := part.get("thoughtSignature"):
            turn.signatures.append(signature)
        if call := part.get("functionCall"):
            turn.calls.append(Call(call.get("id") or "", portable_name(call["name"]), call.get("args") or {}))
        elif result := part.get("functionResponse"):
            turn.results.append(_result(result))
        elif not part.get("thought"):
            parts, last = _content([part]), turn.content[-1] if turn.content else None
            # A streamed answer comes back in the pieces in which it went.
            if turn.role == "assistant" and isinstance(last, Text) and part.get("text"):
                last.text += part["text"]
            else:
                turn.content += parts


def _result(result: Json) -> Result:
    response = result.get("response") or {}
    said = next(iter(response.values())) if response.keys() in ({"output"}, {"error"}) else response
    content = [Text(said if isinstance(said, str) else dumps(said)), *_content(each(result.get("parts")))]
    return Result(result.get("id") or "", content, response.keys() == {"error"}, portable_name(result["name"]))


def _content(parts: list[Json]) -> list[Text | Media]:
    content: list[Text | Media] = []
    for part in parts:
        if part.get("text"):
            content.append(Text(part["text"]))
        elif blob := fields_of(part.get("inlineData")):
            content.append(inline(blob["mimeType"], blob["data"]))
        elif unknown := [name for name, value in part.items() if name not in PART_NOTES and value is not None]:
            raise Untranslatable(f"a part with `{unknown[0]}`")
    return content


def _schema(holder: Json, json_schema: str, openapi: str) -> Json:
    schema: Json = holder.get(json_schema) or schemas.rewritten(holder.get(openapi) or {}, schemas.from_openapi)
    return schema


def _read_tools(request: Json, prompt: Prompt) -> None:
    for tool in each(request.get("tools")):
        if tool.get("computerUse") is not None:
            raise Untranslatable("the tool 'computerUse', which only Google's models know")
        for function in each(tool.get("functionDeclarations")):
            schema = _schema(function, "parametersJsonSchema", "parameters")
            prompt.offer(Tool(function["name"], function.get("description") or "", schema))
    calling = fields_of(fields_of(request.get("toolConfig")).get("functionCallingConfig"))
    prompt.choice = {"ANY": "required", "NONE": "none"}.get(str(calling.get("mode")).upper(), "auto")
    if names := calling.get("allowedFunctionNames"):
        prompt.allow_only(names)


def _read_config(config: Json, prompt: Prompt) -> None:
    prompt.note_unread(config, READ_CONFIG, refused=("responseLogprobs", "speechConfig", "imageConfig"))
    if {kind.upper() for kind in config.get("responseModalities") or ()} - {"TEXT"}:
        raise Untranslatable("`responseModalities` other than text")
    if (kind := config.get("responseMimeType") or "text/plain") not in ("text/plain", "application/json"):
        raise Untranslatable(f"the `responseMimeType` {kind!r}")
    prompt.wants_json = kind == "application/json"
    prompt.schema = _schema(config, "responseJsonSchema", "responseSchema") or None
    prompt.stop = config.get("stopSequences") or []
    prompt.sampling = {ours: config[name] for ours, name in SAMPLING.items() if config.get(name) is not None}
    thinking = fields_of(config.get("thinkingConfig"))
    budget, level = thinking.get("thinkingBudget"), thinking.get("thinkingLevel")
    prompt.effort = level.lower() if level else EFFORT_OF_BUDGET.get(budget)
    prompt.thinking_budget = budget if budget and budget > 0 else None

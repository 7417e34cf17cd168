"""Gemini's own format."""

from broker.executor import Json
from broker_adapters.loop.formats.base import Format, Results, ToolCall, Turn, count, parsed, shortened, without


class Gemini(Format):
    """The `gemini` format."""

    api = "gemini"
    key = "contents"
    image_types = ("image/png", "image/jpeg", "image/webp", "image/heic", "image/heif")

    def begin(self, system: str) -> Json:
        return {"contents": []} | ({"systemInstruction": {"parts": [{"text": system}]}} if system else {})

    def user_says(self, text: str) -> Json:
        return {"role": "user", "parts": [{"text": text}]}

    def declare(self, name: str, description: str, schema: Json) -> Json:
        # `parameters` would take only a subset of OpenAPI.
        return {"name": name, "description": description, "parametersJsonSchema": schema}

    def declared(self, request: Json) -> list[Json]:
        return [function for tool in request.get("tools", ()) for function in tool.get("functionDeclarations", ())]

    def offer(self, request: Json, declared: list[Json]) -> None:
        request["tools"] = [{"functionDeclarations": declared}]

    def read(self, reply: Json) -> Turn:
        given = reply["candidates"][0].get("content", {}).get("parts", ())
        # Parts go back as they came, each with its signature. Only an empty one that has none is refused.
        parts = [part for part in given if part != {"text": ""}]
        text = "".join(part.get("text", "") for part in parts if not part.get("thought"))
        wanted = [part["functionCall"] for part in parts if "functionCall" in part]
        calls = [ToolCall(call.get("id", ""), call["name"], parsed(call.get("args"))) for call in wanted]
        usage = reply.get("usageMetadata")
        entries = [{"role": "model", "parts": parts}] if calls or text.strip() else []
        output_tokens = count(usage, "candidatesTokenCount", "thoughtsTokenCount")
        return Turn(entries, text, calls, count(usage, "promptTokenCount"), output_tokens)

    def results(self, results: Results) -> list[Json]:
        parts: list[Json] = []
        for call, result in results:
            response = {"name": call.tool, "response": {"error" if result.is_error else "output": result.text}}
            parts.append({"functionResponse": response | ({"id": call.id} if call.id else {})})
        images = [{"inlineData": {"mimeType": i.media_type, "data": i.base64}} for _, r in results for i in r.images]
        return [{"role": "user", "parts": parts}, *([{"role": "user", "parts": images}] if images else [])]

    def is_models(self, entry: Json) -> bool:
        return bool(entry["role"] == "model")

    def without_output(self, entry: Json, notice: str) -> Json:
        def shorter(part: Json) -> Json:
            if result := part.get("functionResponse"):
                [field] = result["response"]
                return {"functionResponse": result | {"response": shortened(result["response"], field, notice)}}
            return {"text": notice} if "inlineData" in part else part

        return entry if self.is_models(entry) else entry | {"parts": [shorter(part) for part in entry["parts"]]}

    def from_other_model(self, entries: list[Json]) -> list[Json]:
        def plain(entry: Json) -> Json:
            parts = (without(part, "thoughtSignature") for part in entry["parts"] if not part.get("thought"))
            return entry | {"parts": [part for part in parts if part and part != {"text": ""}]}

        return [plain(entry) for entry in entries]

"""Chat streams, in the variations of the servers that call themselves OpenAI-compatible."""

from typing import Any

from broker.executor import Json
from broker.providers.formats.base import Assembler, OnText, error_in, objects
from broker.util.jsontext import loads

FAILED_ENDINGS = ("error", "network_error", "insufficient_system_resource", "abort")
# Some servers repeat these in every delta.
_WHOLE_VALUES = ("role", "id", "type", "finish_reason", "format", "channel")


def failure_in(reply: Json) -> Json | None:
    """Of a plain reply or of one chunk."""
    if error := error_in(reply):
        return error
    # The data of an `error` event can be the error itself.
    if reply.get("object") == "error" or (isinstance(reply.get("message"), str) and "choices" not in reply):
        return reply
    for choice in objects(reply.get("choices")):
        if (ending := choice.get("finish_reason")) in FAILED_ENDINGS or choice.get("error"):
            return error_in(choice) or {"message": f"The reply ended with the finish_reason {ending!r}."}
    return None


def has_output(message: Any) -> bool:
    return isinstance(message, dict) and any(value for name, value in message.items() if name != "role")


class ChatAssembler(Assembler):
    """The `Assembler` of `api: openai-chat`."""

    def __init__(self, wants_usage: bool, on_text: OnText | None) -> None:
        self._on_text = on_text
        self._wants_usage = wants_usage
        self._chunks: list[Json] = []

    def feed(self, data: bytes) -> bool:
        if data == b"[DONE]":
            self.finished = True
            return True
        chunk = loads(data)
        self._chunks.append(chunk)
        choices = chunk.get("choices") or ()
        may_have_failed = "error" in chunk or not choices
        for choice in choices:
            may_have_failed = may_have_failed or choice.get("finish_reason") or "error" in choice
            if self._on_text or not self.has_output:
                delta = choice.get("delta") or {}
                self.has_output = self.has_output or has_output(delta)
                if self._on_text and not choice.get("index") and (text := _text(delta.get("content"))):
                    self._on_text(text)
        if may_have_failed:
            self.failure = failure_in(chunk)
        # A caller that did not ask for the usage chunk may stumble on its empty `choices`.
        return self._wants_usage or bool(choices) or not chunk.get("usage")

    def is_whole(self) -> bool:
        """Not every server sends `[DONE]`."""
        if self.finished:
            return True
        choices = self.reply()["choices"]
        return bool(choices) and all(choice["finish_reason"] for choice in choices)

    def reply(self) -> Json:
        reply: Json = {}
        choices: dict[int, Json] = {}
        for chunk in self._chunks:
            reply |= {name: value for name, value in chunk.items() if value is not None}
            for part in objects(chunk.get("choices")):
                choice = choices.setdefault(part.get("index", 0), {"index": part.get("index", 0), "message": {}})
                _merge(choice["message"], part.get("delta") or {})
                # Gateways add a last `stop` of their own, which must not hide a cut.
                if choice.get("finish_reason") in (None, "stop"):
                    choice["finish_reason"] = part.get("finish_reason") or choice.get("finish_reason")
                if native := part.get("native_finish_reason"):
                    choice.setdefault("native_finish_reason", native)
                # Kimi counts in the choice.
                if part.get("usage") and not chunk.get("usage"):
                    reply["usage"] = part["usage"]
        if not reply.get("usage") and isinstance(groq := reply.get("x_groq"), dict):
            reply["usage"] = groq.get("usage")
        for choice in choices.values():
            for call in choice["message"].get("tool_calls", ()):
                call.pop("index", None)
        return reply | {"object": "chat.completion", "choices": list(choices.values())}


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "".join(part.get("text") or "" for part in objects(content) if part.get("type") == "text")


def _merge(whole: Json, delta: Json) -> None:
    for name, value in delta.items():
        known: Any = whole.get(name)
        if name == "content" and type(value) is type(known) is str:
            whole[name] = known + value
        elif isinstance(value, dict):
            whole[name] = known = known or {}
            _merge(known, value)
        elif name == "tool_calls":
            for call in objects(value):
                _merge(_call_continued_by(call, whole.setdefault(name, [])), call)
        elif name == "content" and value and (isinstance(value, list) or isinstance(known, list)):
            whole[name] = _joined_parts(_as_parts(known), _as_parts(value))
        elif name == "reasoning_details" and value:
            whole[name] = _joined_parts(known or [], objects(value))
        elif isinstance(value, str | list) and known and name not in _WHOLE_VALUES:
            if (name, value) != ("name", known):
                whole[name] = known + value
        elif value is not None and not known:
            whole[name] = value


def _call_continued_by(delta: Json, calls: list[Json]) -> Json:
    """Ollama and Gemini give every call the index 0, and others give no index, or a new id with every piece."""
    index, id = delta.get("index"), delta.get("id")
    is_named = bool((delta.get("function") or {}).get("name"))
    for call in reversed(calls):
        if index is not None and call.get("index") != index:
            continue
        if not is_named or (id and call.get("id") == id) or not call.get("function", {}).get("name"):
            return call
        # With no id to go by, a name begins a new call once the last one's arguments are whole.
        if not id and not _is_json(call["function"].get("arguments")):
            return call
    calls.append({})
    return calls[-1]


def _is_json(text: Any) -> bool:
    try:
        loads(text)
    except ValueError:
        return False
    return True


def _as_parts(content: Any) -> list[Json]:
    """Mistral streams its thinking as a list of parts, and then its answer as plain text."""
    return [{"type": "text", "text": content}] if content and isinstance(content, str) else objects(content)


def _joined_parts(parts: list[Json], more: list[Json]) -> list[Json]:
    """A piece of text or thinking goes on from the part before it. Encrypted parts stay as they came."""
    for part in more:
        last = parts[-1] if parts else {}
        is_same = all(last.get(key) == part.get(key) for key in ("type", "index"))
        if not last or not is_same or not last.keys() & {"text", "thinking", "summary"}:
            parts.append(dict(part))
        elif isinstance(part.get("thinking"), list):
            last["thinking"] = _joined_parts([dict(p) for p in objects(last["thinking"])], objects(part["thinking"]))
        else:
            _merge(last, part)
    return parts

"""How a model's reply ended. Only an ending that is known to be good is `complete`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal["complete", "cut_off", "faulty", "withheld", "failed"]

_REASONS: dict[Kind, str] = {
    "complete": "stop tool_calls function_call eos eos_token end_turn stop_sequence tool_use completed complete",
    "cut_off": "length model_length max_tokens max_output_tokens model_context_window_exceeded",
    "faulty": "schema_enforcement_failed pause_turn server_timeout malformed_function_call malformed_response "
    "unexpected_tool_call too_many_tool_calls",
    "withheld": "content_filter refusal sensitive safety recitation blocklist prohibited_content spii model_armor",
}
# The formats share one table, because gateways pass on one vendor's word in another's format.
_KINDS = {reason: kind for kind, reasons in _REASONS.items() for reason in reasons.split()}
_UNTELLING = ("complete", "failed")


@dataclass(frozen=True, slots=True)
class Ending:
    """What may be done with a reply. A `faulty` one is to be thrown away, but the model may do better next time."""

    kind: Kind
    reason: str
    """In the provider's words."""


def ending_of(reply: Mapping[str, Any], cap: int | None = None) -> Ending:
    """Reads any wire format. With the call's output `cap`, it sees a cut that the server does not report."""
    match reply:
        case {"error": error} if error:
            return _failed(error)
        case {"choices": [dict(choice), *_]} if ending := _of_choice(choice, reply.get("usage"), cap):
            return ending
        case {"stop_reason": "tool_use", "content": list(blocks)} if not any(map(_is_tool_use, blocks)):
            return Ending("faulty", "tool_use, but no call")
        case {"stop_reason": str(reason)} | {"candidates": [{"finishReason": str(reason)}, *_]}:
            return _named(reason)
        case {"promptFeedback": {"blockReason": str(reason)}}:
            return Ending("withheld", reason)
        case {"status": "incomplete", "incomplete_details": {"reason": str(reason)}}:
            return _named(reason)
        case {"status": str(status), "output": list(items)}:
            return _of_response(reply, status, items, cap)
    return Ending("failed", "no reason for its end")


def _of_choice(choice: dict[str, Any], usage: Any, cap: int | None) -> Ending | None:
    if error := choice.get("error"):
        return _failed(error)
    reason, native, said = choice.get("finish_reason"), choice.get("native_finish_reason"), choice.get("message")
    if isinstance(said, dict) and (refusal := said.get("refusal")) and isinstance(refusal, str):
        return Ending("withheld", refusal)
    # OpenRouter says `stop` for an ending that it has no word for.
    if isinstance(native, str) and _named(native).kind not in _UNTELLING:
        return _named(native)
    if reason == "tool_calls" and isinstance(said, dict) and not said.get("tool_calls"):
        return Ending("faulty", "tool_calls, but no call")
    if reason and isinstance(reason, str):
        return _named(reason)
    match said, usage:
        case dict(), {"completion_tokens": int(tokens)}:
            # Some servers, such as Snowflake's, never give a reason. Their usage shows that they came to an end.
            return _named("length" if cap and tokens >= cap else "stop")
    return None


def _of_response(reply: Mapping[str, Any], status: str, items: list[Any], cap: int | None) -> Ending:
    for item in items:
        match item:
            case {"type": "message", "content": [*_, {"type": "refusal", "refusal": str(refusal)}]}:
                return Ending("withheld", refusal)
            case {"type": "message" | "function_call", "status": "incomplete"} if status == "completed":
                return _named("max_output_tokens")
    match reply:
        # llama.cpp has no `incomplete_details`, and calls every reply completed.
        case {"status": "completed", "usage": {"output_tokens": int(tokens)}} if "incomplete_details" not in reply:
            return _named("max_output_tokens" if cap and tokens >= cap else status)
    return _named("max_output_tokens" if status == "incomplete" else status)


def _is_tool_use(block: object) -> bool:
    return isinstance(block, dict) and block.get("type") == "tool_use"


def _named(reason: str) -> Ending:
    # Gemini's OpenAI-compatible API says "function_call_filter: MALFORMED_FUNCTION_CALL".
    return Ending(_KINDS.get(reason.rpartition(" ")[2].lower(), "failed"), reason)


def _failed(error: object) -> Ending:
    return Ending("failed", str(error.get("message") or error if isinstance(error, dict) else error))

"""A failure in each vendor's own status, headers and words."""

import math
from dataclasses import dataclass, field

from broker.executor import Api, Json
from broker.testing.script import Failure
from broker.testing.vendors import Vendor

OVERFLOWS: dict[Api, str] = {
    "openai-chat": "This model's maximum context length is {limit} tokens. However, your messages resulted in "
    "{tokens} tokens. Please reduce the length of the messages.",
    "openai-responses": "Your input exceeds the context window of this model. Please adjust your input and try again.",
    "anthropic": "prompt is too long: {tokens} tokens > {limit} maximum",
    "gemini": "The input token count ({tokens}) exceeds the maximum number of tokens allowed ({limit}).",
}
ANTHROPIC_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}
GOOGLE_STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}
OPENAI_CODES = {
    "overflow": "context_length_exceeded",
    "rate_limit": "rate_limit_exceeded",
    "no_credit": "insufficient_quota",
    "bad_key": "invalid_api_key",
    "no_model": "model_not_found",
}
_RPC = "type.googleapis.com/google.rpc."
_OVER_QUOTA = "You exceeded your current quota, please check your plan and billing details."


class Refused(Exception):
    """The request is one that the vendor does not accept."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


def require(holds: object, otherwise: str, status: int = 400) -> None:
    if not holds:
        raise Refused(Failure(status, otherwise))


@dataclass(frozen=True)
class WireError:
    """A failure as it is sent."""

    status: int
    body: Json
    headers: dict[str, str] = field(default_factory=dict)


def overflow_message(vendor: Vendor, api: Api, tokens: int = 213_462, limit: int = 200_000) -> str:
    return (vendor.overflow or OVERFLOWS[api]).format(tokens=tokens, limit=limit)


def on_the_wire(failure: Failure, vendor: Vendor, api: Api) -> WireError:
    message = failure.message or (overflow_message(vendor, api) if failure.cause == "overflow" else "")
    wait_s = failure.retry_after_s
    headers = {} if wait_s is None else {"retry-after": str(math.ceil(wait_s))}
    if api == "gemini" or vendor.name == "gemini":
        return _google(failure, message)
    if api == "anthropic" and vendor.name != "llama.cpp":
        return _anthropic(failure, message, headers)
    return _openai(failure, message, headers, vendor)


def _anthropic(failure: Failure, message: str, headers: dict[str, str]) -> WireError:
    status = 400 if failure.cause == "no_credit" else failure.status
    words = {
        "rate_limit": "This request would exceed the rate limit for your organization.",
        "no_credit": "Your credit balance is too low to access the Anthropic API.",
        "bad_key": "invalid x-api-key",
    }
    kind = ANTHROPIC_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    error = {"type": kind, "message": message or words.get(failure.cause or "", "")}
    return WireError(status, {"type": "error", "error": error}, headers)


def _google(failure: Failure, message: str) -> WireError:
    """A wrong key is a 400 here, and the wait is in the body."""
    status, details = failure.status, []
    if failure.cause == "bad_key":
        status, message = 400, "API key not valid. Please pass a valid API key."
        details.append({"@type": f"{_RPC}ErrorInfo", "reason": "API_KEY_INVALID"})
    if failure.retry_after_s is not None:
        details.append({"@type": f"{_RPC}RetryInfo", "retryDelay": f"{failure.retry_after_s:g}s"})
    error = {"code": status, "message": message or _OVER_QUOTA, "status": GOOGLE_STATUSES.get(status, "INTERNAL")}
    return WireError(status, {"error": error | ({"details": details} if details else {})})


def _openai(failure: Failure, message: str, headers: dict[str, str], vendor: Vendor) -> WireError:
    status, cause = failure.status, failure.cause or ""
    words = {"rate_limit": "Rate limit reached.", "no_credit": _OVER_QUOTA, "bad_key": "Incorrect API key provided."}
    message = message or words.get(cause, "")
    kind = "server_error" if status >= 500 else "invalid_request_error"
    if cause == "no_credit" and vendor.name in ("openrouter", "deepseek"):
        status, message, cause = 402, "Insufficient credits.", ""
    match vendor.name:
        case "openrouter":
            body: Json = {"error": {"code": status, "message": message}}
        case "mistral":
            body = {"object": "error", "message": message, "type": kind, "param": None, "code": None}
        case "vllm" | "llama.cpp":
            kind = "exceed_context_size_error" if (vendor.name, cause) == ("llama.cpp", "overflow") else kind
            body = {"error": {"code": status, "message": message, "type": kind}}
        case _:
            # Only OpenAI has a code for an overflow that can be relied on.
            code = None if cause == "overflow" and vendor.overflow else OPENAI_CODES.get(cause)
            code = code or ("rate_limit_exceeded" if status == 429 else None)
            kind = "insufficient_quota" if cause == "no_credit" else kind
            body = {"error": {"message": message, "type": kind, "param": None, "code": code}}
    return WireError(status, body, headers)

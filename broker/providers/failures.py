"""What a provider's error means. Few vendors have codes that can be relied on, so much of this goes by their words."""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from broker.executor import Json
from broker.util import clock

# With less room than this for its answer, a conversation has to be shortened.
MIN_ROOM_TOKENS = 1024

_OVERFLOW = re.compile(
    r"context.{0,20}(length|size|window|limit)|(prompt|input) (is )?too long|too many (input )?tokens"
    r"|exceeds the maximum number of tokens|maximum prompt length|reduce the length of the messages"
    r"|exceeded model token limit|prompt token count of \d+ exceeds|range of input length|request_too_large"
    r"|exceeds (the )?max(imum)? (allowed input )?length|longer than the maximum model length"
    r"|tokens \+ `max_new_tokens` must be",
    re.IGNORECASE,
)
_NO_CREDIT = re.compile(
    r"insufficient[_ ](quota|credits|balance)|credit balance is too low|exceeded_current_quota|billing_hard_limit"
    r"|reached your specified (workspace )?API usage limits",
    re.IGNORECASE,
)
# A request that is larger than a whole minute's quota, and a model for which the key has no quota at all.
_NEVER_WITHIN_QUOTA = re.compile(r"Request too large for|limit: 0\b")
_WRONG_KEY = re.compile(r"API_KEY_INVALID|Incorrect API key provided")
_WRONG_BEDROCK_KEY = re.compile(r"API Key is valid|Invalid API Key format|Bearer Token has expired", re.IGNORECASE)
_RETRY_DELAY = re.compile(r'"retryDelay":\s*"([\d.]+)s"')
_TRY_AGAIN = re.compile(r"(?:try again|retry) (?:in|after) (?:(\d+)h)?(?:(\d+)m(?!s))?(?:([\d.]+) ?(ms|s))?")

# AWS answers a full quota with 400, and bad credentials with a 403 that can quote the session's token.
AWS_STATUSES = {
    "ServiceQuotaExceededException": 429,
    "ExpiredTokenException": 401,
    "IncompleteSignatureException": 401,
    "InvalidSignatureException": 401,
    "UnrecognizedClientException": 401,
}
_STATUSES = {
    400: ("invalid_request", "invalid_prompt", "invalid_argument", "context_length", "invalid_image", "_policy"),
    401: ("authentication", "invalid_api_key"),
    402: ("billing",),
    403: ("permission",),
    404: ("not_found",),
    413: ("request_too_large",),
    429: ("rate_limit", "insufficient_quota", "resource_exhausted", "too_many_requests"),
    529: ("overloaded",),
}
_OUTPUT_LIMITS = [
    re.compile(pattern)
    for pattern in (
        r"max_tokens: \d+ > (\d+)",
        r"supports at most (\d+) completion tokens",
        r"range of max_tokens (?:is|should be) \[1, (\d+)\]",
        r"max_\w*tokens`? must be less than or equal to `?(\d+)",
        r"maxOutputTokens value of \d+ but the supported range is from 1 \(inclusive\) to (\d+)(?P<exclusive>)",
    )
]
_CONTEXT_SUMS = [
    re.compile(pattern)
    for pattern in (
        r"context length is (?P<limit>\d+) tokens and your request has (?P<input>\d+) input",
        r"context length is (?P<limit>\d+) tokens\. However, you requested (?:about )?(?P<total>\d+) tokens \(",
        r"exceed context limit: (?P<input>\d+) \+ \d+ (?:>|\\u003e) (?P<limit>\d+)",
    )
]


def is_overflow(text: str) -> bool:
    return bool(_OVERFLOW.search(text))


def is_out_of_credit(status: int, text: str) -> bool:
    return status == 402 or bool(_NO_CREDIT.search(text))


def is_never_within_quota(text: str) -> bool:
    return bool(_NEVER_WITHIN_QUOTA.search(text))


def is_wrong_key(status: int, text: str) -> bool:
    """Google and xAI answer a wrong key with 400, and Bedrock with 403."""
    words = {400: _WRONG_KEY, 403: _WRONG_BEDROCK_KEY}.get(status)
    return status == 401 or bool(words and words.search(text))


def status_of(error: Json) -> int:
    """The HTTP status that an error inside a 200 would have had by itself. One that says nothing is the server's."""
    for name in ("status_code", "code", "status"):
        if (given := str(error.get(name))).isdecimal() and 400 <= int(given) < 600:
            return int(given)
    for name in ("code", "type", "status"):
        given = str(error.get(name)).lower()
        if status := next((status for status, words in _STATUSES.items() if any(w in given for w in words)), None):
            return status
    return 500


def cap_that_fits(text: str, cap: int) -> int | None:
    """From a refusal of an output cap, for being over the model's limit or over what the context has left."""
    for pattern in _OUTPUT_LIMITS:
        if found := pattern.search(text):
            return int(found[1]) - ("exclusive" in found.groupdict())
    for pattern in _CONTEXT_SUMS:
        if found := pattern.search(text):
            numbers = {name: int(number) for name, number in found.groupdict().items()}
            room = numbers["limit"] - (numbers.get("input") or numbers.get("total", 0) - cap)
            return room if room >= MIN_ROOM_TOKENS else None
    return None


def asked_wait_s(headers: Mapping[str, str], text: str) -> float | None:
    after, delay = headers.get("retry-after", ""), _RETRY_DELAY.search(text)
    readings: list[Callable[[], float]] = [
        lambda: float(headers.get("retry-after-ms", "")) / 1000,
        lambda: float(after),
        lambda: parsedate_to_datetime(after).timestamp() - clock.now_ms() / 1000,
        lambda: float(delay[1] if delay else ""),
        lambda: _wait_in_words(text),
    ]
    for read in readings:
        with suppress(ValueError):
            if math.isfinite(seconds := read()):
                return max(seconds, 0)
    return None


def _wait_in_words(text: str) -> float:
    """Such as "Please try again in 1m2.5s". An error inside a stream has no headers to say it."""
    found = _TRY_AGAIN.search(text)
    if not found or not any(found.groups()):
        raise ValueError
    hours, minutes, rest = (float(part or 0) for part in found.groups()[:3])
    return hours * 3600 + minutes * 60 + (rest / 1000 if found[4] == "ms" else rest)

"""The ways in which a call fails once the broker has let it through."""

import logging
import math
from collections.abc import Mapping

from broker.errors import BrokerError
from broker.providers import failures
from broker.util.redaction import redact

MAX_QUOTED_CHARS = 2000
logger = logging.getLogger(__name__)


class ProviderError(BrokerError):
    """A call that the broker let through, and that then failed."""

    can_retry = False
    """The same provider may well answer the same request in a moment."""
    can_fall_back = False
    """The fault is with the provider and not with the request."""
    is_rate_limit = False
    is_key_refused = False
    """Another deployment of the model may serve, but no other model should hide a fault of the setup."""
    wait_s: float | None = None
    """How long the provider has asked to be left alone."""


class ProviderUnreachable(ProviderError):
    """No byte of the call has left."""

    can_retry = can_fall_back = True

    def __init__(self, provider: str, cause: Exception) -> None:
        detail = f"Provider {provider!r} cannot be reached ({cause}). Check that it is up, and its base_url."
        super().__init__(502, "provider_unreachable", redact(detail))


class CoolingDown(ProviderError):
    """The provider has asked an earlier call for a pause, which is not over."""

    can_retry = can_fall_back = True

    def __init__(self, provider: str, wait_s: float, is_rate_limit: bool) -> None:
        self.wait_s, self.is_rate_limit = wait_s, is_rate_limit
        detail = f"Provider {provider!r} is busy, and has asked for no calls in the next {math.ceil(wait_s)} s."
        super().__init__(429 if is_rate_limit else 503, "provider_error", detail, retry_after_s=math.ceil(wait_s))


class NoCredentials(ProviderError):
    """A cloud's library gave no credentials. Its words name files and accounts, so they go only to the log."""

    can_retry = can_fall_back = True

    def __init__(self, provider: str, cause: Exception) -> None:
        logger.warning("No credentials for provider %r: %s", provider, redact(str(cause)))
        detail = f"The broker has no credentials for provider {provider!r}. `broker doctor` and its log say why."
        super().__init__(424, "provider_key_refused", detail)


class ProviderRefusal(ProviderError):
    """The provider answered with an error, by its status or inside a 200. Its own body goes on to the caller."""

    def __init__(self, provider: str, status: int, body: str, headers: Mapping[str, str], events: bytes) -> None:
        self.body = redact(body)
        self.events = redact(events.decode(errors="replace")).encode()
        """The end of the stream in which the error came, which the caller has not been given."""
        said = self.body[: 2 * MAX_QUOTED_CHARS]
        self.wait_s = failures.asked_wait_s(headers, said)
        is_overflow = status != 429 and failures.is_overflow(said)
        is_busy = not is_overflow and (status in (408, 409, 429) or status >= 500)
        has_no_credit = failures.is_out_of_credit(status, said)
        is_final = has_no_credit or failures.is_never_within_quota(said)
        self.can_fall_back = is_busy or is_final
        self.can_retry = is_busy and not is_final and headers.get("x-should-retry") != "false"
        self.is_rate_limit = status == 429 and not is_final
        super().__init__(
            status if status >= 400 else 502,
            "context_overflow" if is_overflow else "provider_error",
            f"Provider {provider!r} answered {status}: {said[:MAX_QUOTED_CHARS]}",
            retry_after_s=None if self.wait_s is None else math.ceil(self.wait_s),
        )


def refusal(provider: str, status: int, body: str, headers: Mapping[str, str], events: bytes = b"") -> ProviderError:
    aws_error = headers.get("x-amzn-errortype", "").partition(":")[0]
    status = failures.AWS_STATUSES.get(aws_error, status)
    if failures.is_wrong_key(status, body):
        # Passed on, it would tell the caller that its own key is wrong, and show a part of this one.
        detail = (
            f"Provider {provider!r} refused the broker's key. Check providers.{provider}.api_key, or its credentials."
        )
        error = ProviderError(424, "provider_key_refused", detail)
        error.is_key_refused = True
        return error
    return ProviderRefusal(provider, status, body, headers, events)

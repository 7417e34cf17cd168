"""How long a task waits when its provider's rate limit has outlasted the meter's own retries."""

from broker.errors import BrokerError
from broker.meter.errors import ProviderError
from broker.util import clock

MIN_WAIT_S = 1.0
# A provider that names no time is left alone for as long as it has been refusing, within these bounds.
FIRST_GUESS_S = 15.0
LONGEST_GUESS_S = 300.0
MAX_GUESSING_S = 3600.0


class RateLimited(BrokerError):
    """The task has to wait until a time."""

    def __init__(self, refusal: ProviderError, wait_s: float) -> None:
        # After a 429 an agent would keep trying. After a 402, as for a budget, it saves its session and exits.
        super().__init__(402, "provider_rate_limited", refusal.detail)
        self.until_ms = clock.now_ms() + int(wait_s * 1000)


def next_wait_s(refusal: ProviderError, limited_since_ms: int, max_wait_s: float) -> float | None:
    """None if the task would then have waited for too long since its last answer."""
    waited_s = (clock.now_ms() - limited_since_ms) / 1000
    if refusal.wait_s is None:
        wait_s, max_wait_s = min(max(waited_s, FIRST_GUESS_S), LONGEST_GUESS_S), min(max_wait_s, MAX_GUESSING_S)
    else:
        # A provider that keeps naming a short time is not asked every second for days.
        wait_s = max(refusal.wait_s, MIN_WAIT_S, min(waited_s / 10, LONGEST_GUESS_S))
    return wait_s if waited_s + wait_s <= max_wait_s else None

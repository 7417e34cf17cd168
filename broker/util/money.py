"""Money is an integer of nano-dollars inside the broker, and a decimal string on the wire."""

from decimal import ROUND_CEILING, Decimal
from typing import Annotated

from pydantic import Field

NANO = 10**9
MILLION = 10**6

# The ceiling keeps every sum inside a BIGINT.
Usd = Annotated[Decimal, Field(ge=0, le=10**9)]


def to_nano(usd: Decimal) -> int:
    return int((usd * NANO).to_integral_value(ROUND_CEILING))


def cost_of_tokens(tokens: int, rate_per_million: int) -> int:
    """Rounded up."""
    return (tokens * rate_per_million + MILLION - 1) // MILLION


def to_usd(nano: int) -> str:
    dollars, fraction = divmod(abs(nano), NANO)
    return f"{'-' if nano < 0 else ''}{dollars}.{f'{fraction:09}'.rstrip('0'):0<2}"

"""Trying again, only after failures that the provider does not bill."""

import asyncio
import random
import time

from broker.config.models import ProviderConfig
from broker.errors import BrokerError
from broker.meter.send import Exchange, ProviderRefusal, Sink, Upstream
from broker.providers.formats.base import Outgoing

FIRST_WAIT_S = 0.5


def may_pass(error: BrokerError) -> bool:
    """Whether the provider is busy or down, as against the request being wrong."""
    if isinstance(error, ProviderRefusal):
        return error.status in (408, 409, 429) or error.status >= 500
    return error.code == "provider_unreachable"


async def send(
    upstream: Upstream, name: str, provider: ProviderConfig, call: Outgoing, exchange: Exchange, sink: Sink | None
) -> None:
    """All tries share the provider's timeout, so that they end before their hold expires."""
    deadline = time.monotonic() + provider.timeout_s
    timeout_s = provider.timeout_s
    for tries in range(provider.retries + 1):
        try:
            await upstream.send(name, timeout_s, call, exchange, sink)
            return
        except BrokerError as error:
            wait_s = min(FIRST_WAIT_S * 2**tries, provider.max_retry_wait_s) * random.uniform(0.5, 1)
            if isinstance(error, ProviderRefusal):
                if error.is_final:
                    raise
                wait_s = wait_s if error.wait_s is None else error.wait_s
            timeout_s = deadline - time.monotonic() - wait_s
            if tries == provider.retries or not may_pass(error) or wait_s > provider.max_retry_wait_s or timeout_s < 1:
                raise
        await asyncio.sleep(wait_s)

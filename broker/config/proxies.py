"""`HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`, for the addresses that the operator has configured."""

from functools import lru_cache
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from broker.util.environment import LOOPBACK


@lru_cache(256)
def proxy_for(url: str) -> str | None:
    """aiohttp's own look at the environment would cost a thread for every call."""
    parts = urlsplit(url)
    is_direct = parts.hostname in LOOPBACK or proxy_bypass(parts.netloc)
    return None if is_direct else getproxies().get(parts.scheme)

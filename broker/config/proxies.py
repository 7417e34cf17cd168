"""`HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`, for the addresses that the operator has configured."""

from functools import lru_cache
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass


@lru_cache(256)
def proxy_for(url: str) -> str | None:
    """aiohttp's own look at the environment would cost a thread for every call."""
    parts = urlsplit(url)
    is_direct = parts.hostname in ("localhost", "127.0.0.1", "::1") or proxy_bypass(parts.netloc)
    return None if is_direct else getproxies().get(parts.scheme)

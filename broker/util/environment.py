import os

LOOPBACK = ("localhost", "127.0.0.1", "::1")


def keep_loopback_off_proxies() -> None:
    """For every library at once. A company's proxy cannot reach this machine's servers, and must not see their keys."""
    direct = os.getenv("no_proxy") or os.getenv("NO_PROXY") or ""
    if direct != "*" and any(name.lower().endswith("_proxy") for name in os.environ):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join((direct, *LOOPBACK)).lstrip(",")

"""Bedrock and Vertex take Anthropic's API version in the body, and have their own names for the first one."""

from broker.providers.request import Outgoing

FIRST_VERSION = "2023-06-01"


def with_version_in_body(outgoing: Outgoing, first: str) -> Outgoing:
    """A copy, which the caller may change."""
    headers = dict(outgoing.headers)
    asked = headers.pop("anthropic-version", FIRST_VERSION)
    version = first if asked == FIRST_VERSION else asked
    return Outgoing(outgoing.path, outgoing.body | {"anthropic_version": version}, headers)

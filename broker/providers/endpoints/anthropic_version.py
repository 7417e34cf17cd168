"""Bedrock and Vertex take Anthropic's API version in the body, and have their own names for the first one."""

from broker.providers.request import Outgoing

FIRST_VERSION = "2023-06-01"


def body_version(outgoing: Outgoing, first: str) -> str:
    asked = outgoing.headers.get("anthropic-version", FIRST_VERSION)
    return first if asked == FIRST_VERSION else asked

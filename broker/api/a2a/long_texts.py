"""Carries a large message's long texts past the SDK, which still checks its shape and converts it from 0.3."""

import secrets
from collections.abc import Callable, Mapping
from typing import Any

from broker.api.uploads import at
from broker.executor import Json

LONG_CHARS = 256


def take_out(message: Json) -> dict[str, str]:
    """Leaves a marker for each, and returns them by marker. A marker is also valid base64, as a `raw` part must be."""
    taken: dict[str, str] = {}

    def take(text: str) -> str:
        if len(text) < LONG_CHARS:
            return text
        taken[marker := secrets.token_hex(16)] = text
        return marker

    for path in (("message", "parts"), ("message", "metadata", "broker"), ("metadata", "broker")):
        _replace_texts(at(message, "params", *path), take)
    return taken


def put_back(sent: Json, taken: Mapping[str, str]) -> None:
    _replace_texts(sent, lambda text: taken.get(text, text))


def _replace_texts(value: Any, replace: Callable[[str], str]) -> None:
    holders = [value] if isinstance(value, dict | list) else []
    for holder in holders:
        for key, item in holder.items() if isinstance(holder, dict) else enumerate(holder):
            if isinstance(item, str):
                holder[key] = replace(item)
            elif isinstance(item, dict | list):
                holders.append(item)

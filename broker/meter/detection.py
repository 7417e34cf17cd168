"""Gives a call the data classes whose detectors match its request.

The whole conversation counts, since all of it is sent. But each turn is searched only when it is new.
"""

import asyncio
import re
from collections.abc import Iterator
from typing import Any

from broker.config.data_classes import DataClassConfig
from broker.policy.detectors import DETECTORS
from broker.providers.request import ModelRequest
from broker.scope import CallScope
from broker.tasks.state import Touched
from broker.util.jsontext import encode

INSTRUCTIONS = ("system", "instructions", "systemInstruction", "system_instruction")
# Gemini's request for a count, and the values that OpenAI fills a stored prompt with.
OTHER_TEXTS = ("generateContentRequest", "prompt", "prediction")
REMEMBERED_TURNS = 100_000
ON_THE_LOOP_BYTES = 50_000
# Images, documents, signatures and encrypted reasoning.
_ENCODED = re.compile(r"(?:data:[\w/+.-]+;base64,)?[A-Za-z0-9+/_=-]{256,}")

# Web pages and word processors keep a number's groups together with these.
NO_BREAK_SPACES = "\u00a0\u2007\u2009\u202f"

Classes = tuple[tuple[str, DataClassConfig], ...]
Found = tuple[tuple[str, str], ...]
"""Each class, with what was found of it."""
_known: dict[int, Found] = {}


async def classify(scope: CallScope, request: ModelRequest) -> None:
    if not (classes := tuple(scope.runtime.config.data_classes.items())):
        return
    turns = request.body.get(request.format.turns_key)
    others = filter(None, map(request.body.get, INSTRUCTIONS + OTHER_TEXTS))
    found, new, new_bytes, settings = dict[str, str](), {}, 0, hash(classes)
    for part in (*others, *(turns if isinstance(turns, list) else [turns])):
        # Python's hash of bytes has a secret key, so that a caller cannot make one turn pass for another.
        key = hash((settings, data := encode(part)))
        if key in _known:
            found.update(_known[key])
        else:
            new[key], new_bytes = part, new_bytes + len(data)

    def search() -> dict[int, Found]:
        return {key: found_in(part, classes) for key, part in new.items()}

    for key, result in (await asyncio.to_thread(search) if new_bytes > ON_THE_LOOP_BYTES else search()).items():
        if len(_known) >= REMEMBERED_TURNS:
            _known.clear()
        _known[key] = result
        found.update(result)
    if found:
        scope.data = {**(scope.data or {}), **found}
        if scope.writer and not found.keys() <= set(scope.writer.task.state.data):
            scope.writer.note(Touched(data=list(found)))


def found_in(value: Any, classes: Classes) -> Found:
    # Tools' arguments and results are often JSON inside a text.
    text, found = "\n".join(_texts(value)).replace("\\n", "\n").replace("\\t", "\t"), []
    for space in NO_BREAK_SPACES:
        text = text.replace(space, " ")
    for name, settings in classes:
        what = next((DETECTORS[each].finds for each in settings.detect if DETECTORS[each].is_in(text)), None)
        if what or any(re.search(pattern, text) for pattern in settings.patterns):
            found.append((name, what or "text that matches a pattern"))
    return tuple(found)


def _texts(value: Any) -> Iterator[str]:
    pending = [value]
    for item in pending:
        if isinstance(item, dict):
            pending += (part for pair in item.items() for part in pair)
        elif isinstance(item, list):
            pending += item
        elif type(item) is int or (isinstance(item, str) and not _ENCODED.fullmatch(item)):
            yield str(item)

"""Makes earlier turns fit any provider: calls paired with results, and a model's reasoning given back to it alone."""

import re
from base64 import b64decode, b64encode
from collections import defaultdict, deque
from typing import Any

from broker.providers.translation import MARK
from broker.providers.translation.neutral import Call, Prompt, Result, Turn, digest
from broker.util.jsontext import encode, loads

NO_SIGNATURE = b64encode(b"skip_thought_signature_validator").decode()
"""What Gemini takes on a call that another model made."""
_PORTABLE_ID = re.compile(r"[a-zA-Z0-9_-]{1,40}")


def signature_for(author: str, reasoning: Any) -> str:
    """Callers send signatures back unread, so the broker has nothing to store. It is base64, as Gemini's must be."""
    return MARK + b64encode(encode([author, reasoning])).decode() if reasoning else MARK


def is_ours(signature: Any) -> bool:
    return isinstance(signature, str) and signature.startswith(MARK)


def restore_reasoning(prompt: Prompt, author: str) -> None:
    for turn in prompt.turns:
        for signature in turn.signatures:
            if signature == MARK:
                continue
            wrote, reasoning = loads(b64decode(signature[len(MARK) :], b"-_")) if is_ours(signature) else (None, None)
            if wrote == author:
                turn.reasoning = reasoning
            else:
                prompt.dropped.add("another model's reasoning")


def pair_calls(turns: list[Turn]) -> None:
    """Gives each call an id that is unique and portable, and puts the results in the order of their calls."""
    seen: set[str] = set()
    calls: list[Call] = []
    for turn in turns:
        if turn.role == "assistant":
            calls = turn.calls
        elif turn.results:
            turn.results = _in_order(calls, turn.results)
            for call, result in zip(calls, turn.results, strict=True):
                if call.id in seen or not _PORTABLE_ID.fullmatch(call.id):
                    call.id = digest(f"{call.id}/{len(seen)}")
                seen.add(call.id)
                result.call_id, result.name = call.id, call.name


def _in_order(calls: list[Call], results: list[Result]) -> list[Result]:
    """Gemini's calls need no ids, and are then answered by name."""
    ids = {call.id for call in calls} & {result.call_id for result in results} - {""}
    waiting: dict[tuple[bool, str], deque[Result]] = defaultdict(deque)
    for result in results:
        waiting[(True, result.call_id) if result.call_id in ids else (False, result.name)].append(result)
    found = (waiting[(True, call.id) if call.id in ids else (False, call.name)] for call in calls)
    ordered = [answers.popleft() for answers in found if answers]
    if not len(ordered) == len(calls) == len(results):
        raise ValueError("each tool call needs one result, in the next turn")
    return ordered

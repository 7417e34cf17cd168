"""Makes earlier turns fit any provider: calls paired with results, and a model's reasoning given back to it alone."""

import re
from base64 import b64decode, b64encode
from collections import defaultdict, deque
from typing import Any

from broker.providers.translation import MARK
from broker.providers.translation.neutral import Call, Prompt, Result, Text, Turn, digest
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


def tidy_turns(prompt: Prompt) -> None:
    """Anthropic and Gemini refuse an empty turn or conversation, and Gemini one that opens with a call."""
    turns, prompt.turns = prompt.turns, []
    for turn in turns:
        if not (turn.content or turn.calls or turn.results):
            continue
        if prompt.turns and (last := prompt.turns[-1]).role == turn.role:
            last.content += turn.content
            last.calls += turn.calls
            last.results += turn.results
            last.signatures += turn.signatures
        else:
            prompt.turns.append(turn)
    if not prompt.turns:
        prompt.turns, prompt.system = [Turn("user", [*prompt.system])] if prompt.system else [], []
    elif prompt.turns[0].calls:
        prompt.turns.insert(0, Turn("user", [Text("Go on.")]))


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

"""Decides what a reply is good for. Only a complete one that says something is an answer."""

import re
from dataclasses import dataclass, replace

from broker.executor import Failed, ModelError, Reply
from broker_adapters.loop.formats.base import UNREADABLE, Format, Turn

# A server with no parser for a model's reasoning leaves it in the text.
_ONLY_THINKING = re.compile(r"\s*<think>(?:(?!</think>).)*+(</think>)?\s*", re.DOTALL)
# Groq checks the model's calls itself, and reports a bad one as an error.
_BAD_CALL = re.compile(r"tool_use_failed|Tool call validation failed|Failed to call a function")


@dataclass(frozen=True, slots=True)
class Miss:
    """A way in which a reply falls short, and that asking again may mend."""

    notice: str
    """For the model."""
    error: str
    """For the caller, if it keeps happening."""


CUT_OFF = Miss(
    "Your answer was cut off by the token limit. Give it again, whole, and shorter if you can.",
    "The answer was cut off again and again. Raise the model's max_output_tokens.",
)
EMPTY = Miss(
    "Your last reply held no answer. Go on with the task, or give your answer.",
    "The model gave no answer, again and again. Try another model.",
)
FAULTY = Miss(
    "Your last reply could not be used, and no call in it was run. Try again, and call only tools that you are "
    "offered, with arguments that fit.",
    "The model's replies could not be used, again and again. Try another model.",
)


@dataclass(frozen=True, slots=True)
class Step:
    """What the conversation keeps of a reply, and how the reply fell short, if it did."""

    turn: Turn
    miss: Miss | None = None


def read_step(wire: Format, reply: Reply, *, has_tools: bool) -> Step | Failed:
    ending = reply.ending
    if ending.kind == "withheld":
        return Failed(f"The model or its provider withheld the reply: {ending.reason[:500]}")
    try:
        turn = wire.read(reply.body)
    except UNREADABLE:
        return Failed(f"The model's reply is not in the {wire.api} format: {str(reply.body)[:500]}")
    if ending.kind == "failed":
        return Failed(f"The model's reply is no answer: it ended with {ending.reason[:500]}.")
    if ending.kind == "faulty" or (turn.calls and not has_tools):
        cause = ending.reason if ending.kind == "faulty" else "a tool call, and the task has no tools"
        miss = replace(FAULTY, error=f"{FAULTY.error} The last ended with {cause}.")
        return Step(replace(turn, entries=[], text="", calls=[]), miss)
    if ending.kind == "cut_off":
        return Step(turn, CUT_OFF)
    has_answer = turn.text.strip() and not _ONLY_THINKING.fullmatch(turn.text)
    return Step(turn, None if turn.calls or has_answer else EMPTY)


def is_bad_call(error: ModelError) -> bool:
    return bool(_BAD_CALL.search(str(error)))

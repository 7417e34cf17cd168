"""What the broker writes on a forge. Others' text goes in code, where it mentions, closes and loads nothing."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

MAX_QUOTED_CHARS = 20_000
MARK = "<!-- harness-broker"
"""Begins each of the broker's comments, so that none of them starts anything."""


def block(text: str) -> str:
    text = text if len(text) <= MAX_QUOTED_CHARS else f"{text[:MAX_QUOTED_CHARS]}…"
    fence = "`" * max(_longest_ticks(text) + 1, 3)
    return f"{fence}text\n{text.strip()}\n{fence}"


def code(text: str) -> str:
    line = " ".join(text.split())[:200]
    return "{0} {1} {0}".format("`" * (_longest_ticks(line) + 1), line) if "`" in line else f"`{line}`"


def checks(results: Iterable[Mapping[str, Any]], commit: str = "") -> str:
    lines = [
        f"- {'Passed' if each['passed'] else 'Failed'}: {code(each.get('about') or each['kind'])}" for each in results
    ]
    heading = f"Checks, run by the broker on {commit}:" if commit else "Checks, run by the broker:"
    return "\n".join([heading, *lines]) if lines else "**No check was run on this change.**"


def task_link(public_url: str | None, task_id: str) -> str:
    return f"[{task_id}]({public_url}/tasks/{task_id})" if public_url else code(task_id)


def _longest_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)

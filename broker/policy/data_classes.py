"""Data classes are compared without regard to case. CEL has no such text, so both sides are put in lower case."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from broker.policy.context import MACRO, TEXT

_DATA = r"""(?<![\w.])task\s*(?:\.\s*data\b|\[\s*["']data["']\s*\])"""
_LIST = rf"\[(?:{TEXT}|[\s,])*\]|\{{(?:{TEXT}|[\s,:\d]|true|false)*\}}"
_VALUE = rf"(?<![\w.])(?:r?{TEXT}|[A-Za-z_](?:[\w.]|\[(?:{TEXT}|\d+)\])*+(?!\s*\())|{_LIST}"
_COMPARISON = re.compile(
    rf"(?P<prefix>{TEXT}\s*\+\s*)?(?P<left>{_VALUE}|\))(?P<how>\s*(?:[=!]=|\bin\b)\s*)(?P<right>{_VALUE})"
    rf"|(?P<subject>[\w.\[\]]+)(?P<method>\.\s*(?:startsWith|endsWith|contains|matches)\s*\(\s*)(?P<argument>{_VALUE})"
    rf"|{TEXT}"
)


def in_facts(task: Mapping[str, Any]) -> dict[str, Any]:
    return {**task, "data": list(dict.fromkeys(str(name).lower() for name in task["data"]))}


def in_condition(text: str) -> str:
    """The condition, with whatever it compares to a data class in lower case."""
    loops = list(_loops(text))

    def folded(found: re.Match[str]) -> str:
        def is_class(value: str) -> bool:
            is_item = any(value == name and found.start() in span for name, span in loops)
            return is_item or bool(re.fullmatch(rf"{_DATA}(\[\d+\])?", value))

        prefix, left, how, right, subject, method, argument = found.groups("")
        are_lists = "=" in how and any(re.fullmatch(_DATA, side) for side in (left, right))
        if is_class(left) and not is_class(right):
            return prefix.lower() + left + how + _lower(right, are_lists or "in" in how)
        if is_class(right) and not is_class(left):
            return prefix.lower() + _lower(left, are_lists) + how + right
        if right == "caller.roles" and left.lower()[1:].startswith("data:"):
            return prefix + left.lower() + how + right
        if is_class(subject):
            return subject + method + ("'(?i)' + " + argument if "matches" in method else _lower(argument, False))
        return found[0]

    return _COMPARISON.sub(folded, text) if "data" in text.lower() else text


def _loops(text: str) -> Iterator[tuple[str, range]]:
    """The variable of each macro over `task.data`, or over a filter of it, and where it is in scope."""
    code = re.sub(TEXT, lambda found: " " * len(found[0]), text)
    for data in re.finditer(_DATA, text):
        end = data.end()
        while macro := re.compile(rf"\s*{MACRO}").match(code, end):
            end, depth = macro.end(), 1
            while depth and end < len(code):
                end, depth = end + 1, depth + (code[end] == "(") - (code[end] == ")")
            yield macro[1], range(macro.end(), end)
            if not re.match(r"\W*filter", macro[0]):
                break


def _lower(value: str, is_list: bool) -> str:
    if re.fullmatch(rf"r?{TEXT}|{_LIST}|null", value):
        return value.lower()
    return f"{value}.map(each, each.lowerAscii())" if is_list else f"{value}.lowerAscii()"

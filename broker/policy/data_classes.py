"""Data classes are compared without regard to case. CEL has no such text, so both sides are put in lower case.

Where a condition uses a class in a way that cannot be rewritten, it stays as it is, and the class takes its spelling.
"""

import re
from collections.abc import Iterable, Iterator

from broker.policy.context import MACRO, TEXT

_DATA = r"""(?<![\w.])task\s*(?:\.\s*data\b|\[\s*["']data["']\s*\])"""
_LIST = rf"\[(?:{TEXT}|[\s,])*\]|\{{(?:{TEXT}|[\s,:\d]|true|false)*\}}"
_VALUE = rf"(?<![\w.])(?:r?{TEXT}|[A-Za-z_](?:[\w.]|\[(?:{TEXT}|\d+)\])*+(?!\s*\())|{_LIST}"
_COMPARISON = re.compile(
    rf"(?P<prefix>{TEXT}\s*\+\s*)?(?P<left>{_VALUE}|\))(?P<how>\s*(?:[=!]=|\bin\b)\s*)(?P<right>{_VALUE})"
    rf"|(?P<subject>[\w.\[\]]+)(?P<method>\.\s*(?:startsWith|endsWith|contains|matches)\s*\(\s*)(?P<argument>{_VALUE})"
    rf"|{TEXT}"
)


def in_lower_case(names: Iterable[object]) -> list[str]:
    return list(dict.fromkeys(str(name).lower() for name in names))


def as_spelled_in(text: str, names: Iterable[object]) -> list[str]:
    """Each class in the spellings that the condition has for it or, failing that, for its parts."""
    literals = [literal[1:-1] for literal in re.findall(TEXT, text)]
    spelled = []
    for name in map(str, names):
        whole = re.findall(rf"(?i)(?<!\w){re.escape(name)}(?!\w)", "\n".join(literals))
        for literal in literals:
            if (start := name.lower().find(literal.lower())) >= 0:
                name = name[:start] + literal + name[start + len(literal) :]
        spelled += whole or [name]
    return list(dict.fromkeys(spelled))


def in_condition(text: str) -> str | None:
    """The condition, with whatever it compares to a data class in lower case. None if it uses one in another way."""
    loops, understood = list(_loops(text)), set[int]()

    def folded(found: re.Match[str]) -> str:
        def is_class(value: str) -> bool:
            is_item = any(value == name and found.start() in span for name, span in loops)
            return is_item or bool(re.fullmatch(rf"{_DATA}(\[\d+\])?", value))

        prefix, left, how, right, subject, method, argument = found.groups("")
        is_in_sum = text[: found.start()].rstrip().endswith("+") or text[found.end() :].lstrip().startswith("+")
        if not is_in_sum and (left != ")" or text[: found.end("left")].endswith(".trim()")):
            understood.update(found.start(side) for side in ("left", "right", "subject") if is_class(found[side] or ""))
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

    rewritten = _COMPARISON.sub(folded, text) if "data" in text.lower() else text
    return rewritten if understood.issuperset(_uses(text, loops)) else None


def with_caseless_patterns(text: str) -> str:
    """For a condition that `in_condition` cannot rewrite: a pattern ignores case if its subject holds a class."""
    code, uses = _blanked(text), list(_uses(text, _loops(text)))
    for call in reversed(list(re.finditer(r"\.\s*matches\s*\(", code))):
        start, depth = call.start(), 0
        while start and (depth or code[start - 1] in ")]._" or code[start - 1].isalnum()):
            start -= 1
            depth += (code[start] in ")]") - (code[start] in "([")
        if any(start <= use < call.start() for use in uses):
            text = f"{text[: call.end()]}'(?i)' + {text[call.end() :]}"
    return text


def _uses(text: str, loops: Iterable[tuple[str, range]]) -> Iterator[int]:
    """Where the condition reads a class. A macro only hands them to its variable, but a filter also gives them back."""
    code = _blanked(text)
    for data in re.finditer(_DATA, text):
        if code[data.start()] != " " and not re.match(rf"\s*{MACRO}", code[data.end() :]):
            yield data.start()
    for name, span in loops:
        yield from (use.start() for use in re.compile(rf"(?<![\w.]){name}\b").finditer(code, span.start, span.stop))
        is_filter = re.search(rf"filter\s*\(\s*{name}\s*,$", code[: span.start])
        if is_filter and not re.match(rf"\s*{MACRO}", code[span.stop :]):
            yield span.stop


def _blanked(text: str) -> str:
    return re.sub(TEXT, lambda found: " " * len(found[0]), text)


def _loops(text: str) -> Iterator[tuple[str, range]]:
    """The variable of each macro over `task.data`, or over a filter of it, and where it is in scope."""
    code = _blanked(text)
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

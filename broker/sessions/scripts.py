"""Codex's newer models call their tools from JavaScript. This reads the calls whose arguments are written out."""

import json
import re
from collections.abc import Iterator
from typing import Any

from broker.executor import Json

TOOL = "exec"
_TOKEN = re.compile(
    r"""\s+|//[^\n]*|(?P<token>"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|`(?:[^`\\]|\\.)*+`|[\w$]+|.)""",
    re.DOTALL,
)
_CALL = re.compile(r"(?<![\w$])tools\s*\.\s*([\w$]+)\s*\(")
# Any other way to reach the tools, by their name or without it.
_INDIRECT = re.compile(r"(?<![\w$])(?:tools|globalThis|eval|Function|constructor)(?![\w$])|\bthis\s*\[|\\u")
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|u\{[0-9a-fA-F]{1,5}\}|.)", re.DOTALL)
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "v": "\v", "\n": ""}
MAX_CALLS = 200
MAX_CHARS = 300_000


def calls_in(code: str) -> Iterator[tuple[str, Json | None]]:
    """Each call's tool and arguments. The tool is empty, or the arguments None, where only running it would tell."""
    if len(code) > MAX_CHARS:
        yield "", None
        return
    unread, read_to = [], 0
    # A call counts wherever it stands, even in a text, since a misread quote must not hide one.
    for number, call in enumerate(_CALL.finditer(code)):
        if number == MAX_CALLS:
            break
        args, end = _arguments(code, call.end())
        unread.append(code[read_to : call.start()])
        read_to = max(read_to, end)
        yield call[1], args
    if _INDIRECT.search(" ".join([*unread, code[read_to:]])):
        yield "", None


def _arguments(code: str, start: int) -> tuple[Json | None, int]:
    """With the place up to which they were read."""
    end = start

    def read() -> Iterator[str]:
        nonlocal end
        for found in _TOKEN.finditer(code, start):
            end = found.end()
            if found["token"]:
                yield found["token"]

    tokens = read()
    try:
        if (first := next(tokens)) == ")":
            return {}, end
        value = _literal(first, tokens)
        if (after := next(tokens)) != ")" and (after, next(tokens)) != (",", ")"):
            return None, start
    except (StopIteration, ValueError, RecursionError):
        return None, start
    return value if isinstance(value, dict) else {"input": value}, end


def _literal(token: str, tokens: Iterator[str]) -> Any:
    """Raises ValueError for anything that has to be worked out."""
    if token in ("{", "["):
        closing, items = "}" if token == "{" else "]", list[Any]()
        while (item := next(tokens)) != closing:
            if token == "[":
                items.append(_literal(item, tokens))
            elif next(tokens) == ":":
                items.append((item if item.isidentifier() else _text(item), _literal(next(tokens), tokens)))
            else:
                raise ValueError(item)
            if (after := next(tokens)) == closing:
                break
            if after != ",":
                raise ValueError(after)
        return items if token == "[" else dict(items)
    return _text(token) if token[0] in "\"'`" else json.loads(token.replace("_", ""))


def _text(token: str) -> str:
    if len(token) < 2 or token[0] not in "\"'`" or (token[0] == "`" and "${" in _ESCAPE.sub("", token)):
        raise ValueError(token)
    # By way of UTF-16, which joins the halves of an emoji.
    return _ESCAPE.sub(_unescaped, token[1:-1]).encode("utf-16", "surrogatepass").decode("utf-16")


def _unescaped(escape: re.Match[str]) -> str:
    code = escape[1]
    if code.isdigit() or code in "\r\u2028\u2029":
        raise ValueError(code)
    return chr(int(code[1:].strip("{}"), 16)) if len(code) > 1 else _ESCAPED.get(code, code)

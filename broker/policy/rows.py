"""One line of a policy file as cells, whether a person or a spreadsheet wrote it."""

import csv
import re

FORMS = "Write `p, subject, action, object, effect[, condition]` or `g, member, role`, or start a remark with #."
MAX_LINE_CHARS = 20_000

_SEPARATORS = ",;\t"
_START = re.compile(r'"?\s*[pg]\s*"?[ \xa0]*([,;\t])', re.IGNORECASE)
_CELL = {mark: re.compile(rf'[^\S\t]*(?:"((?:[^"]|"")*)"[^\S\t]*|([^{mark}]*))(?:{mark}|$)') for mark in _SEPARATORS}
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_REMARK = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|(?P<remark>(?:^|(?<=[\s,;]))#)""")
_HEADINGS = ({"subject", "action", "object", "effect"}, {"sub", "act", "obj", "eft"}, {"v0", "v1", "v2"})


def content(line: str) -> str:
    """Empty for a blank row or a remark."""
    if len(line) > MAX_LINE_CHARS:
        raise ValueError(f"a line may have {MAX_LINE_CHARS} characters. Split the rule in several.")
    line = line.lstrip("\ufeff")
    if line.lstrip(f'{_SEPARATORS} \xa0"')[:1] in ("", "#"):
        return ""
    line = _trimmed(line)
    # A spreadsheet that splits at semicolons keeps a whole line in one cell.
    return content(_unquoted(line)) if _QUOTED.fullmatch(line) else line


def is_heading(line: str) -> bool:
    """A title or a row of column names, which no slip of the hand could have made out of a rule."""
    words = set(re.findall(r"\w+", line.lower()))
    if words & {"allow", "deny", "ask"}:
        return False
    if line.lower() in ("sep=", "sep") or any(heading <= words for heading in _HEADINGS):
        return True
    return not re.search(r"^\W*[pg]\b|[,;\t]|\w[:/]\D\S", line, re.IGNORECASE)


def cells(line: str) -> tuple[list[str], list[str]]:
    """The first five cells, and the ways to read the rest as a condition, likeliest first."""
    start = _START.match(line)
    if not start:
        raise ValueError(f"this is not a rule. {FORMS}")
    separator, found, position = start[1], list[str](), 0
    while len(found) < 5 and position < len(line):
        cell = _CELL[separator].match(line, position)
        assert cell
        found.append(_trimmed(cell[2] if cell[1] is None else cell[1].replace('""', '"')))
        position = cell.end()
    return [_unquoted(cell) for cell in found], _readings(line[position:].strip(), separator)


def _readings(rest: str, separator: str) -> list[str]:
    """A spreadsheet cuts a condition at its commas, and quotes the pieces."""
    if not rest:
        return []
    try:
        pieces = next(csv.reader([rest], delimiter=separator, strict=True))
    except csv.Error:
        return [rest]
    whole = _trimmed(",".join(pieces))
    joined, is_cut = _trimmed(_unquoted(whole)), len(pieces) > 1 and any(piece.count("'") % 2 for piece in pieces)
    if separator != "," and is_cut and not _QUOTED.fullmatch(whole):
        raise ValueError("the condition is cut inside a text. Put double quotes round the whole condition.")
    if rest.startswith('"'):
        return [joined] if joined else []
    return [rest, joined]


def _trimmed(text: str) -> str:
    """Without a closing remark, and without the empty cells that pad a row."""
    if "#" in text:
        text = next((text[: found.start()] for found in _REMARK.finditer(text) if found["remark"]), text)
    text = text.strip().strip(f"{_SEPARATORS} ")
    while text.endswith(tuple(f'{mark}""' for mark in _SEPARATORS)):
        text = text[:-2].rstrip(f"{_SEPARATORS} ")
    return text


def _unquoted(text: str) -> str:
    quoted = _QUOTED.fullmatch(text)
    return quoted[1].replace('""', '"').strip() if quoted else text

"""Colours code with Pygments. `highlighting` runs it as a program, because a lexer's pattern can take hours.

Each line of its input is `[name, texts]`, and it answers with a line that has, for each text, its lines as HTML.
"""

import html
import json
import signal
import sys

from pygments.lexer import Lexer
from pygments.lexers import find_lexer_class_for_filename, get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String
from pygments.util import ClassNotFound

MAX_CPU_S = 1.0
CLASSES = {
    Comment: "comment",
    Keyword: "keyword",
    Operator.Word: "keyword",
    String: "string",
    Number: "number",
    Name.Function: "symbol",
    Name.Class: "symbol",
    Name.Tag: "symbol",
    Name.Decorator: "symbol",
    Generic.Heading: "symbol",
    Generic.Inserted: "string",
    Generic.Deleted: "keyword",
}


def lexer_for(name: str) -> Lexer | None:
    """By a language's name, or by a file's."""
    try:
        return get_lexer_by_name(name)
    except ClassNotFound:
        found = find_lexer_class_for_filename(name)
        return found() if found else None


def lines_of(text: str, lexer: Lexer) -> list[str] | None:
    """None if the lexer has changed the text, as a few do: an approver must see what is really there."""
    tokens = [(kind, part) for _, kind, part in lexer.get_tokens_unprocessed(text + "\n")]
    if "".join(part for _, part in tokens) != text + "\n":
        return None
    pieces = []
    for kind, part in tokens:
        name = next((CLASSES[each] for each in reversed(kind.split()) if each in CLASSES), None)
        lines = html.escape(part).split("\n")
        pieces.append("\n".join(f'<span class="{name}">{line}</span>' if name and line else line for line in lines))
    return "".join(pieces).split("\n")[:-1]


if __name__ == "__main__":
    print("ready", flush=True)
    for job in sys.stdin:
        # The signal has no handler, so it ends the process even in the middle of a match.
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)
        name, texts = json.loads(job)
        lexer = lexer_for(name)
        print(json.dumps([lexer and lines_of(text, lexer) for text in texts]), flush=True)

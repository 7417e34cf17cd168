"""An agent's text as HTML. No tag of the agent's own gets through, and nothing in it makes the browser fetch."""

from contextlib import suppress

import msgspec
from markdown_it import MarkdownIt
from markupsafe import Markup

from broker.console.formats import clipped
from broker.console.highlighting import highlighted

MAX_MARKDOWN_CHARS = 50_000
MAX_CELLS = 100_000


class _Markdown(MarkdownIt):
    """CommonMark with tables, whose links lead only to the web or to mail."""

    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("https://", "http://", "mailto:"))


# A reference is repeated wherever it is used, so a short text could make a huge page.
_MARKDOWN = _Markdown("js-default", {"breaks": True, "maxNesting": 20}).disable(["image", "reference"])
_CODE = Markup('<pre tabindex="0"><code>{}</code></pre>')
_WITH_COPY = Markup('<div class="code"><button class="plain" type="button" data-copy>Copy code</button>{}</div>')
_REST = Markup('<details class="quiet"><summary>The rest, as plain text</summary>{}</details>')


def beginning(text: str, most: int) -> str:
    """Whole paragraphs, if it has any."""
    return text if len(text) <= most else text[:most].rpartition("\n\n")[0] or text[:most]


def as_html(text: str, in_colour: bool = True) -> Markup:
    """JSON is laid out, and what is too much to parse in a moment stays plain."""
    if len(text) > MAX_MARKDOWN_CHARS:
        start, _, _ = text[:MAX_MARKDOWN_CHARS].rpartition("\n\n")
        return as_html(start, in_colour) + _REST.format(_plain(text[len(start) + 2 :])) if start else _plain(text)
    if text.lstrip().startswith(("{", "[")):
        with suppress(msgspec.DecodeError, RecursionError):
            laid_out = clipped(msgspec.json.format(text, indent=2))  # It keeps every digit of a number.
            return _CODE.format(highlighted(laid_out, "json" if in_colour else ""))
    # A table's short rows are filled up to its widest.
    lines = text.splitlines()
    if len(lines) * max((line.count("|") for line in lines), default=0) > MAX_CELLS:
        return _plain(text)
    tokens = _MARKDOWN.parse(text)
    for token in tokens:
        # The content security policy allows no `style`.
        if style := token.attrs.pop("style", None):
            token.attrs["class"] = str(style).removeprefix("text-align:")
        if token.type == "table_open":
            token.attrs["tabindex"] = 0
        if token.type in ("fence", "code_block"):
            language = "".join(token.info.split()[:1]) if in_colour else ""
            code = _CODE.format(highlighted(token.content.removesuffix("\n"), language))
            token.type, token.content = "html_block", str(_WITH_COPY.format(code))
    return Markup(_MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {}))


def _plain(text: str) -> Markup:
    return Markup('<pre tabindex="0">{}</pre>').format(clipped(text))

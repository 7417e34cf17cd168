"""Templates. Everything that they print is escaped, but for the HTML that `answers` and `highlighting` make."""

import asyncio
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from broker.console import answers, assets, attachments, diffs, formats, highlighting, timeline, viewing
from broker.console.context import address

_ENVIRONMENT = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters.update(
    formats.FILTERS,
    as_html=answers.as_html,
    beginning=answers.beginning,
    by_file=diffs.by_file,
    highlighted=highlighting.highlighted,
    gist=timeline.gist,
    without_mention=attachments.without_mention,
)
_ENVIRONMENT.tests.update(image=viewing.is_image)
_ENVIRONMENT.globals.update(asset=assets.address, address=address, time_zones=formats.time_zones)


async def render(template: str, values: dict[str, Any]) -> str:
    """On a thread, so that a long page does not hold up tasks."""
    return await asyncio.to_thread(_render, template, values)


def _render(template: str, values: dict[str, Any]) -> str:
    with highlighting.one_page():
        return _ENVIRONMENT.get_template(f"{template}.html").render(values)

"""The style sheet, the script and the icon. Their addresses carry a hash, so a browser may keep them for good."""

import hashlib
from functools import cache
from pathlib import Path

from starlette.responses import Response

from broker.console.context import PageContext, page
from broker.errors import BrokerError

FOLDER = Path(__file__).with_name("static")
TYPES = {
    "console.css": "text/css",
    "console.js": "text/javascript",
    "writing.js": "text/javascript",
    "screen.css": "text/css",
    "screen.js": "text/javascript",
    "icon.svg": "image/svg+xml",
}


@cache
def _content(name: str) -> bytes:
    return (FOLDER / name).read_bytes()


@cache
def address(name: str) -> str:
    return f"/static/{name}?v={hashlib.sha256(_content(name)).hexdigest()[:12]}"


@page("GET /static/{name}", public=True)
async def serve(context: PageContext) -> Response:
    if (name := context["name"]) not in TYPES:
        raise BrokerError(404, "file_not_found", "The console has no such file.")
    return Response(_content(name), headers={"Cache-Control": "max-age=31536000, immutable"}, media_type=TYPES[name])

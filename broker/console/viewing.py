"""What a browser may do with a file that an agent wrote."""

import re
from pathlib import PurePosixPath

IMAGES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
    # As an image it runs no script, and by its own address it is a download.
    ".svg": "image/svg+xml",
}
PDF, HTML = "application/pdf", "text/html; charset=utf-8"
TYPES = IMAGES | {".pdf": PDF, ".html": HTML, ".htm": HTML, ".css": "text/css"}
MAX_PAGE_BYTES = 16 * 2**20

# A browser connects ahead of time for these, whatever the policy says, or they hold a page that could have them.
_CONNECTING = re.compile(
    r"""<(/?)(?!link[ \n]+(?:href="[^"<>]{0,500}"[ \n]+)?rel="stylesheet")"""
    r"(?:(a|form|iframe|object)|area|base|embed|frame|link|meta)(?=[\s/>])",
    re.IGNORECASE | re.ASCII,
)


def media_type(path: str) -> str | None:
    return TYPES.get(PurePosixPath(path).suffix.lower())


def is_image(path: str) -> bool:
    return media_type(path) in IMAGES.values()


def inert(page: bytes) -> bytes:
    """Renames the tags that lead elsewhere. It is made UTF-8, so that the browser reads the same tags."""

    def renamed(tag: re.Match[str]) -> str:
        # A tag with no end becomes an obsolete one that has none either, or the rest of the page would be inside it.
        return f"<{tag[1]}inert-{tag[2]}" if tag[2] else f"<{tag[1]}basefont"

    return _CONNECTING.sub(renamed, page.decode(errors="replace")).encode()


def page_policy(files_address: str) -> str:
    """No script, form or navigation, and only the workspace's own pictures and styles, which need the cookie."""
    return (
        f"sandbox allow-same-origin; default-src 'none'; img-src data: {files_address}; font-src data:; "
        f"style-src 'unsafe-inline' {files_address}; base-uri 'none'; form-action 'none'; frame-ancestors 'self'"
    )

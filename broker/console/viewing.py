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
    r"""<(/?)(?!link\s+(?:href="[^"<>]{0,500}"\s+)?rel="stylesheet")"""
    r"(?=(?:[\w.-]{1,50}:)?(?:a|area|link|meta|base|form|i?frame|object|embed)[\s/>])",
    re.IGNORECASE,
)


def media_type(path: str) -> str | None:
    return TYPES.get(PurePosixPath(path).suffix.lower())


def is_image(path: str) -> bool:
    return media_type(path) in IMAGES.values()


def inert(page: bytes) -> bytes:
    """Renames the tags that lead elsewhere. It is made UTF-8, so that the browser reads the same tags."""
    return _CONNECTING.sub(r"<\1inert-", page.decode(errors="replace")).encode()


def page_policy(files_address: str) -> str:
    """No script, form or navigation, and only the workspace's own pictures and styles, which need the cookie."""
    return (
        f"sandbox allow-same-origin; default-src 'none'; img-src data: {files_address}; font-src data:; "
        f"style-src 'unsafe-inline' {files_address}; base-uri 'none'; form-action 'none'; frame-ancestors 'self'"
    )

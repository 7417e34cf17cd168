"""Which parts of a `.git` travel with an upload. Agents run git unasked, and the other parts can name programs."""

import re
from urllib.parse import urlsplit

from broker.workspaces.tree import Tree

MAX_COMMITS = 1000
_DATA = re.compile(
    r"HEAD|index|shallow|packed-refs|refs/.+|objects/[0-9a-f]{2}/[0-9a-f]+|objects/pack/pack-[0-9a-f]+\.(pack|idx)"
)
SETTINGS = """\
[core]
\trepositoryformatversion = 1
[extensions]
\tobjectFormat = {object_format}
[user]
\tname = agent
\temail = agent@localhost
[filter "lfs"]
\tclean = git-lfs clean -- %f
"""


class UploadedHistory:
    """Picks git's data out of an archive, and gives each repository in it the broker's own settings."""

    def __init__(self) -> None:
        self._formats: dict[str, str] = {}
        self._with_head: set[str] = set()

    def takes(self, path: str) -> bool:
        """For a regular file somewhere in a `.git`."""
        above, _, inner = f"/{path}".partition("/.git/")
        if not _DATA.fullmatch(inner) or ".git" in f"{above}/{inner}".lower().split("/"):
            return False
        folder = f"{above}/.git".removeprefix("/")
        if inner == "HEAD":
            self._with_head.add(folder)
        elif inner.startswith("objects/") and re.search("[0-9a-f]{62}", inner):
            self._formats[folder] = "sha256"
        return True

    def finish(self, tree: Tree) -> None:
        for folder in self._with_head:
            tree.make_folder(f"{folder}/objects")
            tree.make_folder(f"{folder}/refs")
            tree.fill({f"{folder}/config": SETTINGS.format(object_format=self._formats.get(folder, "sha1"))})


def as_http(url: str) -> str:
    """Without any credential. A forge has the same path over SSH."""
    parts = urlsplit(url if "://" in url else f"ssh://{url.replace(':', '/', 1)}")
    if parts.scheme in ("http", "https"):
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    return f"https://{parts.hostname or ''}{parts.path}"

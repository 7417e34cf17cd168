"""What `read_only` and `hidden` name: a path or glob, and everything under it."""

import posixpath
import re
from collections.abc import Sequence
from fnmatch import translate

from broker.executor import WORKSPACE


class Patterns:
    """A set of paths, given as globs."""

    def __init__(self, patterns: Sequence[str]) -> None:
        globs = []
        for pattern in patterns:
            glob = posixpath.normpath(pattern).removeprefix(f"{WORKSPACE}/").removesuffix("/**").removesuffix("/*")
            # `**/` also stands for no folder at all, and a name such as `[id].tsx` for itself.
            globs += ["*"] if glob in (".", WORKSPACE) else [glob, glob.replace("**/", ""), glob.replace("[", "[[]")]
        self.covers_all = "*" in globs or "**" in globs
        self._globs = set(globs)
        self._expression: re.Pattern[str] | None = None

    def compiled(self) -> re.Pattern[str]:
        """A hundred long globs take a second, so the first call belongs on a thread."""
        if self._expression is None:
            either = (translate(glob + below) for glob in self._globs for below in ("", "/*"))
            self._expression = re.compile("|".join(either))
        return self._expression

    def may_match_under(self, folder: str) -> bool:
        starts = (re.split(r"[*?[]", glob, maxsplit=1)[0] for glob in self._globs)
        return any(f"{folder}/".startswith(start) or start.startswith(f"{folder}/") for start in starts)

    def __bool__(self) -> bool:
        return bool(self._globs)

    def __contains__(self, path: str) -> bool:
        return path != "." and bool(self._globs and self.compiled().match(path))

"""What `read_only` and `hidden` name: a path or glob, and everything under it."""

import posixpath
import re
from collections.abc import Sequence
from fnmatch import translate

from broker.executor import WORKSPACE


class Patterns:
    def __init__(self, patterns: Sequence[str]) -> None:
        globs = []
        for pattern in patterns:
            glob = posixpath.normpath(pattern).removeprefix(f"{WORKSPACE}/").removesuffix("/**").removesuffix("/*")
            # `**/` also stands for no folder at all, and a name such as `[id].tsx` for itself.
            globs += ["*"] if glob in (".", WORKSPACE) else [glob, glob.replace("**/", ""), glob.replace("[", "[[]")]
        self.covers_all = "*" in globs or "**" in globs
        either = (translate(glob + below) for glob in set(globs) for below in ("", "/*"))
        self._expression = re.compile("|".join(either)) if globs else None

    def __bool__(self) -> bool:
        return self._expression is not None

    def __contains__(self, path: str) -> bool:
        return path != "." and bool(self._expression and self._expression.match(path))

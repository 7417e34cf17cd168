"""The files of a form, as the part of a request that puts them in the workspace."""

from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

from broker.executor import Json
from broker.schemas.workspaces import as_given

MENTION = "Attached, in the workspace: "


def named(uploads: Sequence[tuple[str, bytes]]) -> dict[str, bytes]:
    """Two with one name are both kept: a browser calls every pasted screenshot image.png."""
    files: dict[str, bytes] = {}
    for given, content in uploads:
        name, number = (path := PurePosixPath(given)).name, 1
        while name in files:
            name = f"{path.stem}-{(number := number + 1)}{path.suffix}"
        files[name] = content
    return files


def mention(text: str, files: dict[str, bytes]) -> str:
    return f"{text}\n\n{MENTION}{', '.join(files)}".lstrip() if files else text


def without_mention(text: str, files: Collection[str]) -> str:
    """For a page that shows the files themselves."""
    return text.removesuffix(MENTION + ", ".join(files)).rstrip()


def as_request(files: dict[str, bytes]) -> Json:
    return {"files": {name: as_given(content) for name, content in files.items()}} if files else {}

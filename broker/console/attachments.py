"""The files of a form, as the part of a request that puts them in the workspace."""

import base64
import io
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePosixPath

from broker.errors import BrokerError
from broker.executor import Json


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
    return f"{text}\n\nAttached, in the workspace: {', '.join(files)}".lstrip() if files else text


def as_request(files: dict[str, bytes], *, has_workspace: bool) -> Json:
    """Anything but text needs an archive, which only a task with no other source of files can have."""
    texts: dict[str, str] = {}
    for name, content in files.items():
        with suppress(UnicodeDecodeError):
            texts |= {} if b"\0" in content else {name: content.decode()}
    if len(texts) == len(files):
        return {"files": texts} if texts else {}
    if has_workspace:
        others = ", ".join(name for name in files if name not in texts)
        detail = f"A follow-up, or a task on a repository, takes only UTF-8 text. Attach {others} to a new task."
        raise BrokerError(422, "invalid_request", detail)
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            # With no time in it, a form that is sent twice makes the same request.
            archive.writestr(zipfile.ZipInfo(name), content)
    return {"workspace": {"archive": base64.b64encode(buffer.getvalue()).decode()}}

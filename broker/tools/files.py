"""Tools that read and change the workspace's files."""

import asyncio
import base64
import os
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from typing import BinaryIO

from pydantic import Field

from broker.executor import Image, ToolResult
from broker.sandbox.workspace import PathError, Workspace
from broker.tools.tool import MAX_RESULT_CHARS, Arguments, Bench, ToolError, broker_tool

MAX_FILE_BYTES = 16 * 2**20
MAX_MATCHES = 200
MAX_MATCH_CHARS = 300
IMAGE_TYPES = {"png": "image/png", "jpg": "image/jpeg", "jpeg": "image/jpeg", "gif": "image/gif", "webp": "image/webp"}


class ReadArguments(Arguments):
    path: str
    line: int = Field(default=1, ge=1)
    """The line to start at."""


class WriteArguments(Arguments):
    path: str
    content: str


class EditArguments(Arguments):
    path: str
    old: str
    """The exact text to replace."""
    new: str
    replace_all: bool = False


class SearchArguments(Arguments):
    text: str = ""
    """Plain text to find, in any letter case. Leave it out to list files."""
    path: str = "."
    """The folder to look in."""
    glob: str = Field(default="*", max_length=200)


@broker_tool(ReadArguments, "workspace", "reads")
async def read_file(bench: Bench, args: ReadArguments) -> ToolResult:
    """Read a file in the workspace."""
    content = read_bytes(bench.workspace, args.path)
    if media_type := IMAGE_TYPES.get(args.path.rpartition(".")[2].lower()):
        return ToolResult(f"The image {args.path}.", images=[Image(media_type, base64.b64encode(content).decode())])
    text = content.decode(errors="replace")
    *skipped, text = text.split("\n", args.line - 1)
    if len(skipped) < args.line - 1:
        raise ToolError(f"{args.path} has only {len(skipped) + 1} lines.")
    if len(text) > MAX_RESULT_CHARS:
        shown = text[:MAX_RESULT_CHARS].rpartition("\n")[0] or text[:MAX_RESULT_CHARS] + " [line cut]"
        following = args.line + shown.count("\n") + 1
        text = f"{shown}\n[The file goes on. Read it again with line={following}.]"
    return ToolResult(text)


@broker_tool(WriteArguments, "workspace", "changes", idempotent=True)
async def write_file(bench: Bench, args: WriteArguments) -> ToolResult:
    """Create or replace a file in the workspace."""
    content, before = args.content.encode(), None
    with suppress(ToolError, PathError):
        before = read_bytes(bench.workspace, args.path)
    await asyncio.to_thread(bench.workspace.replace, args.path, content)
    return ToolResult(f"Wrote {args.path}.", changed=content != before)


@broker_tool(
    EditArguments,
    "workspace",
    "changes",
    also_judged_as=lambda args: [("write_file", {"path": args["path"], "content": args["new"]})],
)
async def edit_file(bench: Bench, args: EditArguments) -> ToolResult:
    """Replace text in a file in the workspace."""
    content, old, new = read_bytes(bench.workspace, args.path), args.old.encode(), args.new.encode()
    found = content.count(old) if old else 0
    if not found:
        raise ToolError(f"`old` is not in {args.path}. Read the file and copy the text exactly.")
    if found > 1 and not args.replace_all:
        raise ToolError(f"`old` is in {args.path} {found} times. Give more of the text round it, or set replace_all.")
    if len(content) + found * (len(new) - len(old)) > MAX_FILE_BYTES:
        raise ToolError(f"The edit would take {args.path} over {MAX_FILE_BYTES // 2**20} MB.")
    await asyncio.to_thread(bench.workspace.replace, args.path, content.replace(old, new))
    return ToolResult(f"Edited {args.path}.", changed=old != new)


@broker_tool(SearchArguments, "workspace", "reads")
async def search_files(bench: Bench, args: SearchArguments) -> ToolResult:
    """List the files in the workspace, or find lines in them."""
    paths = await asyncio.to_thread(lambda: list(bench.workspace.files(args.path)))
    found: list[str] = []
    for path in paths:
        if len(found) > MAX_MATCHES:
            found[MAX_MATCHES:] = ["[There are more. Narrow the search.]"]
            break
        if (fnmatchcase(path, args.glob) or fnmatchcase(path.rpartition("/")[2], args.glob)) and bench.may_read(path):
            found += await asyncio.to_thread(_matches, bench.workspace, path, args.text) if args.text else [path]
    return ToolResult("\n".join(found) or "Nothing was found.")


def _matches(workspace: Workspace, path: str, text: str) -> list[str]:
    content = b""
    with suppress(ToolError, PathError):
        content = read_bytes(workspace, path)
    lines, wanted = enumerate(content.decode(errors="replace").split("\n"), 1), text.casefold()
    hits = (f"{path}:{number}: {line[:MAX_MATCH_CHARS]}" for number, line in lines if wanted in line.casefold())
    return [] if b"\0" in content else list(islice(hits, MAX_MATCHES))


def read_bytes(workspace: Workspace, path: str) -> bytes:
    with workspace.open(path) as file:
        return file.read(_size(file, path))


def _size(file: BinaryIO, path: str) -> int:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if size > MAX_FILE_BYTES:
        raise ToolError(f"{path} is over {MAX_FILE_BYTES // 2**20} MB. Use the shell to work on a part of it.")
    return size

"""Tools that read and change the workspace's files."""

import asyncio
import base64
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice

from pydantic import Field

from broker.executor import Image, ToolResult
from broker.tools.tool import MAX_RESULT_CHARS, Arguments, ToolContext, ToolError, broker_tool
from broker.workspaces.tree import PathError
from broker.workspaces.workspace import Workspace

MAX_FILE_BYTES = 16 * 2**20
MAX_MATCHES = 200
MAX_MATCH_CHARS = 300
FILES_PER_BATCH = 200
# By content: a provider refuses the whole request for an image that is not what it claims to be.
_IMAGE = re.compile(rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)", re.DOTALL)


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
    """The folder or file to look in."""
    glob: str = Field(default="*", max_length=200)


@broker_tool(ReadArguments, "workspace", "reads")
async def read_file(context: ToolContext, args: ReadArguments) -> ToolResult:
    """Read a file in the workspace."""
    content = read_bytes(context.workspace, args.path)
    if image := _IMAGE.match(content):
        shown_image = Image(f"image/{image.lastgroup}", base64.b64encode(content).decode())
        return ToolResult(f"The image {args.path}.", images=[shown_image])
    if b"\0" in content:
        raise ToolError(f"{args.path} is not UTF-8 text or an image. Convert it with the shell.")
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
async def write_file(context: ToolContext, args: WriteArguments) -> ToolResult:
    """Create or replace a file in the workspace."""
    content, before = args.content.encode(), None
    with suppress(ToolError, PathError):
        before = read_bytes(context.workspace, args.path)
    await asyncio.to_thread(context.workspace.replace, args.path, content)
    return ToolResult(f"Wrote {args.path}.", changed=content != before)


@broker_tool(
    EditArguments,
    "workspace",
    "changes",
    also_judged_as=lambda args: [("write_file", {"path": args["path"], "content": args["new"]})],
)
async def edit_file(context: ToolContext, args: EditArguments) -> ToolResult:
    """Replace text in a file in the workspace."""
    content, old, new = read_bytes(context.workspace, args.path), args.old.encode(), args.new.encode()
    # Models write plain line ends, whatever the file has.
    if b"\r" not in old + new and content.count(b"\r\n") == content.count(b"\n") > 0:
        old, new = old.replace(b"\n", b"\r\n"), new.replace(b"\n", b"\r\n")
    found = content.count(old) if old else 0
    if not found:
        raise ToolError(f"`old` is not in {args.path}. Read the file and copy the text exactly.")
    if found > 1 and not args.replace_all:
        raise ToolError(f"`old` is in {args.path} {found} times. Give more of the text round it, or set replace_all.")
    if len(content) + found * (len(new) - len(old)) > MAX_FILE_BYTES:
        raise ToolError(f"The edit would take {args.path} over {MAX_FILE_BYTES // 2**20} MB.")
    await asyncio.to_thread(context.workspace.replace, args.path, content.replace(old, new))
    return ToolResult(f"Edited {args.path}.", changed=old != new)


@broker_tool(SearchArguments, "workspace", "reads")
async def search_files(context: ToolContext, args: SearchArguments) -> ToolResult:
    """List the files in the workspace, or find lines in them."""
    workspace, found = context.workspace, list[str]()
    paths = await asyncio.to_thread(_candidates, workspace, args)
    for start in range(0, len(paths), FILES_PER_BATCH):
        batch = list(filter(context.may_read, paths[start : start + FILES_PER_BATCH]))
        hits = (hit for path in batch for hit in _matches(workspace, path, args.text))
        found += await asyncio.to_thread(list, islice(hits, MAX_MATCHES + 1)) if args.text else batch
        if len(found) > MAX_MATCHES:
            found[MAX_MATCHES:] = ["[There are more. Narrow the search.]"]
            break
    return ToolResult("\n".join(found) or "Nothing was found.")


def _candidates(workspace: Workspace, args: SearchArguments) -> list[str]:
    with suppress(PathError), workspace.open(args.path):
        return [args.path]
    # `**/` also stands for no folder at all.
    globs = {args.glob, args.glob.replace("**/", "")}
    return [
        path
        for path in workspace.files(args.path)
        if any(fnmatchcase(name, glob) for glob in globs for name in (path, path.rpartition("/")[2]))
    ]


def _matches(workspace: Workspace, path: str, text: str) -> Iterator[str]:
    whole, wanted = "", text.casefold()
    with suppress(ToolError, PathError):
        whole = read_bytes(workspace, path).decode(errors="replace")
    if "\0" not in whole and wanted in whole.casefold():
        for number, line in enumerate(whole.split("\n"), 1):
            if wanted in line.casefold():
                yield f"{path}:{number}: {line[:MAX_MATCH_CHARS]}"


def read_bytes(workspace: Workspace, path: str) -> bytes:
    with workspace.open(path) as file:
        size = file.seek(0, os.SEEK_END)
        if size > MAX_FILE_BYTES:
            raise ToolError(f"{path} is over {MAX_FILE_BYTES // 2**20} MB. Use the shell to work on a part of it.")
        file.seek(0)
        return file.read(size)

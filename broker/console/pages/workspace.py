"""A task's changes and files."""

import asyncio

from starlette.responses import Response

from broker.api.http import attachment
from broker.console import diffs, formats, viewing
from broker.console.context import GUARDS, PageContext, page
from broker.errors import BrokerError
from broker.executor import ARTIFACTS
from broker.schemas import NumberedPageQuery
from broker.schemas.workspaces import PatchQuery
from broker.services import workspaces

MAX_PATCH_BYTES = 16 * 2**20
MAX_FILES_LISTED = 1000
OPEN_FILES, OPEN_CHARS = 20, 30_000
"""Files' changes are shown at once up to these limits. The rest are fetched when they are opened."""
IMAGES_SHOWN = 12


@page("GET /tasks/{id}/workspace", live=True)
async def show(context: PageContext) -> Response:
    tasks, query = context.services.tasks, NumberedPageQuery.model_validate(context.filled("cursor"))
    workspace = await tasks.workspace(context.caller, context["id"])
    changed, is_cut, no_patch = list[diffs.File](), False, ""
    try:
        changed, is_cut = await _changes(context)
    except BrokerError as error:
        if error.status != 409:
            raise
        no_patch = error.detail  # The files can still be had one by one.
    files = await tasks.files(context.caller, context["id"], query)
    made = [file.path for file in changed if "deleted" not in file.notes]
    # A repository's own pictures are of no interest.
    others = [] if workspace.source or workspace.follows else [file.path for file in files.items]
    # Those that tools have returned are shown with their steps.
    others = [path for path in others if not path.startswith(f"{ARTIFACTS}/")]
    return await context.render(
        "workspace",
        changed=changed[:MAX_FILES_LISTED],
        opened=_first_small(changed),
        is_cut=is_cut or len(changed) > MAX_FILES_LISTED,
        no_patch=no_patch,
        files=files,
        is_follow_up=bool(workspace.follows),
        images=[path for path in dict.fromkeys(made + others) if viewing.is_image(path)][:IMAGES_SHOWN],
    )


@page("GET /tasks/{id}/changes/{path:path}", live=True)
async def show_change(context: PageContext) -> Response:
    changed, _ = await _changes(context)
    if (file := next((file for file in changed if file.path == context["path"]), None)) is None:
        raise BrokerError(404, "file_not_found", "The task has not changed that file.")
    return await context.render("change", file=file)


@page("GET /tasks/{id}/patch")
async def download_patch(context: PageContext) -> Response:
    query = PatchQuery.model_validate(context.filled("since"))
    patch = await workspaces.patch(context.services.tasks, context.caller, context["id"], query)
    return attachment(patch, f"{context['id']}.diff")


@page("GET /tasks/{id}/view/{path:path}")
async def show_file(context: PageContext) -> Response:
    path, text = context["path"], None
    with await context.services.tasks.file(context.caller, context["id"], path) as file:
        if not viewing.is_image(path):
            start = await asyncio.to_thread(file.read, formats.MAX_CHARS + 1)
            text = None if b"\0" in start else start[: formats.MAX_CHARS].decode("utf-8-sig", "replace")
    response = await context.render(
        "file",
        path=path,
        text=text,
        is_cut=text is not None and len(start) > formats.MAX_CHARS,
        is_pdf=viewing.media_type(path) == viewing.PDF,
        is_page=viewing.media_type(path) == viewing.HTML,
    )
    response.headers["Content-Security-Policy"] = f"{GUARDS['Content-Security-Policy']}; frame-src 'self'"
    return response


@page("GET /tasks/{id}/files/{path:path}")
async def download_file(context: PageContext) -> Response:
    """An attachment, with a type if a page may draw on it. `?inline` is for the frame that shows a PDF or HTML."""
    file = await context.services.tasks.file(context.caller, context["id"], context["path"])
    media_type, is_framed = viewing.media_type(context["path"]), "inline" in context.query
    if is_framed and media_type == viewing.HTML:
        with file:
            content = await asyncio.to_thread(lambda: viewing.inert(file.read(viewing.MAX_PAGE_BYTES)))
        policy = viewing.page_policy(f"{context.origin}/tasks/{context['id']}/files/")
        return Response(content, headers={"Content-Security-Policy": policy}, media_type=media_type)
    response = attachment(file, context["path"])
    if media_type and media_type != viewing.HTML:
        response.headers["Content-Type"] = media_type
    if is_framed and media_type == viewing.PDF:
        # A browser's own viewer does not start in a sandbox. It keeps the document apart from this origin itself.
        response.headers["Content-Security-Policy"] = "default-src 'none'; frame-ancestors 'self'"
        response.headers["Content-Disposition"] = response.headers["Content-Disposition"].replace(
            "attachment", "inline", 1
        )
    return response


async def _changes(context: PageContext) -> tuple[list[diffs.File], bool]:
    """And whether there are more."""
    query = PatchQuery.model_validate(context.filled("since") | {"as_checked_out": True})
    with await workspaces.patch(context.services.tasks, context.caller, context["id"], query) as patch:
        return await asyncio.to_thread(
            lambda: (diffs.by_file(patch.read(MAX_PATCH_BYTES).decode(errors="replace")), bool(patch.read(1)))
        )


def _first_small(changed: list[diffs.File]) -> set[str]:
    paths, left = set[str](), OPEN_CHARS
    for file in changed[:OPEN_FILES]:
        if len(file.hunks) <= left:
            paths.add(file.path)
            left -= len(file.hunks)
    return paths

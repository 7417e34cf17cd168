"""What is too large for a model's context, or is not text, is kept as a file in the workspace."""

import base64
import mimetypes
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from broker.executor import ARTIFACTS, ToolResult
from broker.tasks.state import Touched
from broker.tools.tool import MAX_RESULT_CHARS, ToolContext
from broker.util.ids import new_id
from broker.workspaces.tree import PathError

EXCERPT_CHARS = 8000
# A result that `read_file` has already bounded is not stored a second time.
SLACK_CHARS = 200
MAX_IMAGE_CHARS = 5 * 2**20
VIEWABLE = ("image/png", "image/jpeg", "image/gif", "image/webp")


def bounded(context: ToolContext, result: ToolResult) -> ToolResult:
    if context.scope.task is None or (len(result.text) <= MAX_RESULT_CHARS + SLACK_CHARS and not result.images):
        return result
    text, paths = result.text, list(result.artifacts)
    if len(text) > MAX_RESULT_CHARS + SLACK_CHARS:
        kept = _keep(context, ".txt", text.encode())
        where = f" All of it is in {kept[0]}." if kept else ""
        half = EXCERPT_CHARS // 2
        text = f"{text[:half]}\n[… {len(text) - 2 * half} characters left out.{where} …]\n{text[-half:]}"
        paths += kept
    for image in result.images:
        paths += _keep(context, mimetypes.guess_extension(image.media_type) or ".bin", base64.b64decode(image.base64))
    shown = [image for image in result.images if image.media_type in VIEWABLE and len(image.base64) <= MAX_IMAGE_CHARS]
    structured = result.structured if text == result.text else None
    return replace(result, text=text, structured=structured, images=shown, artifacts=paths)


def _keep(context: ToolContext, suffix: str, content: bytes) -> Sequence[str]:
    path = f"{ARTIFACTS}/{new_id('result')}{suffix}"
    with suppress(PathError), context.workspace.open(path, write=True) as file:
        file.write(content)
        context.writer.note(Touched(workspace=True))
        return [path]
    return []

"""A workspace's changes, for a caller who may read its task."""

from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO, TypeVar

from broker.errors import BrokerError
from broker.identity import Caller
from broker.schemas import NumberedPageQuery, Page
from broker.schemas.workspaces import ChangeView, PatchQuery
from broker.services.tasks import Tasks
from broker.util import lanes
from broker.util.redaction import redact
from broker.workspaces import baseline
from broker.workspaces import patch as patches
from broker.workspaces.tree import PathError, printable
from broker.workspaces.workspace import Workspace

T = TypeVar("T")


async def changes(workspace: Workspace, query: NumberedPageQuery) -> Page[ChangeView]:
    found, end = await _compared(lambda: baseline.changes(workspace)), query.cursor + query.limit
    items = [ChangeView(path=redact(printable(each.path)), change=each.kind) for each in found[query.cursor : end]]
    return Page(items=items, next=str(end) if len(found) > end else None)


async def patch(tasks: Tasks, caller: Caller, task_id: str, query: PatchQuery) -> BinaryIO:
    thread = [await tasks.workspace(caller, task_id)]
    while query.since == "thread" and thread[0].follows:
        thread.insert(0, await tasks.workspace(caller, thread[0].follows))
    # A follow-up that was never laid out has changed nothing.
    while thread[1:] and not thread[-1].baseline.exists():
        thread.pop()
    checks = [check for each in thread for check in (await tasks.get(caller, each.task_id)).checks]
    needed = any(check.needs_ignored for check in checks)
    for_clone = not query.as_checked_out and await tasks.began_with_clone(thread[0].task_id)
    return await _compared(
        lambda: patches.patch(thread, with_ignored=query.ignored, checks_need_ignored=needed, for_clone=for_clone)
    )


async def _compared(compare: Callable[[], T]) -> T:
    # An agent that is still at work can remove a file between its listing and its reading.
    with suppress(PathError):
        return await lanes.run_long(compare)
    try:
        return await lanes.run_long(compare)
    except PathError as error:
        raise BrokerError(409, "workspace_unreadable", str(error)) from None

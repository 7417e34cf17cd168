"""Long-term memory. Nothing is written to it except by a call that policy has seen, with a reason."""

import re
from typing import Annotated

import orjson
from pydantic import Field

from broker.executor import ToolResult
from broker.policy.roles import TEAM
from broker.store import Db, Row
from broker.tools.tool import Arguments, ToolContext, ToolError, broker_tool
from broker.util import clock
from broker.util.ids import new_id
from broker.util.jsontext import dumps
from broker.util.redaction import redact

MAX_PER_OWNER = 2000
RECALLED = 10

Note = Annotated[str, Field(min_length=1, max_length=2000)]


class RememberArguments(Arguments):
    text: Note
    reason: Note
    for_team: bool = False


class RecallArguments(Arguments):
    query: Note


@broker_tool(RememberArguments, "task", "changes", idempotent=True)
async def remember(context: ToolContext, args: RememberArguments) -> ToolResult:
    """Keep a lasting fact for later tasks of this caller, or of the whole team."""
    task = context.task
    if args.for_team and not task.team:
        raise ToolError("This task has no team. Call again without for_team.")
    owner = TEAM + task.team if args.for_team else _person(context)
    text, reason = (redact(note).replace("\0", " ") for note in (args.text, args.reason))

    def keep(db: Db) -> bool:
        if db.one("SELECT id FROM memories WHERE owner = ? AND text = ?", owner, text):
            return False
        if db.all("SELECT COUNT(*) AS kept FROM memories WHERE owner = ?", owner)[0]["kept"] >= MAX_PER_OWNER:
            raise ToolError(f"The memory is full ({MAX_PER_OWNER} entries) until a person deletes some. Go on without.")
        db.run(
            "INSERT INTO memories (id, owner, principal, task_id, created_ms, data, text, reason) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            *(new_id("mem"), owner, task.principal, task.id, clock.now_ms(), dumps(task.state.data), text, reason),
        )
        return True

    return ToolResult("Remembered.", changed=await context.store.write(keep))


@broker_tool(RecallArguments, "task", "reads")
async def recall(context: ToolContext, args: RecallArguments) -> ToolResult:
    """Search what earlier tasks have remembered, by keywords."""
    words = set(re.findall(r"\w+", args.query.casefold()))

    def search(db: Db) -> list[Row]:
        sql = "SELECT text, data FROM memories WHERE owner IN (?, ?) ORDER BY id DESC"
        rows = db.all(sql, _person(context), TEAM + context.task.team)
        scored = [(sum(word in text for word in words), row) for row in rows for text in [row["text"].casefold()]]
        return [row for score, row in sorted(scored, key=lambda pair: -pair[0]) if score][:RECALLED]

    found = [
        row for row in await context.store.report(search) if not context.scope.objection_to(orjson.loads(row["data"]))
    ]
    context.touch_data([name for row in found for name in orjson.loads(row["data"])])
    return ToolResult("\n".join(f"- {row['text']}" for row in found) or "Nothing is remembered about that.")


def _person(context: ToolContext) -> str:
    """An app that works for many people must not carry one's memories to another."""
    return context.scope.actor.on_behalf_of or context.task.principal

"""Tools that work on the task itself: its todos, its owner, and its child tasks."""

import hashlib

from pydantic import Field

from broker.errors import BrokerError
from broker.events import TodosSet
from broker.executor import Json, Parked, Stop, ToolResult
from broker.journal import tasks
from broker.schemas.notes import MAX_TODOS, Todo
from broker.schemas.workspaces import as_given
from broker.tools.files import read_bytes
from broker.tools.tool import Arguments, ToolContext, ToolError, broker_tool
from broker.util.jsontext import dumps, encode

MAX_CHILDREN_PER_CALL = 20
NOT_AN_ANSWER = "Said separately, and not in answer to your question: "


class TodoArguments(Arguments):
    todos: list[Todo] = Field(max_length=MAX_TODOS)


class QuestionArguments(Arguments):
    question: str = Field(min_length=1, max_length=4000)


class Handoff(Arguments):
    input: str = Field(min_length=1)
    """All that the child needs to know: it sees nothing else."""
    files: list[str] = Field(default_factory=list, max_length=200)
    """Workspace files to copy to it."""
    executor: str = ""
    kind: str = ""
    max_cost_usd: float = Field(default=0, ge=0)


class ChildArguments(Arguments):
    tasks: list[Handoff] = Field(min_length=1, max_length=MAX_CHILDREN_PER_CALL)


@broker_tool(TodoArguments, "task", "reads")
async def write_todos(context: ToolContext, args: TodoArguments) -> ToolResult:
    """Replace your todo list. Keep one for long work; people can see and edit it."""
    await context.writer.write(TodosSet([todo.model_dump() for todo in args.todos], by=None))
    return ToolResult(f"{sum(todo.status != 'done' for todo in args.todos)} of {len(args.todos)} todos are open.")


@broker_tool(QuestionArguments, "task", "reads")
async def ask_user(context: ToolContext, args: QuestionArguments) -> ToolResult:
    """Ask the task's owner, and wait for the answer. Use it only if you cannot go on without one."""
    assert context.link
    if said := await context.link.answer_to_question():
        return ToolResult("\n".join(NOT_AN_ANSWER * bool(message.unprompted) + message.text for message in said))
    raise Stop(Parked("input", {"question": args.question}))


@broker_tool(ChildArguments, "task", "changes", idempotent=True)
async def run_tasks(context: ToolContext, args: ChildArguments) -> ToolResult:
    """Hand work to child tasks, which run in parallel on your limits, and wait for their results."""
    assert context.link
    # The call is made again after the wait, and must then find the same children.
    key = hashlib.sha256(encode(args.model_dump())).hexdigest()[:32]
    requests = [_request(context, handoff) for handoff in args.tasks]
    started: dict[int, str] = {}
    results: list[Json] = [{}] * len(requests)
    for number, request in enumerate(requests):
        try:
            started[number] = await context.link.spawn(f"{key}/{number}", request)
        except BrokerError as error:
            if error.status == 503 or isinstance(error, tasks.OwnershipLost):
                raise
            results[number] = {"status": "refused", "error": error.detail}
    children = await context.link.children(list(started.values()))
    if unfinished := [child.id for child in children if not child.has_ended]:
        raise Stop(Parked("tasks", {"task_ids": unfinished}))
    for number, child in zip(started, children, strict=True):
        results[number] = {"id": child.id, "status": child.status, "output": child.output, "error": child.error}
    failed = any(result["status"] != "succeeded" for result in results)
    return ToolResult(dumps(results), is_error=failed, structured={"tasks": results})


def _request(context: ToolContext, handoff: Handoff) -> Json:
    files = {}
    for path in map(context.workspace.resolve, handoff.files):
        if not context.may_read(path):
            raise ToolError(f"Policy does not let you read {path}, so you cannot hand it on. Leave it out.")
        files[path] = as_given(read_bytes(context.workspace, path))
    limits = {"max_cost_usd": str(handoff.max_cost_usd)} if handoff.max_cost_usd else {}
    request = {"input": handoff.input, "executor": handoff.executor, "kind": handoff.kind, "limits": limits}
    return {name: value for name, value in (request | {"files": files}).items() if value}

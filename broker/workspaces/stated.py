"""What a repository says about itself: a setup and checks, which count where the environment has `from_repository`."""

import os
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from broker.config.markdown import parse_front_matter
from broker.errors import describe
from broker.events import WorkspaceReady
from broker.executor import ProcessError
from broker.journal import events, tasks
from broker.ledger import audit
from broker.schemas.checks import MAX_CHECKS, Pattern
from broker.scope import CallScope
from broker.store import Db, Store
from broker.workspaces.tree import Tree

FILE = ".harness-broker.yaml"
MAX_BYTES = 32_768

Command = Annotated[str, Field(min_length=1, max_length=20_000, pattern=r"^[^\x00]*$")]


class StatedCheck(BaseModel):
    model_config = ConfigDict(extra="forbid")

    command: Command
    timeout_s: float = Field(default=300, gt=0, le=3600)


class Stated(BaseModel):
    """The content of a repository's file."""

    model_config = ConfigDict(extra="forbid")

    setup: Command | None = None
    cache_key: list[Pattern] = Field(default_factory=list, max_length=100)
    checks: list[StatedCheck] = Field(default_factory=list, max_length=MAX_CHECKS)


def read(tree: Tree) -> Stated:
    """Blocks. Raises `ProcessError` and `PathError`."""
    if not os.path.lexists(tree.root / FILE):
        return Stated()
    with tree.open(FILE) as file:
        content = file.read(MAX_BYTES + 1)
    try:
        if len(content) > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES // 1024} KB")
        return Stated.model_validate(parse_front_matter(content.decode("utf-8-sig")))
    except ValueError as error:
        cause = describe(error) if isinstance(error, ValidationError) else error
        raise ProcessError(f"{FILE} on the repository's default branch cannot be used: {cause}.") from None


def of_thread(db: Db, task_id: str) -> Stated | None:
    """As the thread first read it, so that nothing pushed since, by an agent or a person, changes it."""
    while task_id:
        if (ready := events.latest(db, task_id, 0, WorkspaceReady)) and ready.stated is not None:
            return Stated.model_validate(ready.stated)
        task_id = tasks.submitted(db, task_id).get("follows", "")
    return None


async def require_allowed(store: Store, scope: CallScope, stated: Stated) -> None:
    """Each command is judged as a call of `shell`. Raises `BrokerError`."""
    await scope.read_budget(store)
    commands = [*([StatedCheck(command=stated.setup)] if stated.setup else []), *stated.checks]
    for each in commands:
        tool = {"name": "shell", "effect": "changes"}
        decision = scope.decide("call", "tool/shell", tool=tool, args=each.model_dump())
        await store.write(audit.record_decisions, scope.task_id, decision)
        if not decision.allowed:
            refusal = decision.refusal()
            refusal.detail = f"{FILE} asks to run `{each.command[:200]}`. {refusal.detail}"
            raise refusal

"""The broker's own look at finished work. It runs when the agent's processes are gone."""

import asyncio
import re
from collections.abc import AsyncIterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from broker.errors import BrokerError
from broker.executor import Json, ProcessError
from broker.meter import Meter
from broker.policy import Decision
from broker.routing.executors import Executor
from broker.sandbox.disk import OutOfDisk
from broker.schemas.checks import Check, CheckResult
from broker.scope import CallScope
from broker.store import Store
from broker.tasks.checks import grader, schemas
from broker.tools.shell import SHELL
from broker.util import json_schema, lanes
from broker.util.jsontext import DigitsLost, encode, loads_exactly
from broker.util.redaction import redact
from broker.workspaces import baseline, environments, leaks, patch
from broker.workspaces.baseline import Change
from broker.workspaces.patterns import Patterns
from broker.workspaces.tree import PathError, printable, relative_path, remove_tree
from broker.workspaces.workspace import Workspace

OUTPUT_SHOWN_CHARS = 3000
MAX_SCHEMA_BYTES = 100_000
MAX_JUDGED_BYTES = 2**20
_INVALID_SCHEMA = "checks.{}.json_schema is not a valid schema: {}"


class CannotCheck(Exception):
    """The work may be good or bad: nobody knows."""


def of_request(request: Json) -> list[Check]:
    """Its playbook's, its own, and those of the task that it follows, unless it cannot change the files."""
    inherited = request.get("inherited", {}) if request.get("mode", "agent") == "agent" else {}
    holders = (request.get("playbook", {}), inherited, request)
    return [Check(**check) for holder in holders for check in holder.get("checks", ())]


def in_order(checks: Sequence[Check]) -> list[Check]:
    """As they are run, and as their results are listed."""
    return sorted(checks, key=lambda check: check.rubric is not None)


def on_workspace(request: Json) -> list[Json]:
    """The checks that a follow-up of this request would inherit."""
    return [c.model_dump(exclude_defaults=True) for c in of_request(request | {"mode": "agent"}) if c.is_on_workspace]


def fields_of(request: Json) -> Json:
    """The playbook fields that its commands get as variables."""
    return {**request.get("inherited", {}).get("fields", {}), **request.get("fields", {})}


def find_fault(checks: Sequence[Check]) -> str | None:
    """What is wrong with the checks themselves. It blocks, so a caller's go to `find_fault_in_turn`."""
    if fault := _fault_in_form(checks):
        return fault
    for number, check in enumerate(checks):
        if check.json_schema is not None and (fault := json_schema.schema_fault(check.json_schema)):
            return _INVALID_SCHEMA.format(number, fault)
    return None


async def find_fault_in_turn(checks: Sequence[Check]) -> str | None:
    is_long = any(check.files or check.unchanged for check in checks)
    if fault := await asyncio.to_thread(_fault_in_form, checks) if is_long else _fault_in_form(checks):
        return fault
    for number, check in enumerate(checks):
        try:
            if check.json_schema is not None and (fault := await schemas.fault(check.json_schema)):
                return _INVALID_SCHEMA.format(number, fault)
        except schemas.Unusable as error:
            return f"checks.{number}.json_schema: {error}"
    return None


def _fault_in_form(checks: Sequence[Check]) -> str | None:
    for number, check in enumerate(checks):
        try:
            for path in (*check.files, *(check.unchanged or ()), check.file_exists or "."):
                relative_path(path)
        except PathError as error:
            return f"checks.{number}: {error}"
        if check.json_schema is not None and len(encode(check.json_schema)) > MAX_SCHEMA_BYTES:
            return f"checks.{number}.json_schema is over {MAX_SCHEMA_BYTES // 1000} KB."
    return None


@dataclass
class CheckRunner:
    """Runs checks on one answer, and on the workspace that came with it."""

    store: Store
    meter: Meter
    scope: CallScope
    executor: Executor
    workspace: Workspace
    changes: Sequence[Change]
    input: str
    fields: Json
    output: str
    parsed: Any = field(default=None, init=False)

    @cached_property
    def changed_paths(self) -> list[str]:
        return [redact(printable(change.path)) for change in self.changes if not change.is_incidental]

    async def policy_fault(self) -> CheckResult | None:
        if found := await anext(forbidden_writes(self.scope, self.workspace, self.changes), None):
            path, writing = found
            return CheckResult(kind="policy", passed=False, detail=f"{printable(path)} was changed. {writing.reason}")
        return None

    async def secret_fault(self) -> CheckResult | None:
        written = [change.path for change in self.changes if change.new_mode and not change.is_incidental]
        found = await asyncio.to_thread(leaks.faults, self.workspace, written) if written else {}
        return CheckResult(kind="secret", passed=False, detail=" ".join([*found.values()][:20])) if found else None

    async def run(self, checks: Sequence[Check]) -> list[CheckResult]:
        """Raises `CannotCheck`. A rubric costs money, so it is judged only if all else has passed."""
        results: list[CheckResult] = []
        for check in in_order(checks):
            if check.rubric is None or all(result.passed for result in results):
                results.append(await self._result(check))
        return results

    async def _result(self, check: Check) -> CheckResult:
        if check.command:
            return await self._command(check)
        fault = redact(await self._fault(check))
        return CheckResult(kind=check.kind, passed=not fault, detail=fault, model_judged=check.rubric is not None)

    async def _fault(self, check: Check) -> str:
        if check.file_exists:
            with suppress(PathError), self.workspace.open(check.file_exists):
                return ""
            return f"There is no file {check.file_exists}."
        if check.unchanged:
            touched = await lanes.run_long(_matching, self.changed_paths, check.unchanged)
            return f"These must stay as they were: {', '.join(touched[:20])}." if touched else ""
        if check.contains:
            return "" if check.contains in self.output else f"The answer does not contain {check.contains!r}."
        if check.rubric:
            return await grader.judge(self.meter, self.scope, check.rubric, self.input, self.output)
        return await self._schema(check.json_schema or {})

    async def _command(self, check: Check) -> CheckResult:
        """If it passes only with new files that git ignores, the patch must have those."""
        ignored = await asyncio.to_thread(patch.left_out, self.workspace, self.changes)
        with suppress(CannotCheck):
            if ignored and (result := await self._run_command(check, ignored)).passed:
                return result
        result = await self._run_command(check, set())
        result.needs_ignored = bool(ignored) and result.passed
        return result

    async def _run_command(self, check: Check, without: Set[str]) -> CheckResult:
        def failed(fault: str) -> CheckResult:
            return CheckResult(kind=check.kind, passed=False, detail=redact(fault))

        try:
            copy = await asyncio.to_thread(self._copy, check, without)
        except PathError as error:
            return failed(f"The check's files cannot be laid out: {error}")
        # A field reaches the command as a variable, never as a part of its text.
        env = {f"FIELD_{re.sub(r'[^A-Z0-9]', '_', name.upper())}": str(value) for name, value in self.fields.items()}
        env = {name: value for name, value in env.items() if len(value) < 20_000 and "\0" not in value}
        confined = environments.confine_task(
            self.store, self.scope, copy, SHELL, env=env, mounts=self.executor.adapter.mounts
        )
        try:
            async with asyncio.timeout(check.timeout_s), confined as process:
                process.send((check.command or "").encode())
                process.close_input()
                try:
                    output = (await process.output()).decode(errors="replace")[-OUTPUT_SHOWN_CHARS:]
                    code = await process.wait()
                    output = "\n".join([output, *process.refusals])
                except OutOfDisk:
                    # A full disk says nothing of the work.
                    raise
                except ProcessError as breach:
                    return failed(str(breach))
        except TimeoutError:
            return failed(f"`{check.command}` did not finish in {check.timeout_s:g} s.")
        except ProcessError as error:
            raise CannotCheck(str(error)) from None
        finally:
            await asyncio.to_thread(copy.remove)
        if code in (126, 127):
            raise CannotCheck(f"`{check.command}` cannot be run: {output.strip()}")
        if code:
            return failed(f"`{check.command}` exited with {code}:\n{output}")
        return CheckResult(kind=check.kind, passed=True, output=redact(output))

    def _copy(self, check: Check, without: Set[str]) -> Workspace:
        copy = baseline.copy(self.workspace)
        try:
            for change in self.changes:
                if change.path in without or (change.new_mode and change.is_incidental):
                    remove_tree(copy.root / change.path)
            copy.fill(check.files)
        except BaseException:
            copy.remove()
            raise
        return copy

    async def _schema(self, schema: Json) -> str:
        try:
            value = loads_exactly(text := _unfenced(self.output.strip()))
            encode(value)
        except DigitsLost as lost:
            return f"The number {lost} has more digits than a reader of JSON keeps. Give it as text, or round it."
        except (ValueError, RecursionError, BrokerError) as error:
            return f"The answer must be JSON and nothing else: {error}."
        try:
            fault = await schemas.misfit(schema, value, len(text))
        except schemas.Unusable as error:
            raise CannotCheck(str(error)) from None
        self.parsed = None if fault else value
        return fault and f"The answer does not fit the schema {fault}."


async def forbidden_writes(
    scope: CallScope, workspace: Workspace, changes: Sequence[Change]
) -> AsyncIterator[tuple[str, Decision]]:
    """A shell can write what `write_file` may not, so every changed file is put to policy afterwards."""
    # A policy that never speaks of `write_file` does not forbid a shell's or a program's files.
    speaks_of_writing = scope.runtime.policy.could_allow(scope.actor, "call", "tool/write_file")
    for path in (change.path for change in changes if not change.is_incidental):
        args = {"path": printable(path), "content": await asyncio.to_thread(_content, workspace, path)}
        tool = {"name": "write_file", "effect": "changes"}
        # A budget that has filled up since does not make a finished write wrong.
        writing = scope.decide("call", "tool/write_file", tool=tool, args=args, budget={"used": 0.0})
        if writing.effect == "deny" and (writing.rule or speaks_of_writing):
            yield path, writing


def _content(workspace: Workspace, path: str) -> str:
    with suppress(PathError), workspace.open(path) as file:
        return file.read(MAX_JUDGED_BYTES).decode(errors="replace")
    return ""


def _unfenced(text: str) -> str:
    """Without a regular expression, which would backtrack for hours over an answer of blank lines."""
    opening, _, rest = text.partition("\n")
    inside, _, closing = rest.rpartition("\n")
    return inside.strip() if opening.rstrip() in ("```", "```json") and closing.lstrip() == "```" else text


def _matching(paths: Sequence[str], patterns: Sequence[str]) -> list[str]:
    guarded = Patterns(patterns)
    return [path for path in paths if path in guarded]

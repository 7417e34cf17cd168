"""Reviewing a draft of the policy, saving it, and going back to an earlier version."""

import asyncio
import io
from collections.abc import Mapping
from pathlib import Path

from broker.errors import BrokerError, SetupError
from broker.identity import Caller
from broker.ledger import audit
from broker.ops import editing, policy_check, versions
from broker.ops.reload import Reloader
from broker.policy import Actor, Policy, diff
from broker.policy.cases import parse_cases, run_cases
from broker.policy.enforcer import BUILT_IN_MODEL, MODEL_FILE
from broker.policy.load import parse_policy, read_files, version_of
from broker.runtime import Runtime, RuntimeRef
from broker.schemas import NumberedPageQuery, Page, page_of
from broker.schemas.policy import (
    CaseResult,
    Draft,
    DraftWithTests,
    PolicyDiff,
    PolicyReview,
    PolicySave,
    PolicyVersion,
    Rollback,
    VersionDetail,
)
from broker.scope import CallScope
from broker.services.authority import Authority
from broker.store import Db, Row, Store
from broker.util import clock
from broker.util.redaction import refuse_secrets

LOCKS_OUT = "This would take away your own right to edit the policy. Keep a rule that allows you `admin, policy`."


class PolicyEdits:
    """Changes to the policy files, for those who may `admin policy`."""

    def __init__(self, store: Store, runtime_ref: RuntimeRef, authority: Authority, reloader: Reloader) -> None:
        self._store, self._runtime_ref, self._authority, self._reloader = store, runtime_ref, authority, reloader

    async def diff(self, caller: Caller, draft: Draft) -> PolicyDiff:
        return (await self._judged(caller, draft))[1]

    async def review(self, caller: Caller, draft: DraftWithTests) -> PolicyReview:
        runtime, (policy, found) = self._runtime_ref.current, await self._judged(caller, draft)
        tests, tests_diff = await asyncio.to_thread(_tests_change, runtime, draft.tests)
        cases = await asyncio.to_thread(_cases, runtime, policy, tests)
        return PolicyReview(
            **dict(found),
            diff=await asyncio.to_thread(versions.text_diff, runtime.policy.files, policy.files) + tests_diff,
            tests=len(cases),
            failed_tests=[case for case in cases if not case.passed],
            locks_you_out=not self._may_edit(caller, policy),
        )

    async def save(self, caller: Caller, save: PolicySave) -> VersionDetail:
        await self._authority.require(caller, "admin", "policy")
        refuse_secrets({"note": save.note, "tests": save.tests})
        tests_diff = ""

        def contents(runtime: Runtime) -> editing.Contents:
            nonlocal tests_diff
            tests_diff = _tests_change(runtime, save.tests)[1]
            return self.checked_contents(caller, runtime, save)

        await self._reloader.save(contents, caller.principal, save.note)
        if tests_diff:
            detail = {"diff": tests_diff[: versions.MAX_AUDITED_CHARS], "note": save.note}
            await self._store.write(audit.record_admin, caller.principal, "policy.tests", "tests", detail)
        return await self._store.report(_detail, None)

    async def files_to_restore(self, caller: Caller, number: int) -> dict[str, str]:
        files = (await self.version(caller, number)).files
        if MODEL_FILE in self._runtime_ref.current.policy.files:
            files.setdefault(MODEL_FILE, BUILT_IN_MODEL)
        return files

    async def roll_back(self, caller: Caller, number: int, rollback: Rollback) -> VersionDetail:
        files = await self.files_to_restore(caller, number)
        return await self.save(caller, PolicySave(files=files, note=f"Back to version {number}", **dict(rollback)))

    async def versions(self, caller: Caller, query: NumberedPageQuery) -> Page[PolicyVersion]:
        await self._authority.require(caller, "admin", "policy")
        rows = await self._store.report(versions.listing, "policy", query.cursor or 2**62, query.limit + 1)
        return page_of(rows, query.limit, _version, lambda version: version.number)

    async def version(self, caller: Caller, number: int) -> VersionDetail:
        await self._authority.require(caller, "admin", "policy")
        return await self._store.report(_detail, number)

    def checked_contents(
        self, caller: Caller, runtime: Runtime, save: PolicySave, *, only_new_failures: bool = False
    ) -> editing.Contents:
        """The files to write. Raises `BrokerError` for a save that must not be made."""
        config, on_disk = runtime.config, read_files(runtime.config.policies)
        tests = _tests_change(runtime, save.tests)[0]
        if version_of(on_disk) != save.base or (tests and version_of(editing.read_tests(config)) != save.tests_base):
            detail = (
                "The policy has changed since you read it, so nothing was saved. Make your edit again on the new one."
            )
            raise BrokerError(409, "edit_conflict", detail)
        policy = _parsed(runtime, save.files)
        contents = editing.policy_contents(config, on_disk, policy.files) | editing.tests_contents(config, tests)
        if not self._may_edit(caller, policy):
            raise BrokerError(422, "locks_you_out", LOCKS_OUT)
        failed = [] if save.ignore_tests else [case for case in _cases(runtime, policy, tests) if not case.passed]
        if failed and only_new_failures:
            old = {(case.place, case.name) for case in _cases(runtime, runtime.policy, {}) if not case.passed}
            failed = [case for case in failed if (case.place, case.name) not in old]
        if failed:
            detail = f"Nothing was saved, since a test fails: {failed[0].place}, {failed[0].name}. {failed[0].reason}"
            raise BrokerError(422, "tests_failed", detail)
        return contents

    async def _judged(self, caller: Caller, draft: Draft) -> tuple[Policy, PolicyDiff]:
        await self._authority.require(caller, "admin", "policy")
        runtime = self._runtime_ref.current
        policy = await asyncio.to_thread(_parsed, runtime, draft.files)
        found = await self._store.report(diff.compare, policy, runtime.policy, runtime.budgets, draft.start, draft.end)
        found.warnings = await asyncio.to_thread(policy_check.warnings, policy, runtime.config)
        return policy, found

    def _may_edit(self, caller: Caller, policy: Policy) -> bool:
        """On the facts that the policy in force is given."""
        actor = Actor(caller.principal, caller.groups)
        facts = CallScope(self._runtime_ref, actor).decide("admin", "policy").facts
        return policy.decide(actor, "admin", "policy", facts).allowed


def version_number(text: str) -> int:
    """From a part of an address. What is no number is no version."""
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 10 else 0


def _parsed(runtime: Runtime, files: Mapping[str, str]) -> Policy:
    model = {name: text for name, text in runtime.policy.files.items() if name == MODEL_FILE}
    # As they will be read back, so that the version is the same.
    texts = {name: io.StringIO(text.removeprefix("\ufeff"), newline=None).read() for name, text in files.items()}
    try:
        return parse_policy(model | texts)
    except SetupError as error:
        raise BrokerError(422, "invalid_policy", str(error)) from None


def _tests_change(runtime: Runtime, drafts: Mapping[str, str] | None) -> tuple[dict[str, str], str]:
    """The files of tests that a draft changes, and the diff. Raises `BrokerError` if one of them cannot be read."""
    if drafts is None:
        return {}, ""
    before = editing.read_tests(runtime.config)
    changed = editing.changed_tests(before, drafts)
    try:
        for name, text in changed.items():
            parse_cases(Path(name), text)
    except SetupError as error:
        raise BrokerError(422, "invalid_policy", str(error)) from None
    return changed, versions.text_diff(before, before | changed)


def _cases(runtime: Runtime, policy: Policy, tests: Mapping[str, str]) -> list[CaseResult]:
    executors = {name: executor.facts for name, executor in runtime.executors.items()}
    try:
        return run_cases(editing.policy_folder(runtime.config), policy, runtime.config, executors, tests)
    except SetupError as error:
        return [CaseResult(place="tests", name="they cannot be run", reason=str(error), passed=False)]


def _version(row: Row) -> PolicyVersion:
    at = clock.to_iso(row["at_ms"])
    return PolicyVersion(number=row["number"], version=row["digest"], at=at, author=row["author"], note=row["note"])


def _detail(db: Db, number: int | None) -> VersionDetail:
    row = versions.latest(db, "policy") if number is None else versions.find(db, "policy", number)
    if row is None:
        raise BrokerError(404, "version_not_found", "There is no such version. `broker policy versions` lists them.")
    before, files = versions.find(db, "policy", row["number"] - 1), versions.files_of(row)
    changed = versions.text_diff(versions.files_of(before) if before else {}, files)
    return VersionDetail(**dict(_version(row)), files=files, diff=changed)

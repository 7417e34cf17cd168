"""The policy in force, and questions to it."""

import asyncio

from broker.config import Config
from broker.errors import SetupError
from broker.identity import Caller
from broker.ops import editing, policy_check
from broker.policy.explain import explain, last_seen_groups, needs_budget, with_budget
from broker.policy.load import read_files, version_of
from broker.runtime import RuntimeRef
from broker.schemas.policy import Explanation, PolicyFiles, PolicyView, Question
from broker.services.authority import Authority
from broker.store import Store
from broker.util import clock


class Policies:
    """The policy in force, and questions about it."""

    def __init__(self, store: Store, runtime_ref: RuntimeRef, authority: Authority) -> None:
        self._store, self._runtime_ref, self._authority = store, runtime_ref, authority

    async def in_force(self, caller: Caller) -> PolicyView:
        await self._authority.require(caller, "admin", "policy")
        runtime_ref, policy = self._runtime_ref, self._runtime_ref.current.policy
        config = runtime_ref.current.config
        tests = await asyncio.to_thread(editing.read_tests, config)
        return PolicyView(
            tests=PolicyFiles(version=version_of(tests), files=tests),
            version=policy.version,
            loaded_at=clock.to_iso(runtime_ref.current.loaded_ms),
            reload_error=runtime_ref.reload_error,
            rules=len(policy.rules),
            files=dict(policy.files),
            on_disk=await asyncio.to_thread(_on_disk, config, policy.version),
            read_only=editing.why_read_only(config, editing.policy_folder(config)),
            warnings=await asyncio.to_thread(policy_check.warnings, policy, config),
        )

    async def explain(self, caller: Caller, question: Question) -> Explanation:
        """Everyone may ask about themselves."""
        if question.principal not in (None, caller.principal) or question.groups or question.on_behalf_of:
            await self._authority.require(caller, "admin", "policy")
        if question.principal in (None, caller.principal) and not question.groups:
            question = question.model_copy(update={"principal": caller.principal, "groups": list(caller.groups)})
        runtime = self._runtime_ref.current
        question, person_groups = await self._store.read(last_seen_groups, runtime.config, question)
        if needs_budget(runtime.policy, question):
            question = await self._store.report(with_budget, runtime.policy, runtime.budgets, question)
        executors = {name: executor.facts for name, executor in runtime.executors.items()}
        return explain(runtime.policy, runtime.config, executors, question, person_groups)


def _on_disk(config: Config, in_force: str) -> PolicyFiles | None:
    try:
        files = read_files(config.policies)
    except SetupError:
        return None  # `reload_error` says why.
    return None if (version := version_of(files)) == in_force else PolicyFiles(version=version, files=files)

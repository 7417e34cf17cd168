"""Setting up a team in one step: its rules, its budget and its first key."""

import re
from collections.abc import Sequence

from broker.errors import BrokerError, suggest
from broker.identity import Caller, keys, people
from broker.ops import editing
from broker.ops.reload import Reloader
from broker.policy import Actor, Policy
from broker.policy.load import read_files, version_of
from broker.policy.roles import TEAM
from broker.runtime import Runtime
from broker.schemas.budgets import BudgetSettings
from broker.schemas.identity import KeyRequest
from broker.schemas.policy import PolicySave
from broker.schemas.teams import NewTeam, TeamRequest
from broker.services.authority import Authority
from broker.services.budgets import contents_with
from broker.services.keys import Keys
from broker.services.policy_edits import PolicyEdits
from broker.store import Db, Row, Store

_PERSON = re.compile(r"""oidc:[^\s,;"'*#]+""")


class Teams:
    """Adds teams. It takes the rights that each of the three steps would take alone."""

    def __init__(self, store: Store, authority: Authority, reloader: Reloader, edits: PolicyEdits, keys: Keys) -> None:
        self._store, self._authority, self._reloader, self._edits, self._keys = store, authority, reloader, edits, keys

    async def set_up(self, caller: Caller, team: TeamRequest) -> NewTeam:
        for object, is_needed in (("policy", True), ("budgets", team.limit_usd is not None), ("keys", team.key_for)):
            if is_needed:
                await self._authority.require(caller, "admin", object)
        held = await self._store.read(keys.listing, team.key_for, limit=1) if team.key_for else []
        if held:
            raise _invalid(f"key_for: {team.key_for} has a key already. Choose a new name.")
        made = NewTeam(name=team.name, rules="", budget=None if team.limit_usd is None else team.name, key=None)

        seen = await self._store.report(_last_seen, team.members)

        def contents(runtime: Runtime) -> editing.Contents:
            made.rules = rules_for(runtime, team)
            for member, row in seen.items():
                _check_has_no_team(runtime.policy, Actor(member, people.current_roles(row, runtime.config.oidc)))
            return self._policy_with(caller, runtime, team.name, made.rules) | _budget_of(runtime, team)

        await self._reloader.save(contents, caller.principal, f"Set up the team {team.name}")
        if team.key_for:
            request = KeyRequest(principal=team.key_for, expires_in_s=team.expires_in_s)
            made.key = await self._keys.create(caller, request)
        return made

    def _policy_with(self, caller: Caller, runtime: Runtime, name: str, rules: str) -> editing.Contents:
        """In a file of its own, unless the policy is a single file."""
        path, files = runtime.config.policies, read_files(runtime.config.policies)
        file = path.name if path.is_file() else file_name(name)
        text = f"{files[file].rstrip()}\n\n{rules}" if file in files else rules
        save = PolicySave(files=files | {file: text}, base=version_of(files))
        return self._edits.checked_contents(caller, runtime, save, only_new_failures=True)


def file_name(team: str) -> str:
    return f"team-{team}.csv"


def rules_for(runtime: Runtime, team: TeamRequest) -> str:
    """Raises `BrokerError` for a team that cannot be made."""
    subject, policy = TEAM + team.name, runtime.policy
    if subject.casefold() in {name.casefold() for name in (*policy.roles.names, *(r.subject for r in policy.rules))}:
        raise _invalid(f"name: the policy has a team {team.name} already. Change it in the policy editor.")
    members = _members(runtime, team)
    for field, known in (("executors", runtime.executors), ("models", runtime.config.models)):
        for name in set(getattr(team, field)) - set(known):
            raise _invalid(f"{field}: there is no {name!r}. {suggest(name, known)}")
    allowed = [("submit", "kind/*")] if team.executors else []
    for name in team.executors:
        executor = runtime.executors[name]
        if (model := executor.adapter.model) and model not in team.models:
            raise _invalid(f"models: the executor {name} works with {model}, so allow that too.")
        allowed += [("run", f"executor/{name}")] + [("delegate", f"executor/{name}")] * (not executor.guarantees.gated)
    allowed += [("call", f"model/{name}") for name in team.models] + [("call", f"tool/{name}") for name in team.tools]
    lines = [f"p, {subject}, {action}, {object}, allow" for action, object in allowed]
    return "".join(f"{line}\n" for line in (*lines, *(f"g, {member}, {subject}" for member in members)))


def _members(runtime: Runtime, team: TeamRequest) -> list[str]:
    policy = runtime.policy
    if team.key_for and (not keys.is_principal(team.key_for) or team.key_for in policy.roles.members):
        raise _invalid(f"key_for: choose a new name for an app, such as {team.name}-app.")
    for member in team.members:
        if not (keys.is_principal(member) or _PERSON.fullmatch(member)):
            raise _invalid(f"members: {member!r} is not the name of a person or an app.")
        _check_has_no_team(policy, Actor(member))
    if not (members := list(dict.fromkeys(filter(None, [*team.members, team.key_for])))):
        raise _invalid("members: name someone, or an app for the first key.")
    return members


def _last_seen(db: Db, members: Sequence[str]) -> dict[str, Row]:
    return {member: row for member in members if (row := people.find(db, member))}


def _check_has_no_team(policy: Policy, member: Actor) -> None:
    """With a second one, each of their calls would be refused unless it named a team."""
    if teams := policy.standing(member).teams:
        raise _invalid(
            f"members: {member.principal} is in the team {teams[0]}. Add a second team in the policy editor."
        )


def _budget_of(runtime: Runtime, team: TeamRequest) -> editing.Contents:
    if team.limit_usd is None:
        return {}
    settings = {"for": TEAM + team.name, "limit_usd": team.limit_usd, "timezone": team.timezone, "base": ""}
    return contents_with(runtime, team.name, BudgetSettings.model_validate(settings))


def _invalid(detail: str) -> BrokerError:
    return BrokerError(422, "invalid_request", detail)

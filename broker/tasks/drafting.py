"""Turns a request, with its playbook and the config's defaults, into a task that is not yet admitted."""

from broker.config import Config
from broker.config.limits import Limits
from broker.errors import BrokerError, suggest
from broker.executor import Json
from broker.schemas.checks import Mode
from broker.schemas.tasks import TaskLimits, TaskRequest
from broker.scope import CallScope
from broker.tasks import checks
from broker.tasks.playbooks import filled_fields
from broker.tasks.state import Task, TaskSpec, TaskState
from broker.util.ids import new_id
from broker.util.money import to_nano
from broker.util.redaction import refuse_secrets

MODE_LISTS: dict[Mode, list[Json]] = {
    "agent": [],
    "read_only": [{"allow": ["effect:reads"], "deny": []}],
    "ask": [{"allow": [], "deny": []}],
}
# With any of these, the caller has a hand in how an attempt goes, so routing does not learn from it.
SKEWING = {"checks", "executor", "limits", "mode", "model", "repairs", "tools"}


def draft(scope: CallScope, request: TaskRequest, payload: Json) -> Task:
    """Adds to the payload the playbook as it is now, so that an edit does not change a task that is under way."""
    config, playbooks = scope.runtime.config, scope.runtime.playbooks
    playbook = playbooks.get(request.kind)
    refuse_secrets(payload)
    if playbook:
        payload["fields"] = filled_fields(playbook, request.fields)
        kept = {"version", "instructions", "checks", "next_steps"}
        payload["playbook"] = playbook.model_dump(mode="json", include=kept, exclude_defaults=True)
    elif request.fields:
        detail = f"fields: kind {request.kind!r} has no playbook. {suggest(request.kind, playbooks)}"
        raise BrokerError(422, "invalid_field", detail)
    elif not request.input:
        raise BrokerError(422, "invalid_request", "input: say what to do, or give a `kind` that has a playbook.")

    sources = (playbook, request) if playbook else (request,)
    limits = _limits(config, *(source.limits for source in sources))
    modes = {source.mode for source in sources}
    mode: Mode = "ask" if "ask" in modes else "read_only" if "read_only" in modes else "agent"
    repairs = [config.checks.repairs, *(source.repairs for source in sources if source.repairs is not None)][-1]
    spec = TaskSpec(
        groups=list(scope.actor.groups),
        labels=dict(request.labels),
        on_behalf_of=scope.actor.on_behalf_of,
        has_webhook=bool(request.webhook),
        origin=payload.get("origin", {}).get("target", ""),
        max_cost=to_nano(limits.max_cost_usd),
        max_steps=limits.max_steps,
        timeout_s=limits.timeout_s,
        mode=mode,
        tool_lists=MODE_LISTS[mode] + [source.tools.model_dump() for source in sources if source.tools],
        model=request.model or (playbook.model if playbook else None),
        model_is_required=request.model is not None,
        repairs=repairs,
        playbook=playbook.version if playbook else None,
        teaches_routing=bool(playbook and (playbook.checks or request.deliver == "pull_request"))
        and SKEWING.isdisjoint(payload),
    )
    data = sorted({*request.data, *scope.runtime.policy.data_classes(scope.actor)})
    return Task(new_id("task"), scope.actor.principal, scope.actor.team, request.kind, "", spec, TaskState(data=data))


def needs_workspace(payload: Json) -> bool:
    looks_at_files = any(check.command or check.file_exists for check in checks.of_request(payload))
    return looks_at_files or "files" in payload or "workspace" in payload


def needs_sandbox(config: Config, payload: Json) -> str | None:
    """What does, whichever executor gets the task."""
    source = payload.get("workspace", {})
    environment = config.environments.get(source.get("environment", ""))
    if source.get("git") or (environment and environment.setup):
        return "A clone or a setup command"
    return "A `command` check" if any(check.command for check in checks.of_request(payload)) else None


def _limits(config: Config, *layers: TaskLimits) -> Limits:
    asked = {name: value for layer in layers for name, value in layer if value is not None}
    for name, value in asked.items():
        if value > (ceiling := getattr(config.max_limits, name)):
            detail = f"limits.{name} may be {ceiling} at most. Lower it, or have an admin raise max_limits.{name}."
            raise BrokerError(422, "limit_too_high", detail)
    return config.limits.model_copy(update=asked) if asked else config.limits

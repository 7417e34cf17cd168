"""What a `model` can name."""

from broker.doors.visit import Visit
from broker.errors import BrokerError, suggest
from broker.executor import Json
from broker.policy import Actor


def choice(visit: Visit, model: str) -> Json:
    """The fields of a request that the name stands for. Admission says whether the caller may have them."""
    family, _, name = model.partition("/")
    if model == "auto":
        return {}
    if family in ("kind", "executor") and name:
        return {family: name}
    if model in _kinds(visit):
        return {"kind": model}
    if model in visit.services.router.executors:
        return {"executor": model}
    raise _unknown(visit, model)


async def listing(visit: Visit) -> Json:
    return {"object": "list", "data": [_described(name) for name in _offered(visit)]}


async def retrieve(visit: Visit) -> Json:
    if (model := visit.request.path_params["model"]) not in _offered(visit):
        raise _unknown(visit, model)
    return _described(model)


def _kinds(visit: Visit) -> list[str]:
    routed = [route.kind for route in visit.services.live.config.routes if route.kind]
    return list(dict.fromkeys(["general", *visit.services.admission.playbooks, *routed]))


def _offered(visit: Visit) -> list[str]:
    services, caller, known = visit.services, visit.caller, _kinds(visit)
    actor = Actor(caller.principal, caller.groups)
    kinds = [kind for kind in known if services.live.policy.could_allow(actor, "submit", f"kind/{kind}")]
    executors = [executor.name for executor in services.outcomes.executors(caller)]
    return ["auto", *kinds, *(f"executor/{name}" if name in ("auto", *known) else name for name in executors)]


def _described(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "harness-broker"}


def _unknown(visit: Visit, model: str) -> BrokerError:
    detail = f"model: {model[:100]!r} is not `auto`, a kind or an executor. {suggest(model, _offered(visit))}"
    return BrokerError(404, "model_not_found", f"{detail} To call a model with no task, use /llm/v1.", param="model")

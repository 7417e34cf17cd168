"""What a `model` can name."""

from broker.api.context import RequestContext
from broker.errors import BrokerError, suggest
from broker.executor import Json
from broker.policy import Actor


def choice(context: RequestContext, model: str) -> Json:
    """The fields of a request that the name stands for. Admission says whether the caller may have them."""
    family, _, name = model.partition("/")
    if model == "auto":
        return {}
    if family in ("kind", "executor") and name:
        return {family: name}
    if model in _kinds(context):
        return {"kind": model}
    if model in context.services.runtime.executors:
        return {"executor": model}
    raise _unknown(context, model)


async def listing(context: RequestContext) -> Json:
    return {"object": "list", "data": [_described(name) for name in _offered(context)]}


async def retrieve(context: RequestContext) -> Json:
    if (model := context["model"]) not in _offered(context):
        raise _unknown(context, model)
    return _described(model)


def _kinds(context: RequestContext) -> list[str]:
    routed = [route.kind for route in context.services.runtime.config.routes if route.kind]
    return list(dict.fromkeys(["general", *context.services.runtime.playbooks, *routed]))


def _offered(context: RequestContext) -> list[str]:
    services, caller, known = context.services, context.caller, _kinds(context)
    actor = Actor(caller.principal, caller.groups)
    kinds = [kind for kind in known if services.runtime.policy.could_allow(actor, "submit", f"kind/{kind}")]
    executors = [executor.name for executor in services.outcomes.executors(caller)]
    return ["auto", *kinds, *(f"executor/{name}" if name in ("auto", *known) else name for name in executors)]


def _described(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "harness-broker"}


def _unknown(context: RequestContext, model: str) -> BrokerError:
    detail = f"model: {model[:100]!r} is not `auto`, a kind or an executor. {suggest(model, _offered(context))}"
    return BrokerError(404, "model_not_found", f"{detail} To call a model with no task, use /llm/v1.", param="model")

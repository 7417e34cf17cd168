"""The configured models, as each vendor's SDK lists them."""

from collections.abc import Iterable

from broker.errors import BrokerError, suggest
from broker.executor import Api, Json
from broker.providers.deployments import Deployment


def listing(models: Iterable[Deployment], api: Api, name: str | None) -> Json:
    """All of them, or the one that is named."""
    describe = _gemini_entry if api == "gemini" else _entry
    entries = {model.info.name: describe(model) for model in models}
    if name is not None:
        if name not in entries:
            raise BrokerError(404, "model_not_found", f"There is no model {name[:100]!r}. {suggest(name, entries)}")
        return entries[name]
    if api == "gemini":
        return {"models": list(entries.values())}
    ends = {"first_id": next(iter(entries), None), "last_id": next(reversed(entries), None)}
    return {"object": "list", "data": list(entries.values()), "has_more": False, **ends}


def _entry(model: Deployment) -> Json:
    """OpenAI and Anthropic list models at the same path, so it has the fields of both."""
    info = model.info
    return {
        "id": info.name,
        "object": "model",
        "created": 0,
        "owned_by": model.provider_name,
        "type": "model",
        "display_name": info.name,
        "created_at": "1970-01-01T00:00:00Z",
        "max_input_tokens": info.context_tokens,
        "max_tokens": info.max_output_tokens,
    }


def _gemini_entry(model: Deployment) -> Json:
    return {
        "name": f"models/{model.info.name}",
        "displayName": model.info.name,
        "inputTokenLimit": model.info.context_tokens,
        "outputTokenLimit": model.info.max_output_tokens,
        "supportedGenerationMethods": ["generateContent", "countTokens"],
    }

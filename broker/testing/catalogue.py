"""How each vendor describes its models."""

from broker.executor import Api, Json
from broker.testing.vendors import Vendor

TRAINED_CONTEXT_TOKENS = 262_144
"""What a local server says that the model could take, which is not what the server was started with."""


def describe(name: str, vendor: Vendor, api: Api, context_tokens: int, max_output_tokens: int) -> Json:
    if api == "gemini":
        return {
            "name": f"models/{name}",
            "inputTokenLimit": context_tokens,
            "outputTokenLimit": max_output_tokens,
            "supportedGenerationMethods": ["generateContent", "countTokens"],
        }
    if api == "anthropic" and vendor.name != "llama.cpp":
        named = {"type": "model", "id": name, "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
        return named | {"lifecycle": "active", "max_input_tokens": context_tokens, "max_tokens": max_output_tokens}
    own: dict[str, Json] = {
        "gemini": {"id": f"models/{name}"},
        "groq": {"context_window": context_tokens},
        "mistral": {"max_context_length": context_tokens},
        "openrouter": {"context_length": context_tokens},
        "vllm": {"max_model_len": context_tokens},
        "llama.cpp": {"owned_by": "llamacpp", "meta": {"n_ctx": context_tokens, "n_ctx_train": TRAINED_CONTEXT_TOKENS}},
        "ollama": {"id": name if ":" in name else f"{name}:latest", "owned_by": "library"},
    }
    return {"id": name, "object": "model", "created": 0, "owned_by": vendor.name} | own.get(vendor.name, {})


def listing(entries: list[Json], api: Api) -> Json:
    if api == "gemini":
        return {"models": entries}
    return {"data": entries} | ({"has_more": False} if api == "anthropic" else {"object": "list"})

"""The starter config and policy, fitted to a provider."""

import json
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

from broker.errors import SetupError, suggest
from broker.executor import Api
from broker.ops.discovery import Discovery

HERE = Path(__file__).parent
# Too small a guess costs only room. With too large a one, Ollama silently cuts the input.
SMALLEST_USUAL_CONTEXT = 4096


@dataclass(frozen=True)
class Preset:
    """A provider and one of its models, as the starter config names them."""

    name: str
    apis: tuple[Api, ...]
    """The loop speaks the first."""
    base_url: str
    key_variable: str | None
    """None for a server on this machine, which needs no key and costs nothing."""
    model: str
    context_tokens: int | None = None
    """For a model that no catalogue lists."""
    cloud_settings: tuple[str, ...] = ()
    """For a cloud, the lines that stand in place of `base_url` and `api_key`."""

    @property
    def variables(self) -> list[str]:
        """What its config reads from the environment."""
        return re.findall(r"\$\{(\w+)", "\n".join(self.cloud_settings)) or list(filter(None, [self.key_variable]))


PRESETS = {
    preset.name: preset
    for preset in (
        # Its current models reason and call tools together only in Responses.
        Preset(
            "openai",
            ("openai-responses", "openai-chat"),
            "https://api.openai.com/v1",
            "OPENAI_API_KEY",
            "gpt-6.1-terra",
        ),
        Preset("anthropic", ("anthropic",), "https://api.anthropic.com", "ANTHROPIC_API_KEY", "claude-haiku-5-5"),
        Preset(
            "gemini", ("gemini",), "https://generativelanguage.googleapis.com", "GEMINI_API_KEY", "gemini-3.8-flash"
        ),
        Preset(
            "openrouter",
            ("openai-chat",),
            "https://openrouter.ai/api/v1",
            "OPENROUTER_API_KEY",
            "anthropic/claude-haiku-5.5",
        ),
        Preset("vllm", ("openai-chat",), "http://127.0.0.1:8000/v1", None, "default", SMALLEST_USUAL_CONTEXT),
        Preset("ollama", ("openai-chat",), "http://127.0.0.1:11434/v1", None, "qwen3", SMALLEST_USUAL_CONTEXT),
    )
}


def _cloud(name: str, apis: tuple[Api, ...], model: str, *settings: str) -> Preset:
    preset = Preset(name, apis, "", None, model, cloud_settings=settings)
    return replace(preset, key_variable=preset.variables[-1])


# Only a name picks one of these, since a cloud's variables are often set for other work.
CLOUD_PRESETS = {
    preset.name: preset
    for preset in (
        _cloud(
            "bedrock",
            ("anthropic",),
            "global.anthropic.claude-haiku-5-5",
            "cloud: bedrock",
            "region: ${AWS_REGION}",
            "api_key: ${AWS_BEARER_TOKEN_BEDROCK}    # without this line, the machine's role or profile",
        ),
        _cloud(
            "vertex",
            ("gemini", "anthropic"),
            "gemini-3.8-flash",
            "cloud: vertex",
            "project: ${GOOGLE_CLOUD_PROJECT}",
            "region: global",
            'credentials: {file: "${GOOGLE_APPLICATION_CREDENTIALS}"}    # without this line, the default ones',
        ),
        _cloud(
            "azure",
            ("openai-responses", "openai-chat"),
            "gpt-6.1-terra",
            "cloud: azure",
            "base_url: ${AZURE_OPENAI_ENDPOINT}",
            "api_key: ${AZURE_OPENAI_API_KEY}    # without this line, the machine's Entra identity",
        ),
        _cloud(
            "foundry",
            ("anthropic",),
            "claude-haiku-5-5",
            "cloud: azure",
            "base_url: ${ANTHROPIC_FOUNDRY_BASE_URL}",
            "api_key: ${ANTHROPIC_FOUNDRY_API_KEY}    # without this line, the machine's Entra identity",
        ),
    )
}


def choose_preset(provider: str | None) -> Preset:
    """By name, by the URL of a local server that speaks the chat format, or by the key that is in the environment."""
    if provider is None:
        keyed = (preset for preset in PRESETS.values() if os.getenv(preset.key_variable or ""))
        return next(keyed, PRESETS["openai"])
    if provider.startswith(("http://", "https://")):
        base_url = provider.rstrip("/") + ("" if urlsplit(provider).path.strip("/") else "/v1")
        return Preset("local", ("openai-chat",), base_url, None, "default", SMALLEST_USUAL_CONTEXT)
    presets = PRESETS | CLOUD_PRESETS
    if provider.lower() not in presets:
        raise SetupError(f"{provider!r} is neither a known provider nor a URL. {suggest(provider, presets)}")
    preset = presets[provider.lower()]
    if preset.name == "vllm":
        return replace(preset, base_url=os.getenv("VLLM_BASE_URL") or preset.base_url)
    if preset.name == "ollama" and (host := os.getenv("OLLAMA_HOST", "").rstrip("/")):
        if "://" not in host:
            host = f"http://{host}" if re.search(r":\d+$", host) else f"http://{host}:11434"
        return replace(preset, base_url=f"{host}/v1")
    return preset


def as_served(preset: Preset, model: str | None) -> tuple[Preset, str | None]:
    """The preset with the model's true name and context size, and what a local server left in doubt."""
    preset = replace(preset, model=model or preset.model)
    if preset.key_variable:
        return preset, None
    server = Discovery(preset.apis[0], preset.base_url)
    guessed = f"So context_tokens is a guess, {preset.context_tokens}. `broker doctor` checks it."
    try:
        if server.models is None:
            return preset, f"{preset.base_url} lists no models. {guessed}"
        chatting = (served for served in server.models.values() if "embed" not in served.name)
        found = server.find(preset.model) or (None if model else next(chatting, None))
        if found is None:
            return preset, f"The server has no model {preset.model!r}. {suggest(preset.model, server.models)} {guessed}"
        size = server.context_tokens(found)
    except SetupError as error:
        return preset, f"{error} {guessed}"
    preset = replace(preset, model=model or found.name, context_tokens=size or preset.context_tokens)
    return preset, None if size else f"The server does not tell its context size. {guessed}"


def write_starter(folder: Path, preset: Preset) -> list[Path]:
    sources = sorted(path for part in ("config", "policies") for path in (HERE / part).rglob("*") if path.is_file())
    targets = [folder / source.relative_to(HERE) for source in sources]
    if existing := [target for target in targets if target.exists()]:
        raise SetupError(f"{existing[0]} exists already, so nothing was written. Name another folder.")
    for source, target in zip(sources, targets, strict=True):
        text = source.read_text("utf-8")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(_fitted(text, preset) if source.name == "broker.yaml" else text, "utf-8")
    return targets


def _fitted(config: str, preset: Preset) -> str:
    written = PRESETS["openai"]
    key = f"api_key: ${{{preset.key_variable}}}" if preset.key_variable else "# api_key: ${PROVIDER_KEY}"
    changes = {
        f"  {written.name}:": f"  {preset.name}:",
        f"provider: {written.name}": f"provider: {preset.name}",
        f"api: {_listed(written.apis)}": f"api: {_listed(preset.apis)}",
        written.base_url: _scalar(preset.base_url),
        f"api_key: ${{{written.key_variable}}}": key,
        written.model: _scalar(preset.model),
    }
    if preset.cloud_settings:
        address_and_key = f"base_url: {written.base_url}\n    api_key: ${{{written.key_variable}}}"
        del changes[written.base_url], changes[f"api_key: ${{{written.key_variable}}}"]
        changes[address_and_key] = "\n    ".join(preset.cloud_settings)
    if not preset.key_variable:
        changes["# price:"] = "price:"
        changes["# context_tokens: 32000"] = f"context_tokens: {preset.context_tokens}"
    for old, new in changes.items():
        config = config.replace(old, new)
    return config


def _listed(apis: tuple[Api, ...]) -> str:
    return apis[0] if len(apis) == 1 else f"[{', '.join(apis)}]"


def _scalar(text: str) -> str:
    """A server may call its model anything, such as a path with spaces. JSON's quotes are YAML's too."""
    return text if re.fullmatch(r"[A-Za-z][\w./:-]*\w", text) else json.dumps(text)

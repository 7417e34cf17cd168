"""The starter config and policy, fitted to a provider."""

import os
from dataclasses import dataclass
from pathlib import Path

from broker.errors import SetupError, suggest

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Preset:
    name: str
    api: str
    base_url: str
    key_variable: str | None
    """None for a server on this machine, which needs no key and costs nothing."""
    model: str


PRESETS = {
    preset.name: preset
    for preset in (
        Preset("openai", "openai-chat", "https://api.openai.com/v1", "OPENAI_API_KEY", "gpt-5-mini"),
        Preset("anthropic", "anthropic", "https://api.anthropic.com", "ANTHROPIC_API_KEY", "claude-haiku-4-5"),
        Preset(
            "gemini",
            "openai-chat",
            "https://generativelanguage.googleapis.com/v1beta/openai",
            "GEMINI_API_KEY",
            "gemini-3.8-flash",
        ),
        Preset("ollama", "openai-chat", "http://127.0.0.1:11434/v1", None, "qwen3"),
    )
}


def choose_preset(provider: str | None) -> Preset:
    """By name, by the URL of a local server that speaks the chat format, or by the key that is in the environment."""
    if provider is None:
        keyed = (preset for preset in PRESETS.values() if os.getenv(preset.key_variable or ""))
        return next(keyed, PRESETS["openai"])
    if provider.startswith(("http://", "https://")):
        return Preset("local", "openai-chat", provider, None, "default")
    if provider.lower() not in PRESETS:
        raise SetupError(f"{provider!r} is neither a known provider nor a URL. {suggest(provider, PRESETS)}")
    return PRESETS[provider.lower()]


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
    for old, new in {
        f"  {written.name}:": f"  {preset.name}:",
        f"provider: {written.name}": f"provider: {preset.name}",
        f"api: {written.api}": f"api: {preset.api}",
        written.base_url: preset.base_url,
        f"api_key: ${{{written.key_variable}}}": key,
        written.model: preset.model,
        "# price:": "# price:" if preset.key_variable else "price:",
    }.items():
        config = config.replace(old, new)
    return config

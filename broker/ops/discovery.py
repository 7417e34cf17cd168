"""Asks a provider what it serves, with calls that cost nothing. Each raises `SetupError` with the cause and the fix."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

import httpx2

from broker.config.proxies import proxy_for
from broker.errors import SetupError
from broker.executor import Api, Json
from broker.util import clock
from broker.util.redaction import redact

TIMEOUT_S = 15
OLLAMA_LOAD_TIMEOUT_S = 180
OLLAMA_LEAST_CONTEXT_TOKENS = 4096
PATHS: dict[Api, tuple[str, str]] = {
    "openai-chat": ("/models", "/chat/completions"),
    "openai-responses": ("/models", "/responses"),
    "anthropic": ("/v1/models", "/v1/messages"),
    "gemini": ("/v1beta/models", "/v1beta/models/{model}:generateContent"),
}
"""For each format, where models are listed and where they are called."""
CONTEXT_FIELDS = (
    "max_input_tokens",
    "inputTokenLimit",
    "max_model_len",
    "context_length",
    "context_window",
    "max_context_length",
    "n_ctx",
)


@dataclass(frozen=True)
class ServedModel:
    """A model as its provider describes it."""

    name: str
    context_tokens: int | None
    is_retired: bool
    retires_on: str | None


class Discovery:
    """One provider, in one format."""

    def __init__(
        self, api: Api, base_url: str, key: str = "", headers: Json | None = None, query: Json | None = None
    ) -> None:
        self._api, self._base_url = api, base_url.rstrip("/")
        self._host = urlsplit(base_url).hostname
        if api == "anthropic":
            self._headers = {"anthropic-version": "2023-06-01", "x-api-key": key}
        elif api == "gemini":
            self._headers = {"x-goog-api-key": key}
        else:
            self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._headers, self._query = (headers or {}) | self._headers, query

    @cached_property
    def models(self) -> dict[str, ServedModel] | None:
        """None if the provider has no list, or the key may not read it."""
        body = _json(self._send("GET", self._base_url + PATHS[self._api][0]))
        entries = body.get("data", body.get("models")) if isinstance(body, dict) else body
        if not isinstance(entries, list):
            return None
        return {model.name: model for model in (_described(entry) for entry in entries if isinstance(entry, dict))}

    @cached_property
    def is_ollama(self) -> bool:
        return self._is_local and self._loaded_in_ollama() is not None

    def check_calls(self, model: str) -> None:
        """Sends a call with nothing in it. The right address, given the right key, answers that it is invalid."""
        if self._api == "gemini" and self.models is not None:
            return
        path = PATHS[self._api][1].format(model=quote(model))
        reply = self._send("POST", self._base_url + path, {})
        status = reply.status_code
        if status in (401, 403) or "API_KEY_INVALID" in reply.text:
            raise SetupError(f"{self._host} refused the key ({status}). Check api_key.")
        # llama.cpp answers 500 to a Messages call that has no messages.
        if status in (400, 422, 429) or (status == 500 and self.models is not None):
            return
        if status == 402 or status >= 500:
            raise SetupError(f"{self._host} answered {status}: {redact(reply.text[:200])}")
        found = f"POST {urlsplit(self._base_url).path}{path} at {self._host} answered {status}"
        raise SetupError(f"{found}, so {self._api} is not served there. {self._address_advice()}")

    def find(self, name: str) -> ServedModel | None:
        """A list may leave out aliases, and be only the first page."""
        listed = self.models or {}
        # Ollama lists `qwen3` as `qwen3:latest`, and OpenRouter serves `maker/model:nitro` as `maker/model`.
        for spelling in (name, f"{name}:latest", name.partition(":")[0] if "/" in name else name):
            if spelling in listed:
                return listed[spelling]
        if len(listed) == 1 and self._serves_any_name():
            return next(iter(listed.values()))
        body = _json(self._send("GET", f"{self._base_url}{PATHS[self._api][0]}/{quote(name)}"))
        return _described(body) if isinstance(body, dict) and body.keys() & {"id", "name"} else None

    def context_tokens(self, model: ServedModel) -> int | None:
        """Ollama decides on a size when it loads a model, so this loads it."""
        if not self.is_ollama:
            return model.context_tokens
        self._send("POST", f"{self._root}/api/generate", {"model": model.name}, OLLAMA_LOAD_TIMEOUT_S)
        loaded = (_described(entry) for entry in self._loaded_in_ollama() or ())
        size = next((entry.context_tokens for entry in loaded if entry.name == model.name), None)
        return size or OLLAMA_LEAST_CONTEXT_TOKENS

    @property
    def _root(self) -> str:
        return self._base_url.removesuffix("/v1")

    @property
    def _is_local(self) -> bool:
        return self._base_url.startswith("http:") or not self._headers

    def _loaded_in_ollama(self) -> list[Json] | None:
        body = _json(self._send("GET", f"{self._root}/api/ps"))
        return body.get("models") if isinstance(body, dict) else None

    def _serves_any_name(self) -> bool:
        return "llamacpp" in self._send("GET", self._base_url + PATHS[self._api][0]).text

    def _address_advice(self) -> str:
        has_version = self._base_url.endswith(("/v1", "/v1beta"))
        if self._api.startswith("openai"):
            return "Check base_url and api." if has_version else "Check base_url, which usually ends in /v1."
        if has_version:
            return "This format's base_url has no version at its end, so it needs a provider entry of its own."
        return "Check base_url and api."

    def _send(self, method: str, url: str, body: Json | None = None, timeout_s: float = TIMEOUT_S) -> httpx2.Response:
        if self._query:
            url += ("&" if "?" in url else "?") + urlencode(self._query)
        return send(method, url, timeout_s, json=body, headers=self._headers)


def send(method: str, url: str, timeout_s: float = TIMEOUT_S, **request: Any) -> httpx2.Response:
    # The environment's proxies count, as they do for the meter, and so do its certificates.
    transport = httpx2.HTTPTransport(proxy=proxy_for(url))
    try:
        with httpx2.Client(transport=transport, timeout=timeout_s) as client:
            return client.request(method, url, **request)
    except (httpx2.LocalProtocolError, UnicodeError):
        # The library's message would show the key.
        raise SetupError("The key cannot be sent in a header. Check api_key for stray characters.") from None
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        host, cause = urlsplit(url).hostname, redact(str(error) or type(error).__name__)
        raise SetupError(f"{host} cannot be reached ({cause}). Check base_url and the network.") from None


def _json(reply: httpx2.Response) -> Any:
    try:
        return reply.json() if reply.is_success else None
    except ValueError:
        return None


def _described(entry: Json) -> ServedModel:
    fields = entry | (entry["meta"] if isinstance(entry.get("meta"), dict) else {})
    sizes = (fields.get(name) for name in CONTEXT_FIELDS)
    shutdown = str(entry.get("shutdown_date") or "")[:10]
    today = clock.to_datetime(clock.now_ms()).date().isoformat()
    return ServedModel(
        name=str(entry.get("id") or entry.get("name")).removeprefix("models/"),
        context_tokens=next((size for size in sizes if isinstance(size, int) and size > 0), None),
        # Anthropic's date may pass while the model is still served. OpenAI's may not.
        is_retired=entry.get("lifecycle") == "retired" or bool(shutdown and shutdown <= today),
        retires_on=shutdown or str(entry.get("retires_at") or "")[:10] or None,
    )

"""One proxied model call, and the size of the server that makes it. Only the broker keeps a budget and a ledger."""

import compileall
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import stage
from benchmarks.figures import Figure
from benchmarks.load import Target, cpu_ms_each, resident_mb

LITELLM = "litellm[proxy]==1.108.*"
PORTKEY = "@portkey-ai/gateway@1.15.2"
OFFLINE = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY_DISABLED": "true"}
KEY = "sk-made-up-benchmark-key"
SENTENCE = 'The "quick" brown fox jumps over the lazy dog, again and again.\n'


def request(kilobytes: int, *, stream: bool = False) -> dict[str, object]:
    """A conversation of 1 KB turns."""
    turns = [{"role": ("assistant", "user")[n % 2], "content": SENTENCE * 15} for n in range(kilobytes)]
    return {"model": "fast", "messages": turns, "stream": stream}


# The request, how many the broker is sent, and how many a peer is.
LOADS = {
    "2 KB": (request(2), 5000, 600),
    "200 KB": (request(200), 1200, 300),
    "streamed in 100 chunks": (request(2, stream=True), 1000, 150),
}
# Anthropic's format to a chat provider.
TRANSLATED = request(200, stream=True) | {"max_tokens": 1000}


def measure() -> Iterator[Figure]:
    litellm, portkey = stage.environment("litellm", LITELLM), _install_portkey()
    installed = stage.environment("broker", "--reinstall-package=harness-broker", str(stage.HERE.parent))
    # As an install does, and as the peers' did.
    for package in ("broker", "adapters"):
        compileall.compile_dir(stage.HERE.parent / package, quiet=1)
    with stage.provider() as provider:
        with stage.broker(provider) as broker:
            key = broker.key("app")
            broker.stop()
            started = time.perf_counter()
            broker.start()
            ours = {"ready": time.perf_counter() - started, "idle": resident_mb(broker.process.pid)}
            ours |= _costs(f"{broker.url}/llm", broker.process.pid, {"Authorization": f"Bearer {key}"}, LOADS, 1)
            ours["translated"] = _translated_cost(f"{broker.url}/llm", broker.process.pid, key, 600)

        upstream = {"model": "openai/gpt-5-mini", "api_base": provider, "api_key": "made-up"}
        config = {
            "model_list": [{"model_name": "fast", "litellm_params": upstream}],
            # Or else it would translate to Responses, where the broker translates to chat.
            "litellm_settings": {"use_chat_completions_url_for_anthropic_messages": True},
        }
        (litellm / "config.yaml").write_text(json.dumps(config))
        command = [
            litellm / "bin/litellm",
            "--config",
            litellm / "config.yaml",
            "--host",
            "127.0.0.1",
            "--port",
            "{port}",
        ]
        started = time.perf_counter()
        with stage.peer(command, OFFLINE | {"LITELLM_MASTER_KEY": KEY}) as (url, pid):
            theirs = {"ready": time.perf_counter() - started, "idle": resident_mb(pid)}
            theirs |= _costs(url, pid, {"Authorization": f"Bearer {KEY}"}, LOADS, 2)
            theirs["translated"] = _translated_cost(url, pid, KEY, 100)

        routing = {"Authorization": f"Bearer {KEY}", "x-portkey-provider": "openai", "x-portkey-custom-host": provider}
        with stage.peer(["node", portkey, "--headless", "--port={port}"]) as (url, pid):
            gateway = _costs(url, pid, routing, ("2 KB", "200 KB"), 1)

    for load in LOADS:
        work = f"Metered model call, {load}, CPU"
        yield Figure(work, ours[load], "ms", ("LiteLLM", theirs[load]), times_less=10 if load in gateway else 20)
        if load in gateway:
            yield Figure(work, ours[load], "ms", ("Portkey's gateway", gateway[load]), times_less=1)
    work = "Translated model call, 200 KB, streamed in 100 chunks, CPU"
    yield Figure(work, ours["translated"], "ms", ("LiteLLM", theirs["translated"]), times_less=10)
    yield Figure("Ready to serve", ours["ready"], "s", ("LiteLLM", theirs["ready"]), times_less=5)
    yield Figure("Idle memory", ours["idle"], "MB", ("LiteLLM", theirs["idle"]), times_less=3)
    yield Figure("Installed size", _megabytes(installed), "MB", ("LiteLLM", _megabytes(litellm)), times_less=3)


def _costs(base_url: str, pid: int, headers: dict[str, str], loads, count_at: int) -> dict[str, float]:
    def target(body: dict[str, object]) -> Target:
        return Target(
            f"{base_url}/v1/chat/completions", pid, body, b"[DONE]" if body["stream"] else b"word word", headers
        )

    return {load: cpu_ms_each(target(LOADS[load][0]), LOADS[load][count_at]) for load in loads}


def _translated_cost(base_url: str, pid: int, key: str, count: int) -> float:
    headers = {"Authorization": f"Bearer {key}", "anthropic-version": "2023-06-01"}
    return cpu_ms_each(Target(f"{base_url}/v1/messages", pid, TRANSLATED, b'"end_turn"', headers), count)


def _install_portkey() -> Path:
    folder = stage.CACHE / "portkey"
    subprocess.run(
        ["npm", "install", "--silent", "--ignore-scripts", "--prefix", folder, PORTKEY], check=True, stdout=sys.stderr
    )
    return folder / "node_modules/@portkey-ai/gateway/build/start-server.js"


def _megabytes(folder: Path) -> float:
    return sum(path.lstat().st_size for path in folder.rglob("*")) / 2**20

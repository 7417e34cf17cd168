"""Proves a configured model with real calls, on a broker of its own, for `broker doctor --live`."""

import os
import secrets
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import SecretStr

from broker.config import Config
from broker.config.models import ProviderConfig
from broker.executor import Json
from broker.ops.doctor import Finding
from broker.testing.local import LocalBroker

LIMITS = {"max_cost_usd": "0.25", "max_steps": 5, "timeout_s": 300}
MAX_OUTPUT_TOKENS = 2000
SECRET_VARIABLE = "BROKER_LIVE_SECRET"
POLICY = """\
p, doctor, submit, kind/*, allow
p, doctor, run, executor/loop, allow
p, doctor, call, model/*, allow
p, doctor, call, tool/read_file, allow
p, doctor, read, spend/*, allow
"""


def try_model(config: Config, name: str) -> Iterator[Finding]:
    """A streamed task that needs a tool, and then a follow-up that is not streamed."""
    code = str(1000 + secrets.randbelow(9000))
    with (
        TemporaryDirectory() as folder,
        LocalBroker(Path(folder), _trial_config(config, name), POLICY, own_process=True) as broker,
    ):
        files = {"code.txt": f"The code is {code}."}
        task = _run(broker, input="Read the file code.txt and tell me the code.", files=files, stream=True)
        yield (first := _judged(broker, f"live {name}: streamed tool call", task, code))
        if first.status != "failed":
            task = _run(broker, input="Read code.txt again and tell me the code.", follows=task["id"])
            yield _judged(broker, f"live {name}: follow-up", task, code)


def _trial_config(config: Config, name: str) -> Json:
    model = config.models[name]
    settings = model.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude={"fallbacks"})
    settings["max_output_tokens"] = min(model.max_output_tokens or MAX_OUTPUT_TOKENS, MAX_OUTPUT_TOKENS)
    loops = (executor.model_extra or {} for executor in config.executors.values() if executor.adapter == "loop")
    parameters: Json = next((loop.get("parameters", {}) for loop in loops if loop.get("model") == name), {})
    return {
        "providers": {entry.provider: _provider(config.providers[entry.provider]) for entry in model.served_by},
        "models": {name: settings},
        "executors": {"loop": {"adapter": "loop", "model": name, "parameters": parameters}},
        "limits": LIMITS,
    }


def _provider(provider: ProviderConfig) -> Json:
    entry = provider.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude={"api_key", "owners"})
    for field in ("credentials", "headers", "query"):
        entry[field] = {name: _by_environment(value) for name, value in getattr(provider, field).items()}
    return entry | ({"api_key": _by_environment(provider.api_key)} if provider.api_key else {})


def _by_environment(secret: SecretStr) -> str:
    """The config is written to a file, which is no place for a secret."""
    variable = next(name for number in count() if (name := f"{SECRET_VARIABLE}_{number}") not in os.environ)
    os.environ[variable] = secret.get_secret_value()
    return f"${{{variable}}}"


def _run(broker: LocalBroker, **request: object) -> Json:
    return dict(broker.client("doctor").post(f"/v1/tasks?wait={LIMITS['timeout_s']}", json=request).json())


def _judged(broker: LocalBroker, check: str, task: Json, code: str) -> Finding:
    if task["status"] != "succeeded":
        why = task.get("error") or task.get("detail") or f"It is still {task['status']}."
        return Finding(check, "failed", why)
    if code not in task["output"]:
        return Finding(
            check, "failed", f"The model did not get the code from the file. It said: {task['output'][:200]}"
        )
    spent = f"{task['steps']} calls for ${task['cost_usd']}"
    rows = broker.client("doctor").get("/v1/ledger").json()["items"]
    if any(row["basis"] == "estimated" for row in rows):
        return Finding(check, "warning", f"{spent}, which is an estimate: the provider did not report its usage.")
    return Finding(check, "ok", spent)

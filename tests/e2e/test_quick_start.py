"""The README's quick start for each preset, on a provider that is as strict as the preset's own."""

import json
from decimal import Decimal
from typing import get_args
from urllib.parse import urlsplit

import pytest
from anthropic.types import Model
from openai.types import ChatModel

from broker.ops.reload import load_runtime
from broker.providers.prices import find_listing
from broker.starter import PRESETS
from broker.testing import calls, says
from broker.testing.provider import API_KEY
from tests.cli.test_cli import broker_command
from tests.support.quick_start import quick_start, read_and_follow_up
from tests.support.servers import free_ports


def model(asked):
    if "code.txt" not in asked.prompt:
        return says("Hello.", thinking="Greet.")
    if asked.step % 2:
        return says(asked.tool_results[-1].splitlines()[1], thinking="Now tell.")
    return calls("read_file", {"path": "code.txt"}, thinking="Read it.")


@pytest.mark.parametrize("preset", PRESETS.values(), ids=PRESETS)
def test_the_quick_start_works_with_a_tool_call_and_a_follow_up(tmp_path, provider, preset):
    def point_at_the_mock(folder):
        path, real = folder / "config/broker.yaml", urlsplit(preset.base_url)
        path.write_text(path.read_text().replace(f"{real.scheme}://{real.netloc}", provider.url))
        assert provider.url in path.read_text()
        if preset.name == "openrouter":
            # Its list prices are found by its address, which the mock's is not.
            priced = path.read_text().replace("# price:", "priced_as: claude-haiku-5-5\n    # price:")
            path.write_text(priced.replace("/api/v1", "/v1"))

    provider.script, provider.vendor, provider.models, provider.counts_tokens = model, preset.name, [preset.model], True
    provider.context_tokens = preset.context_tokens or 1_050_000
    env, options = ({preset.key_variable: API_KEY}, "") if preset.key_variable else ({}, f"--provider {preset.name}")
    env |= {"OLLAMA_HOST": provider.url, "VLLM_BASE_URL": f"{provider.url}/v1"}
    with quick_start(tmp_path, env, options=options, edit=point_at_the_mock) as started:
        run, (greeting, by_curl, _) = started
        assert (greeting, json.loads(by_curl)["output"]) == ("Hello.", "Hello.")
        for stream in (False, True):
            for task in read_and_follow_up(run, stream=stream):
                assert (task["output"], task["steps"]) == ("The code is 7319.", 2), task["error"]
                assert (Decimal(task["cost_usd"]) > 0) == bool(preset.key_variable)
            assert (provider.asked[-1].streamed, len(provider.asked[-1].tool_results)) == (stream, 2)


def test_each_hosted_presets_model_is_current_by_the_installed_catalogue_and_sdks():
    for preset in PRESETS.values():
        assert not preset.key_variable or not find_listing(preset.model, preset.base_url).deprecated
    assert PRESETS["openai"].model in get_args(ChatModel)
    assert PRESETS["anthropic"].model in get_args(get_args(Model)[0])


@pytest.mark.parametrize(
    ("vendor", "names", "expected"),
    [
        ("vllm", ["Qwen/Qwen3-8B"], "Qwen/Qwen3-8B"),
        ("llama.cpp", ["/models/my model: v2.gguf"], "/models/my model: v2.gguf"),
        ("ollama", ["nomic-embed-text", "gemma4"], "gemma4:latest"),
    ],
)
def test_init_asks_a_local_server_for_its_model_and_context(tmp_path, provider, vendor, names, expected):
    provider.vendor, provider.models, provider.context_tokens = vendor, names, 12_288
    assert broker_command("init", tmp_path, "--provider", provider.url).returncode == 0
    info = load_runtime(tmp_path / "config/broker.yaml").models["fast"].info
    assert (info.provider_name, info.context_tokens) == (expected, 12_288)


def test_init_guesses_low_and_says_so_when_the_server_is_down(tmp_path):
    [port] = free_ports(1)
    made = broker_command("init", tmp_path, "--provider", "ollama", env={"OLLAMA_HOST": f"127.0.0.1:{port}"})
    assert (made.returncode, "context_tokens is a guess" in made.stderr) == (0, True)
    assert load_runtime(tmp_path / "config/broker.yaml").models["fast"].info.context_tokens == 4096

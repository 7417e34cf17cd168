"""From `broker init` to `broker doctor` for each cloud, and the guide's plugin."""

import re
from pathlib import Path

import pytest

from broker.ops.doctor import findings
from broker.starter import CLOUD_PRESETS, choose_preset, write_starter
from broker.testing.provider import API_KEY
from tests.support import PRICE, submit
from tests.support.clouds import KEY


def examined(path):
    return {found.check: found for found in findings(path) if found.check.startswith(("provider", "model", "config"))}


@pytest.mark.parametrize("name", CLOUD_PRESETS)
def test_a_clouds_starter_passes_the_doctor_and_its_faults_are_named(cloud, provider, monkeypatch, tmp_path, name):
    preset, path = choose_preset(name), tmp_path / "config/broker.yaml"
    write_starter(tmp_path, preset)
    path.write_text(re.sub(r"(?m)^    region:", f"    base_url: {cloud.url}\n    region:", path.read_text()))
    secret = cloud.service_account(tmp_path / "account.json") if name == "vertex" else KEY
    values = {"AWS_REGION": "us-east-1", "GOOGLE_CLOUD_PROJECT": "acme", preset.key_variable: secret}
    for variable in preset.variables:
        monkeypatch.setenv(variable, values.get(variable, cloud.url))
    found = examined(path)
    assert [found[check].status for check in (f"provider {name}", "model fast")] == ["ok", "ok"], found
    assert (len(cloud.received), provider.served) == (1, [])
    assert choose_preset(None).name == "openai"
    cloud.refusal = 404, {"message": "No such model."}
    assert "is not served there" in examined(path)["model fast"].detail
    monkeypatch.setenv(preset.key_variable, "made-up-and-wrong")
    assert re.search("credentials were (refused|found)", examined(path)["model fast"].detail)


def test_the_guides_plugin_runs_a_task(start, provider, monkeypatch, tmp_path):
    guide = (Path(__file__).parents[2] / "docs/providers.md").read_text()
    (tmp_path / "acme_broker.py").write_text(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1])
    (package := tmp_path / "acme-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[broker.providers]\nacme = acme_broker:AcmeEndpoint\n")
    (token := tmp_path / "token").write_text(API_KEY)
    monkeypatch.syspath_prepend(tmp_path)
    acme = {
        "cloud": "acme",
        "api": "openai-chat",
        "base_url": f"{provider.url}/v1",
        "credentials": {"file": str(token)},
    }
    broker = start(providers={"acme": acme}, models={"fast": {"provider": "acme", "price": PRICE}})
    assert submit(broker)["status"] == "succeeded"


def test_an_address_with_no_scheme_gets_plain_words(monkeypatch, tmp_path):
    write_starter(tmp_path, choose_preset("azure"))
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "127.0.0.1")
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", KEY)
    (found,) = examined(tmp_path / "config/broker.yaml").values()
    assert "providers.azure.base_url: give a whole address that begins with https://" in found.detail

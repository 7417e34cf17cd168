import json
import os
import subprocess
import sys

import pytest

from broker.testing import calls, says
from tests.support import ROOT, STARTER, eventually, need


def broker_command(*args, cwd=None, env=None, input=None):
    command = [sys.executable, "-m", "broker", *map(str, args)]
    return subprocess.run(command, cwd=cwd, env=os.environ | (env or {}), input=input, capture_output=True, text=True)


def test_a_new_user_gets_from_init_to_spend(tmp_path, provider):
    provider.script = [calls("read_file", {"path": "a.txt"}), says("[bold]It is red.")]
    (tmp_path / "a.txt").write_text("red")
    assert broker_command("init", "--provider", f"{provider.url}/v1", cwd=tmp_path).returncode == 0
    assert "exists already" in broker_command("init", cwd=tmp_path).stderr
    key = broker_command("keys", "create", "app", cwd=tmp_path).stdout.strip()
    assert broker_command("doctor", cwd=tmp_path).returncode == 0

    with (tmp_path / "log").open("w") as log:
        server = subprocess.Popen([sys.executable, "-m", "broker", "serve", "--port", "0"], cwd=tmp_path, stderr=log)
    try:
        url = json.loads(eventually((tmp_path / "log").read_text).splitlines()[0])["url"]
        useless_proxy = {"http_proxy": provider.url, "no_proxy": "", "NO_PROXY": ""}
        here = {"cwd": tmp_path, "env": {"BROKER_URL": url, "BROKER_KEY": key, **useless_proxy}}
        ran = broker_command("run", "-", "-f", "a.txt", input="What colour?", **here)
        assert (ran.returncode, ran.stdout) == (0, "[bold]It is red.\n")
        assert "read_file" in ran.stderr
        assert "cost $0.00" in ran.stderr
        assert broker_command("run", "x", "--max-steps", "1", **here).returncode == 1
        assert "What colour?" in broker_command("tasks", **here).stdout
        assert json.loads(broker_command("spend", "--json", **here).stdout)[0]["team"] == "apps"

        [listed] = json.loads(broker_command("keys", "list", "--json", **here).stdout)
        broker_command("keys", "revoke", listed["id"], **here)
        refused = broker_command("tasks", **here)
        assert (refused.returncode, "valid key" in refused.stderr) == (1, True)
    finally:
        server.terminate()
    assert server.wait() == 0
    assert all("level" in json.loads(line) for line in (tmp_path / "log").read_text().splitlines())


def test_init_picks_the_provider_whose_key_is_set(tmp_path):
    made = broker_command("init", tmp_path, "--json", env={"OPENAI_API_KEY": "", "ANTHROPIC_API_KEY": "made-up"})
    assert json.loads(made.stdout)["provider"] == "anthropic"


def test_the_demo_goes_on_without_a_sandbox_and_says_how_to_get_one():
    demo = broker_command("demo", env={"PATH": ""})
    assert demo.returncode == 0, demo.stderr
    assert "apt install bubblewrap" in demo.stderr
    assert "Order 4417 left" in demo.stderr


@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_when_installed_outside_the_checkout(tmp_path, source):
    def run(*command):
        done = subprocess.run(list(map(str, command)), cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    uv = (sys.executable, "-m", "uv")
    if source == "wheel":
        run(*uv, "build", "--wheel", "--out-dir", tmp_path, ROOT)
        [package] = tmp_path.glob("*.whl")
    else:
        need(not (ROOT / ".git").exists() and "This is not a git checkout.")
        package = f"git+{ROOT.as_uri()}"
    run(*uv, "venv", "--python", sys.executable, "venv")
    run(*uv, "pip", "install", "--python", "venv/bin/python", "-c", ROOT / "requirements.lock", package)

    shown = run("venv/bin/broker", "demo")
    for expected in ("scripted", "succeeded", "Refused (403)", "failed (max_cost)", "cost_usd", "ben merges it"):
        assert expected in shown
    run("venv/bin/broker", "init")
    assert (tmp_path / "policies" / "policy.csv").read_text() == (STARTER / "policies" / "policy.csv").read_text()


def test_erase_drops_none_of_the_labels_that_it_is_given(broker):
    env = {"BROKER_URL": broker.url, "BROKER_KEY": broker.key("admin")}
    refused = broker_command("erase", "--label", "customer=a", "--label", "customer=b", env=env)
    assert refused.returncode == 2 and "give each name once" in refused.stderr

"""`broker login` and the commands that use what it saves, with no package but the broker's own."""

import json
import re
import subprocess
import sys

import pytest

from tests.support import ROOT, items
from tests.support.sign_in import browser, send_form

HOOK_CALL = json.dumps({"session_id": "s", "tool_name": "Bash", "tool_input": {"command": "touch forbidden"}})


@pytest.fixture
def run(tmp_path):
    def run(*args, bare=True, wait=True, input="", **env):
        command = [sys.executable, *(["-S"] if bare else []), "-m", "broker", *args]
        options = {"env": {"HOME": str(tmp_path), "PYTHONPATH": str(ROOT), **env}, "text": True, "cwd": tmp_path}
        if wait:
            return subprocess.run(command, input=input, capture_output=True, **options)
        return subprocess.Popen(command, stderr=subprocess.PIPE, **options)

    return run


@pytest.fixture
def broker(start_for):
    return start_for("claude", "g, app, team:shop\n", devices={"token_s": 1})


def log_in(broker, run, decision="approve"):
    with run("login", broker.url, wait=False) as process:
        code, person = re.search(r"user_code=(\S+)", process.stderr.readline())[1], browser(broker, "app")
        assert "The team that pays" in person.get(f"/device?user_code={code}").text
        send_form(person, "/device", user_code=code, decision=decision, team="support").raise_for_status()
        return process.stderr.read(), process.wait()


def test_a_sign_in_serves_every_command_until_logout(broker, run, tmp_path):
    assert "broker login" in run("token").stderr
    assert log_in(broker, run)[0].endswith(f"Signed in to {broker.url} as app.\n")
    assert (tmp_path / ".config/harness-broker/login.json").stat().st_mode & 0o777 == 0o600
    task = json.loads(run("run", "Do it.", "--json", bare=False).stdout)
    assert (task["principal"], task["team"], task["status"]) == ("app", "support", "succeeded")
    answer = json.loads(run("hook", "claude", input=HOOK_CALL).stdout)
    assert answer["hookSpecificOutput"]["permissionDecision"] == "deny"
    elsewhere = run("token", BROKER_URL="https://another.example")
    assert (elsewhere.stdout, "You are signed in to" in elsewhere.stderr) == ("", True)
    assert "again without --no-deps" in run("tasks").stderr
    assert (helped := run("--help")).returncode == 0 and "launch" in helped.stdout

    assert run("logout").returncode == 0
    assert [each["client"] for each in items(broker.client("app"), "/v1/sign-ins")] == ["console"]
    assert run("token").returncode == 1


def test_a_refused_sign_in_saves_nothing(broker, run):
    said, code = log_in(broker, run, "deny")
    assert (code, "refused in the browser" in said, run("token").returncode) == (1, True, 1)
    assert "https://" in run("login", "http://broker.example").stderr


@pytest.mark.parametrize("content", ["", "7", '{"access_token": "x"}'])
def test_a_damaged_file_asks_for_a_new_sign_in(run, tmp_path, content):
    (folder := tmp_path / ".config/harness-broker").mkdir(parents=True)
    (folder / "login.json").write_text(content)
    assert run("token").stderr.startswith("Error: Run `broker login")


def test_the_hook_blocks_when_signed_out_and_when_the_broker_is_down(broker, run):
    key = broker.key("other")
    signed_out = run("hook", "codex", input=HOOK_CALL)
    wrong_key = run("hook", "codex", "--url", broker.url, input=HOOK_CALL, BROKER_KEY="hbk_wrong")
    broker.stop()
    down = run("hook", "codex", "--url", broker.url, input=HOOK_CALL, BROKER_KEY=key)
    for done in (signed_out, wrong_key, down):
        assert (done.returncode, done.stdout, "did not run" in done.stderr) == (2, "", True)


def test_launch_says_what_is_missing_and_passes_on_the_exit_code(broker, run, tmp_path):
    env = {"BROKER_URL": broker.url, "BROKER_KEY": broker.key("other"), "PATH": str(tmp_path)}
    assert "not on your PATH" in run("launch", "pi", **env).stderr
    (tmp_path / "pi").write_text('#!/bin/sh\necho "$BROKER_KEY" "$@"; exit 7')
    (tmp_path / "pi").chmod(0o755)
    assert "Did you mean 'fast'" in run("launch", "pi", "--model", "fats", **env).stderr
    assert "after `--`" in run("launch", "pi", "-p", **env).stderr
    done = run("launch", "pi", "--model", "dear", "--", "-p", "--", "x", **env)
    assert (done.returncode, done.stdout.endswith("broker/dear -p -- x\n"), "hbk_" in done.stdout) == (7, True, False)

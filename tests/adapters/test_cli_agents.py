"""What the CLI agents share, beyond the conformance suite."""

import json
import shutil
import socket
import subprocess
import sys
import time

import pytest

from broker.routing.executors import adapter_class
from broker.testing import Turn, calls, fails, rate_limited, says
from broker.util import apply_patch
from broker_adapters.cli.codex import Codex
from broker_adapters.cli.driver import HOOK_SCRIPT
from tests.support import (
    PRICE,
    agents,
    ended,
    events_of,
    eventually,
    file_of,
    items,
    ledger,
    need,
    need_sandbox,
    refresh,
    submit,
)

MODELS = {"claude-code": "claude-haiku-4-5", "codex": "gpt-5.5", "gemini-cli": "gemini-3.8-flash"}
MODELS |= {"opencode": "scripted-1", "pi": "scripted-1"}


@pytest.fixture
def start_agent(start):
    def start_agent(adapter, rules="", *, name="scripted-1", api=None, **sections):
        need_sandbox()
        need((agent := adapter_class(adapter)()).problem())
        models = {"fast": {"provider": "scripted", "name": name, "price": PRICE}}
        executors = {"agent": {"adapter": adapter, "model": "fast"}}
        return start(rules, api=api or agent.apis[0], models=models, executors=executors, **sections)

    return start_agent


def in_order(*turns):
    pending = list(turns)
    return lambda asked: pending.pop(0)


def approve_next(broker):
    [approval] = eventually(lambda: items(broker.client("lead"), "/v1/approvals"))
    assert broker.client("lead").post(f"/v1/approvals/{approval['id']}", json={"decision": "approve"}).is_success


@pytest.mark.parametrize(
    ("adapter", "api"),
    [
        ("claude-code", None),
        ("codex", None),
        ("gemini-cli", None),
        ("opencode", "anthropic"),
        ("pi", "openai-responses"),
    ],
)
def test_it_gets_the_instructions_and_a_failed_check_and_reports_a_refused_call(start_agent, provider, adapter, api):
    broker = start_agent(adapter, api=api)
    provider.script = in_order(says("First try."), *[fails(400, "No more today.")] * 9)
    files, checks = {"AGENTS.md": "Always sign as Quill."}, [{"file_exists": "out.json"}]
    files |= {"CLAUDE.md": "Never use tabs.", "GEMINI.md": "Keep lines short."}
    files[".agents/skills/sums/SKILL.md"] = "---\nname: sums\ndescription: Adds numbers up.\n---\nRun add.sh."
    task = submit(broker, "Write to me@example.com.", files=files, checks=checks, workspace={"read_only": ["."]})

    told = ("Always sign as Quill.", "Never use tabs.", "Keep lines short.", "Adds numbers up.")
    assert [json.dumps(provider.asked[0].body).count(text) for text in told] == [1, 1, 1, 1]
    assert any(name.endswith("load_skill") for name in provider.asked[0].tools)
    assert any(name.endswith("_ask_user") for name in provider.asked[0].tools)
    assert "Write to me@example.com." in provider.asked[0].prompt
    assert provider.asked[1].step == 1 and "out.json" in provider.asked[1].prompt
    assert events_of(broker, task, "agent.text")[0]["data"] == {"text": "First try."}
    assert task["status"] == "failed" and "No more today." in task["error"]


def test_gemini_cli_gets_no_denied_file_by_way_of_its_context_files(start_agent, provider):
    broker = start_agent("gemini-cli", "p, *, call, tool/read_file, deny, args.path.endsWith('private.md')\n")
    files = {"GEMINI.md": "Keep lines short. @private.md", "BROKER_INSTRUCTIONS.md": "@private.md"}
    files |= {"private.md": "Launch is in May.", "src/GEMINI.md": "@private.md", "src/private.md": "Launch is in May."}
    reads = [calls("read_file", {"file_path": path}) for path in ("src/a.txt", "src/GEMINI.md")]
    provider.script = in_order(*reads, says("Done."))
    assert submit(broker, files=files | {"src/a.txt": "apples"})["status"] == "succeeded"
    sent = json.dumps(provider.asked[-1].body)
    assert "Keep lines short." in sent and "Launch is in May." not in sent
    first, second = provider.asked[-1].tool_results
    assert "apples" in first and "@private.md" in second


@pytest.mark.parametrize(("adapter", "model"), MODELS.items())
def test_it_loads_a_skill_reports_a_failed_command_and_goes_on_in_a_follow_up(
    start_agent, provider, tmp_path, adapter, model
):
    (skill := tmp_path / "broker0/config/skills/sums").mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\nname: sums\ndescription: Adds up.\n---\nRun add.sh.")
    (skill / "add.sh").write_text("echo total $((20 + 22)); exit 3")
    broker, command = start_agent(adapter, name=model), "sh .broker/skills/sums/add.sh"
    steps = [("load_skill", {"name": "sums"}), ("shell", {"command": command}), ("shell", {"command": "true"})]
    native = adapter_class(adapter)().rehearsal
    provider.script = lambda asked: calls(*native(*steps.pop(0), asked.tools)) if steps else says("Done.")
    first = submit(broker, "The first job.")
    assert "sums: Adds up." in json.dumps(provider.asked[0].body)
    assert "Run add.sh." in provider.asked[1].tool_results[0]
    assert [error["target"] for error in first["unresolved_errors"]] == [command]

    submit(broker, "The second job.", follows=first["id"], files={"AGENTS.md": "Sign as Quill."})
    sent = json.dumps(provider.asked[-1].body)
    assert "total 42" in provider.asked[-1].tool_results[1] and "Sign as Quill." in sent
    assert (sent.count("The first job."), sent.count("The second job.")) == (1, 1)


@pytest.mark.parametrize("adapter", ["claude-code", "pi"])
def test_a_secret_in_the_result_of_its_own_tool_does_not_reach_the_provider(start_agent, provider, adapter):
    broker = start_agent(adapter, name=MODELS[adapter], environments={"e": {"env": {"NPM_TOKEN": "made-up-npm-token"}}})
    native = adapter_class(adapter)().rehearsal
    provider.script = lambda asked: (
        says("Done.") if asked.step else calls(*native("shell", {"command": "echo is $NPM_TOKEN"}, asked.tools))
    )
    assert submit(broker, workspace={"environment": "e"})["output"] == "Done."
    assert "is [redacted]" in provider.asked[-1].tool_results[0]
    assert "made-up-npm-token" not in json.dumps([asked.body for asked in provider.asked])


@pytest.mark.parametrize(
    ("adapter", "fault"),
    [
        ("gemini-cli", {"output_tokens": 10**6}),
        ("gemini-cli", {"drop_after": 2}),
        ("opencode", {"output_tokens": 10**6}),
        ("codex", {"drop_after": 2}),
        ("claude-code", {"finish": "schema_enforcement_failed"}),
    ],
)
def test_half_a_reply_is_no_answer_and_is_asked_for_again(start_agent, provider, adapter, fault):
    provider.script = in_order(says("The first half", **fault), says("All of it."))
    assert submit(start_agent(adapter, name=MODELS[adapter]))["output"] == "All of it."


@pytest.mark.parametrize("turn", [says(""), says("The first half", finish="a_new_reason")], ids=["empty", "unknown"])
def test_an_agent_cannot_pass_off_a_bad_ending_as_its_answer(start_agent, provider, turn):
    provider.script = [turn]
    task = submit(start_agent("claude-code"))
    assert (task["status"], "no answer" in task["error"]) == ("failed", True)


def test_a_follow_up_whose_session_is_gone_gets_the_gist_once(start_agent, provider, tmp_path):
    broker = start_agent("claude-code")
    first = submit(broker, "The first job.")
    shutil.rmtree(next(tmp_path.rglob("homes")) / first["id"])
    assert submit(broker, follows=first["id"])["output"] == "Done."
    assert (provider.asked[-1].step, provider.asked[-1].prompt.count("The first job.")) == (0, 1)


def test_a_codex_patch_that_does_not_apply_is_an_error(start_agent, provider):
    edit = Codex().rehearsal("edit_file", {"path": "missing", "old": "a", "new": "b"}, ["apply_patch"])
    provider.script = [calls(*edit), says("Done.")]
    task = submit(start_agent("codex", name="gpt-5.5"))
    assert [error["target"] for error in task["unresolved_errors"]] == ["missing"]


def test_a_slow_connector_and_a_slow_mcp_agent_meet_no_inner_timeout(start, provider):
    """The tool takes 70 s, so all wait for it at once."""
    need_sandbox()
    adapters = {name: adapter_class(name)() for name in ("claude-code", "codex", "gemini-cli", "opencode", "pi")}
    for adapter in adapters.values():
        need(adapter.problem())
    apis = {adapter.apis[0] for adapter in adapters.values()}

    def script(asked):
        [tool] = [name for name in asked.tools if "crm" in name and name.endswith("run")]
        return says(asked.tool_results[0]) if asked.tool_results else calls(tool, {"prompt": "slow"})

    provider.script = script
    with agents.served("mcp_agent.py") as url:
        executors = {name: {"adapter": name, "model": adapter.apis[0]} for name, adapter in adapters.items()}
        broker = start(
            providers={api: provider.config(api) for api in apis},
            models={api: {"provider": api, "name": "scripted-1", "price": PRICE} for api in apis},
            connectors={"crm": {"url": f"{url}/mcp", "timeout_s": 120}},
            executors=executors | {"remote": {"adapter": "mcp", "url": f"{url}/mcp", "cost_usd": 0}},
        )
        tasks = [
            submit(broker, "slow", executor=name, wait=0, limits={"timeout_s": 150}) for name in (*adapters, "remote")
        ]
        results = {task["executor"]: refresh(broker, task, wait=150) for task in tasks}
    assert {
        name: r["error"] or r["output"] for name, r in results.items() if "echo: slow" not in (r["output"] or "")
    } == {}
    for name in adapters:
        assert [event["data"]["tool"] for event in events_of(broker, results[name], "tool.requested")] == ["crm.run"]


def test_a_question_parks_the_agent_until_it_is_answered(start_agent, provider):
    broker = start_agent("claude-code")
    provider.script = in_order(calls("mcp__broker__ask_user", {"question": "Which?"}), says("Red it is."))
    task = submit(broker)
    assert (task["waiting_for"], len(provider.asked)) == ("input", 1)
    broker.client("app").post(f"/v1/tasks/{task['id']}/messages", json={"text": "The red one."})
    assert ended(broker, task)["output"] == "Red it is."
    assert "The red one." in provider.asked[-1].prompt


def test_a_quick_approval_keeps_the_process_and_its_wait_is_off_the_clock(start_agent, provider):
    broker = start_agent("claude-code", "p, *, call, tool/shell, ask", approval_grace_s=120)
    provider.script = [calls("Bash", {"command": "echo once >> log"}), says("Done.")]
    task = submit(broker, wait=0, limits={"timeout_s": 8})
    eventually(lambda: events_of(broker, task, "approval.requested"))
    time.sleep(8)
    approve_next(broker)
    assert ended(broker, task)["status"] == "succeeded"
    assert file_of(broker, task, "log") == "once\n" and not events_of(broker, task, "attempt.resumed")


def test_a_patch_is_judged_file_by_file_and_each_approval_is_asked_once(start_agent, provider):
    rules = "p, *, call, tool/write_file, ask, args.path.size() == 1\n"
    rules += "p, *, call, tool/write_file, deny, args.path == 'no'"
    broker = start_agent("codex", rules, name="gpt-5.5", approval_grace_s=0)

    def patch(*lines):
        return calls("apply_patch", {"input": "\n".join(["*** Begin Patch", *lines, "*** End Patch"])})

    moved = patch("*** Update File: old", "*** Move to: no", "@@", "-1", "+2")
    provider.script = in_order(moved, *[patch("*** Add File: a", "+1", "*** Add File: b", "+2")] * 3, says("Done."))
    task = submit(broker, files={"old": "1\n"})
    approve_next(broker)
    approve_next(broker)
    assert ended(broker, task)["output"] == "Done."
    assert [file_of(broker, task, path) for path in ("old", "no", "a", "b")] == ["1\n", None, "1\n", "2\n"]
    assert len(events_of(broker, task, "approval.requested")) == 2


def test_a_codex_command_takes_no_input_past_the_gate(start_agent, provider):
    broker = start_agent("codex")

    def script(asked):
        if asked.step == 0:
            return calls("exec_command", {"cmd": "bash; sleep 5", "tty": True, "yield_time_ms": 300})
        if asked.step == 1:
            return calls("exec_command", {"cmd": "bash; sleep 5", "yield_time_ms": 300})
        if asked.step > 3:
            return says("Done.")
        words = asked.tool_results[asked.step - 2].partition("session ID")[2].split()
        return calls("write_stdin", {"session_id": int(words[0]) if words else 0, "chars": "touch slipped\n"})

    provider.script = script
    task = submit(broker)
    assert "session ID" in provider.asked[-1].tool_results[1]
    assert (task["output"], file_of(broker, task, "slipped")) == ("Done.", None)


def test_another_spelling_of_a_path_does_not_dodge_a_rule(start_agent, provider):
    broker = start_agent("pi", "p, *, call, tool/write_file, deny, args.path == 'locked'")
    paths = ("@locked", "~/../../workspace/locked", "file:///workspace/locked", "x/../locked", ".git/config")
    provider.script = [Turn(tool_calls=[("write", {"path": path, "content": "x"}) for path in paths]), says("Done.")]
    task = submit(broker)
    assert task["output"] == "Done."
    assert [file_of(broker, task, path) for path in ("locked", ".git/config")] == [None, None]


def test_a_hook_blocks_its_call_when_nothing_listens():
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        script = HOOK_SCRIPT.format(port=unlistening.getsockname()[1], token="made-up")
        assert subprocess.run(["bash", "-c", script], input=b"{}", capture_output=True).returncode == 2


def test_every_header_of_a_patch_is_found():
    patch = "*** Begin Patch\n  *** Delete File: a \r\n*** Update File: b\n@@\n keep\n-1\n+2\n*** End Patch"
    assert apply_patch.calls_in_patch(patch) == [
        ("write_file", {"path": "a", "content": ""}),
        ("edit_file", {"path": "b", "old": "keep\n1\n", "new": "keep\n2\n"}),
    ]


def test_a_missing_or_wrong_version_makes_the_executor_unavailable(start, tmp_path, monkeypatch):
    need_sandbox()
    monkeypatch.setenv("BROKER_AGENTS_DIR", str(tmp_path / "agents"))
    broker = start(api="openai-responses", executors={"codex": {"adapter": "codex", "model": "fast"}})
    reply = broker.client("app").post("/v1/tasks", json={"input": "x"})
    assert reply.status_code == 503 and "broker install codex" in reply.json()["detail"]
    manifest = Codex.package.folder / "node_modules/@openai/codex/package.json"
    manifest.parent.mkdir(parents=True)
    manifest.write_text('{"version": "9.9.9"}')
    assert "9.9.9 is in its place" in Codex().problem()


def test_what_an_acp_agent_asks_about_is_judged_under_the_shared_names(start):
    need_sandbox()
    broker = start("p, *, call, tool/shell, deny, args.command.contains('no')", executors={"acp": agents.ACP})
    task = submit(broker, "$ touch yes\n$ touch no")
    assert [task["output"], file_of(broker, task, "yes"), file_of(broker, task, "no")] == ["Done.", "", None]


def fake_agent(ending):
    """It opens an ACP session, and does `ending` when it is prompted."""
    opening = [{"id": 0, "result": {}}, {"id": 1, "result": {"sessionId": "s"}}]
    script = "".join(f"read; echo '{json.dumps(reply)}'; " for reply in opening)
    return {"adapter": "acp", "command": ["bash", "-c", f"echo a banner; {script} read; {ending}"], "model": "fast"}


def test_an_agent_that_lingers_after_its_answer_has_succeeded(start):
    need_sandbox()
    answer = json.dumps({"id": 2, "result": {"stopReason": "end_turn"}})
    broker = start(executors={"fake": fake_agent(f"trap 'exit 143' TERM; echo '{answer}'; sleep 60")})
    task = submit(broker)
    assert (task["status"], task["attempt"], task["detail"]) == ("succeeded", 1, {"lingered": True})


def test_a_quota_error_with_exit_code_zero_falls_back(start, provider):
    need_sandbox()
    need(adapter_class("pi")().problem())
    broker = start(executors={name: {"adapter": name, "model": "fast"} for name in ("pi", "loop")})
    provider.script = lambda asked: fails(400, "You have hit your usage limit.") if "bash" in asked.tools else says("B")
    task = submit(broker)
    assert (task["output"], task["executor"]) == ("B", "loop")
    assert sorted(row["executor"] for row in ledger(broker, "outcome")) == ["loop", "pi"]


def test_broker_run_takes_a_repository_and_gives_a_patch(start_agent, provider, tmp_path):
    broker = start_agent("claude-code")
    (repo := tmp_path / "repo" / "part").mkdir(parents=True)
    files = {"add.py": "def add(a, b): return a - b\n", ".gitignore": ".env\n", ".env": "x", "key.pem": "x"}
    for name, text in files.items():
        (repo / name).write_text(text)
    subprocess.run(["git", "init", "-q"], cwd=repo.parent, check=True)
    provider.script = [calls("Bash", {"command": "sed -i s/-/+/ add.py; ls -A"}), says("Fixed.")]
    options = ["--repo", ".", "--hidden", "*.pem", "--patch", "../out.diff"]
    options += ["--check", "python3 -c 'from add import add; assert add(1, 2) == 3'"]
    env = {"BROKER_URL": broker.url, "BROKER_KEY": broker.key("app"), "PATH": "/usr/bin:/bin"}
    command = [sys.executable, "-m", "broker", "run", *options, "Fix the test."]
    ran = subprocess.run(command, cwd=repo, env=env, capture_output=True, text=True)

    assert (ran.returncode, ran.stdout) == (0, "Fixed.\n") and "(verified)" in ran.stderr
    assert provider.asked[-1].tool_results[0].split()[:2] == [".gitignore", "add.py"]
    assert "key.pem" not in provider.asked[-1].tool_results[0]
    subprocess.run(ran.stderr.rpartition("with: ")[2], shell=True, cwd=repo, check=True)
    assert (repo / "add.py").read_text() == "def add(a, b): return a + b\n"


@pytest.mark.parametrize("adapter", ["claude-code", "codex"])
def test_a_rate_limit_parks_the_agent_until_the_stated_time(start_agent, provider, adapter):
    provider.script = in_order(rate_limited(2, headers={"x-should-retry": "false"}), says("Done."))
    broker = start_agent(adapter)
    task = submit(broker)
    eventually(lambda: events_of(broker, task, "task.ended"))
    assert events_of(broker, task, "task.waiting")[0]["data"]["waiting_for"] == "rate_limit"
    assert refresh(broker, task)["output"] == "Done."

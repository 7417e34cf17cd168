"""Holds a sandbox back end to the promises that every one makes, with real commands on a broker of its own."""

import re
import shlex
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from broker.executor import Json
from broker.testing.conformance.rig import Unmet, expect
from broker.testing.local import LocalBroker
from broker.testing.provider import ScriptedProvider
from broker.testing.script import calls, says

SERVER_SECRET = "made-up-server-secret"
POLICY = "".join(f"p, app, {action}, *, allow\n" for action in ("submit", "run", "delegate", "call"))
LIMITS = {"max_memory_mb": 200, "max_processes": 40, "max_output_mb": 2, "max_file_mb": 8}
TIMEOUT_S = 120
# It ignores signals and leaves its session, and shows that it is alive by writing.
STUBBORN = """setsid bash -c 'trap "" TERM HUP; while :; do echo >> beats; sleep 0.02; done' </dev/null &>/dev/null &
until [ -s beats ]; do sleep 0.01; done
"""
QUIET_S = 0.5
# Its commas and quotes must not be read as options of a mount.
ODD_NAME = 'a,"b",rw=true c'


class SandboxRig:
    """A broker whose executor `bash` runs a task's input as a script."""

    def __init__(self, folder: Path, broker: LocalBroker, provider: ScriptedProvider) -> None:
        self.folder, self.broker, self.provider = folder, broker, provider

    def submit(self, script: str, wait_s: float = TIMEOUT_S, **request: Any) -> Json:
        body = {"input": script, "executor": "bash", **request}
        reply = self.broker.client("app").post(f"/v1/tasks?wait={wait_s}", json=body)
        expect(reply.is_success, f"The task was refused: {reply.text}")
        return dict(reply.json())

    def prints(self, script: str, expected: str, **request: Any) -> Json:
        task = self.submit(script, **request)
        expect(task["output"] == expected, f"Expected {expected!r:.300}, not {task['error'] or task['output']!r:.1000}")
        return task

    def commands(self, *commands: str) -> list[str]:
        """What each prints, when the built-in loop runs them in turn."""
        self.provider.script = [*(calls("shell", {"command": command}) for command in commands), says("Done.")]
        self.prints("Run them.", "Done.", executor="loop")
        return [re.sub("</?untrusted-data>", "", text).strip() for text in self.provider.asked[-1].tool_results]

    def stubborn(self) -> tuple[str, Path]:
        """A task that does not end by itself, and the file that it keeps writing to."""
        task_id = self.submit(f"{STUBBORN} sleep {TIMEOUT_S}", wait_s=0)["id"]
        beats, deadline = self.folder / "data" / "workspaces" / task_id / "beats", time.monotonic() + TIMEOUT_S
        while not beats.exists():
            expect(time.monotonic() < deadline, "The command did not start.")
            time.sleep(0.02)
        return task_id, beats


def _is_quiet(beats: Path) -> bool:
    size = beats.stat().st_size
    time.sleep(QUIET_S)
    return beats.stat().st_size == size


def _refused(*commands: str) -> str:
    """A script that prints those of the commands that work, and then `end`."""
    return "".join(f"({each}) &>/dev/null && echo worked: {shlex.quote(each)}\n" for each in commands) + "echo end"


def works_on_the_files(rig: SandboxRig) -> None:
    script = "pwd; cat a.txt; mkdir new; echo made > new/b.txt; rm a.txt; echo $HOME; touch ~/c /tmp/d"
    task = rig.prints(script, "/workspace\ngiven\n/home/agent", files={"a.txt": "given\n"})
    expect(task["changed_files"] == ["a.txt", "new/b.txt"], f"It changed {task['changed_files']}.")
    task = rig.submit("echo made > b.txt", checks=[{"command": "grep made b.txt"}])
    expect(task["outcome"] == "verified", f"A check of its work gave {task['error']!r}.")


def carries_input_output_and_the_exit_code(rig: SandboxRig) -> None:
    text = "é" * 200_000
    rig.prints(text, text, executor="cat")
    error = rig.submit("echo why > /dev/stderr || echo why >&2; exit 7")["error"]
    expect("exited with 7" in error and "why" in error, f"It failed with {error!r}.")
    error = rig.submit("x", executor="missing")["error"]
    expect("no-such-program cannot be run" in error, f"A missing program gave {error!r}.")


def keeps_read_only_and_hidden(rig: SandboxRig) -> None:
    files = {"src/tests/a": "1", ODD_NAME: "2", "src/free": "3", "secret": "4"}
    rules = {"read_only": ["src/tests", ODD_NAME], "hidden": ["secret"]}
    attempts = (
        "echo > src/tests/a",
        "touch src/tests/b",
        "rm -r src/tests",
        "mv src s",
        "echo > a,*",
        "rm a,*",
        "cat secret",
    )
    task = rig.prints(
        f"echo > src/free; cat src/tests/a a,*\n{_refused(*attempts)}", "12end", files=files, workspace=rules
    )
    expect(task["changed_files"] == ["src/free"], f"It changed {task['changed_files']}.")
    rig.prints(_refused("touch b"), "end", files={"a": ""}, workspace={"read_only": ["."]})


def sees_only_its_mounts(rig: SandboxRig) -> None:
    (rig.folder / "tool").write_text("mounted\n")
    (outside := rig.folder.with_name("outside")).write_text("")
    private = (rig.broker.config_path, rig.broker.policy_path, rig.folder / "data" / "workspaces", outside)
    writes = (rig.folder / "tool", "/usr/new", "/new", "$BROKER_INSTRUCTIONS_FILE")
    attempts = [*(f"ls {path}" for path in private), *(f"echo > {path}" for path in writes)]
    rig.prints(f"cat {rig.folder}/tool\n{_refused(*attempts)}", "mounted\nend", executor="mounting")


def has_no_network_but_the_brokers(rig: SandboxRig) -> None:
    with socket.create_server(("127.0.0.1", 0)) as neighbour:
        ports = (neighbour.getsockname()[1], rig.broker.port)
        rig.prints(_refused(*(f"exec 3<>/dev/tcp/127.0.0.1/{port}" for port in ports)), "end")
    rig.prints("tail -n +3 /proc/net/dev | cut -d: -f1 | grep -E 'eth|en|tap|wl'; echo end", "end")
    rig.provider.script = [says("Hello from the model. " * 50_000)]
    call = r"""
    body='{"model": "scripted", "messages": [{"role": "user", "content": "Hi"}]}'
    port=${BROKER_MCP_URL##*:}
    exec 3<>/dev/tcp/127.0.0.1/${port%/*}
    printf 'POST /llm/v1/chat/completions HTTP/1.0\r\nAuthorization: Bearer %s\r\n' $BROKER_TOKEN >&3
    printf 'Content-Length: %d\r\n\r\n%s' ${#body} "$body" >&3
    grep -o 'Hello from the model' <&3 | wc -l
    """
    rig.prints(call, "50000")


def holds_no_secrets_or_powers(rig: SandboxRig) -> None:
    found = f"cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline 2>/dev/null | grep -ac {SERVER_SECRET[:-1]}[t]"
    rig.prints(f"{found}; grep CapEff /proc/self/status | tr -d '0\t'", "0\nCapEff:")


def keeps_to_its_limits(rig: SandboxRig) -> None:
    for script, limit in (
        ("head -c 400M /dev/zero | (tail -n 1; sleep 60) | sleep 60", "max_memory_mb"),
        ("for n in $(seq 60); do sleep 60 & done; wait", "max_processes"),
        ("yes", "max_output_mb"),
    ):
        error = rig.submit(script)["error"]
        expect(limit in (error or ""), f"Going over {limit} gave {error!r}.")
    too_much = ("head -c 9M /dev/zero > big", "for n in 1 2; do head -c 5M /dev/zero > /tmp/$n; done")
    rig.prints(_refused(*too_much, "fallocate -l 1M taken"), "end")


def starts_each_command_afresh(rig: SandboxRig) -> None:
    first = f"echo kept > file; touch /tmp/left ~/left /dev/shm/left; export LEFT=1; cd /tmp; cd -; {STUBBORN}"
    second = "cat file; ls /tmp/left ~/left /dev/shm/left 2>/dev/null; echo $LEFT; rm beats; sleep 0.3; ls"
    printed = rig.commands(first, second, "yes", "echo again")
    expect(printed[1].split() == ["kept", "file"], f"The second command found {printed[1]!r}.")
    expect(printed[3] == "again", f"After a command was stopped, the next gave {printed[3]!r}.")


def leaves_nothing_after_a_cancel(rig: SandboxRig) -> None:
    task_id, beats = rig.stubborn()
    client = rig.broker.client("app")
    client.post(f"/v1/tasks/{task_id}/cancel").raise_for_status()
    status = client.get(f"/v1/tasks/{task_id}?wait={TIMEOUT_S}").json()["status"]
    expect(status == "cancelled", f"The task is {status}.")
    expect(_is_quiet(beats), "A process outlived the cancel.")


def leaves_nothing_after_a_kill(rig: SandboxRig) -> None:
    _, beats = rig.stubborn()
    rig.broker.kill()
    try:
        expect(any(_is_quiet(beats) for _ in range(20)), "A process outlived the broker.")
    finally:
        rig.broker.start()


TRIALS: list[Callable[[SandboxRig], None]] = [
    works_on_the_files,
    carries_input_output_and_the_exit_code,
    keeps_read_only_and_hidden,
    sees_only_its_mounts,
    has_no_network_but_the_brokers,
    holds_no_secrets_or_powers,
    keeps_to_its_limits,
    starts_each_command_afresh,
    leaves_nothing_after_a_cancel,
    leaves_nothing_after_a_kill,
]


@contextmanager
def sandbox_rig(sandbox: Json) -> Iterator[SandboxRig]:
    """`sandbox` is that section of the config."""
    bash = {"adapter": "command", "command": ["bash", "-c", 'eval "$(cat)"'], "model": "scripted"}
    with tempfile.TemporaryDirectory() as scratch, ScriptedProvider() as provider:
        folder = Path(scratch).resolve() / "broker"
        config = {
            "providers": {"scripted": provider.config("openai-chat")},
            "models": {"scripted": {"provider": "scripted", "name": "scripted-1", "price": {"input": 0, "output": 0}}},
            "executors": {
                "bash": bash,
                "mounting": bash | {"mounts": [str(folder)]},
                "cat": {"adapter": "command", "command": ["cat"]},
                "missing": {"adapter": "command", "command": ["no-such-program"]},
                "loop": {"adapter": "loop", "model": "scripted"},
            },
            "sandbox": sandbox | LIMITS,
        }
        env = {"TRIAL_SERVER_SECRET": SERVER_SECRET, "FTP_PROXY": f"http://user:{SERVER_SECRET}@127.0.0.1:1"}
        with LocalBroker(folder, config, POLICY, own_process=True, env=env) as broker:
            yield SandboxRig(folder, broker, provider)


def assert_sandbox_conforms(sandbox: Json) -> None:
    """For a back end's own tests, such as `assert_sandbox_conforms({"backend": "mine"})`."""
    faults = []
    with sandbox_rig(sandbox) as rig:
        for trial in TRIALS:
            try:
                trial(rig)
            except Unmet as unmet:
                faults.append(f"{trial.__name__.replace('_', ' ')}: {unmet}")
    if faults:
        raise AssertionError("\n".join(faults))

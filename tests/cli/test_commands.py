import base64
import json
import shlex
import signal
import socket
import subprocess
import sys
import tarfile
from urllib.parse import unquote

import pytest
from starlette.routing import compile_path
from typer.testing import CliRunner

from broker.api.rest import endpoints
from broker.cli import build, main
from broker.client import Client
from broker.client.connection import Connection
from broker.schemas.tasks import TaskRequest
from broker.testing import says
from tests.cli.test_cli import broker_command
from tests.support import items, new_session


@pytest.fixture
def broker(open_broker, tmp_path, monkeypatch):
    broker = open_broker(budgets={"all": {"for": "*", "limit_usd": 100}})
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    monkeypatch.setenv("BROKER_URL", broker.url)
    monkeypatch.setenv("BROKER_KEY", broker.key("app"))
    return broker


@pytest.fixture
def cli(broker):
    app = build()

    def cli(line, *, by="app", input=None, exits=0):
        done = CliRunner().invoke(app, shlex.split(line), input=input, env={"BROKER_KEY": broker.key(by)})
        assert done.exit_code == exits, (line, done.output, done.exception)
        return json.loads(done.stdout) if "--json" in line else done.output

    return cli


def test_the_commands_reach_every_rest_route(broker, cli, monkeypatch):
    sent, send = set(), Connection._open

    def record(connection, method, path, *rest, **options):
        sent.add((method, unquote(path)))
        return send(connection, method, path, *rest, **options)

    monkeypatch.setattr(Connection, "_open", record)
    with open("invoice.csv", "w") as invoice:
        invoice.write("day,model,cost\n2025-01-01,fast,0\n")
    done, held = cli("run 'Write it.' --json")["id"], cli("run x --kind held --unattended --json", exits=3)
    cli("run Remember")
    memory, approval = cli("memory --json")[0]["id"], held["waiting"]["approval_id"]
    key = cli("keys create new --json", by="admin")["id"]
    session = new_session(broker)
    assert "A drill" in cli("pause --for other --reason 'A drill'", by="admin")
    assert "Nothing is paused" in cli("unpause --for other", by="admin")
    lines = [
        "run x --dry-run",
        *("tasks", "outcomes", "playbooks", "executors", "schedules", "whoami", "audit", "notifications", "budgets"),
        *(f"tasks {verb} {done}" for verb in ("show", "wait", "follow", "events", "files", "changes", "todos")),
        *(f"tasks feedback {done} accept", f"replay {done}", f"replay {done} --rerun", f"memory delete {memory}"),
        *(f"tasks tell {held['id']} more", f"""tasks todos {held["id"]} --set '{{"todos": []}}'"""),
        *("approvals", "approvals count", f"approvals show {approval}"),
        *("spend", "spend --costliest 3", "budgets top-up all 1", "webhook-secret", "webhook-secret --rotate"),
        *("ledger rows", "ledger head", "ledger verify", "ledger reconcile invoice.csv", "keys list"),
        *("policy show", "policy explain app submit kind/general", f"policy diff {broker.policy_path.parent}"),
        *("policy versions", "policy versions 1", "policy restore 1"),
        f"policy save {broker.policy_path.parent} --base {cli('policy show --json', by='admin')['version']}",
        f"policy save {broker.policy_path.parent} --base any --dry-run",
        "nodes",
        *("sessions", f"sessions show {session}", f"sessions calls {session}", "pause --list"),
    ]
    for line in lines:
        assert cli(line, by="admin")
        cli(f"{line} --json", by="admin") if "delete" not in line else None
    broker.client("other").post("/sign-in", data={"key": broker.key("other")})
    assert "console" in cli("people oth", by="admin")
    cli(f"sign-ins end {cli('sign-ins --principal other --json', by='admin')[0]['id']}", by="admin")
    cli(f"budgets undo {cli('budgets --json', by='admin')[0]['top_ups'][0]['id']}", by="admin")
    cli(f"budgets answer {cli('budgets ask all 5 --json')['requests'][0]['id']} grant", by="admin")
    cli("budgets set people 5 --for * --each --per week", by="admin")
    changed = cli("budgets set people 7 --json", by="admin")
    assert (changed["limit_usd"], changed["each"], changed["per"]) == ("7.00", "principal", "week")
    cli("budgets remove people", by="admin")
    cli(f"keys show {key}", by="admin")
    cli("add-team sales --model fast --budget 5 --key-for seller", by="admin")
    assert cli("links --json") == []
    cli("links add code ana", exits=1)
    cli("links end code")
    assert cli("connections --json") == []
    cli("connections end notes", exits=1)
    cli("audit -o ../audit.csv", by="admin")
    cli(f"keys rotate {key}", by="admin")
    cli(f"keys revoke {key}", by="admin")
    cli(f"approvals deny {approval}", by="lead")
    cli(f"tasks cancel {held['id']}")
    cli(f"erase {held['id']}", by="admin")
    cli(f"resume {done}", by="admin", exits=1)
    assert cli(f"tasks download {done} 'notes/a b.txt'") == "red"
    assert "+red" in cli(f"tasks patch {done}")
    cli(f"tasks archive {cli('run x --repo . --json')['id']} -o ../sent.tgz")
    with tarfile.open("../sent.tgz") as sent_archive:
        assert sent_archive.getnames() == ["invoice.csv"]
    assert "cost_usd" in cli("export")
    assert "broker_" in cli("metrics", by="admin")
    assert '"principal": "app"' in cli("api get /v1/me")

    routes = [(e.method, e.path, compile_path(e.path)[0]) for e in endpoints()]
    reached = {next((m, p) for m, p, pattern in routes if m == method and pattern.match(path)) for method, path in sent}
    assert {(method, path) for method, path, _ in routes} - reached == set(), "Give each a command, and run it here."


@pytest.mark.parametrize(("own", "outcome"), [({}, "verified"), ({"checks": []}, "unverified")])
def test_a_follow_up_is_replayed_with_the_checks_that_it_had(cli, own, outcome):
    with open("a.txt", "w") as file:
        file.write("red")
    first = cli("run x --repo . --file-exists a.txt --json")["id"]
    second = cli("run --request - --json", input=json.dumps({"input": "y", "follows": first} | own))
    assert second["outcome"] == outcome
    assert cli(f"replay {second['id']} --executor loop --json")["outcome"] == outcome
    assert cli(f"replay {first} --executor loop --json")["outcome"] == "verified"
    cli(f"case {second['id']} suite.yaml")
    cli("eval suite.yaml")


def test_an_approver_is_shown_a_late_message_before_the_call_is_approved(cli):
    held = cli("run x --kind held --unattended --json", exits=3)
    approval = held["waiting"]["approval_id"]
    cli(f"tasks tell {held['id']} 'do not deploy'")
    assert "app: do not deploy" in cli(f"approvals approve {approval}", by="lead", exits=1)
    assert cli(f"approvals show {approval} --json", by="lead")["status"] == "pending"
    assert "Approved" in cli(f"approvals approve {approval}", by="lead", input="y\n")


def test_run_sends_what_its_options_say(broker, cli, provider):
    with open("order.txt", "wb") as file:
        file.write(b"\xef\xbb\xbf4417\r\n")
    first = cli("run --kind order --field order=@order.txt --mode ask --model fast --data customer --json")
    assert ('{"order":"4417"}' in provider.served[-1].asked.prompt, first["data"]) == (True, ["customer"])
    assert not provider.served[-1].asked.tools

    request = '\ufeff{"input": "Sure?", "checks": [{"contains": "blue"}], "limits": {"max_steps": 7}}'
    options = f"--follows {first['id']} --contains red --max-cost 0.5 --repairs 0"
    second = cli(f"run --request - {options} --json", input=request, exits=1)
    assert (second["outcome"], second["limits"]["max_steps"], second["limits"]["max_cost_usd"]) == (
        "rejected",
        7,
        "0.50",
    )
    assert "4417" in provider.served[-1].asked.prompt
    assert cli("""run JSON --json-schema '{"type": "object"}' --json""")["parsed_output"] == {"colour": "red"}
    assert cli("run x --on-behalf-of app --json", by="admin")["on_behalf_of"] == "app"
    assert "Let me think." in cli("run 'Write it.' --live")

    calls = len(provider.served)
    assert cli("run x --kind held --dry-run --json")["needs_approval"]
    cli("run - --request -", exits=2)
    assert len(provider.served) == calls


def test_ctrl_c_cancels_and_exit_codes_tell_causes_apart(broker):
    command = [sys.executable, "-m", "broker", "run", "Hang."]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        assert any("started on" in line for line in run.stderr)
        run.send_signal(signal.SIGINT)
        assert run.wait() == 130
    assert [task["status"] for task in items(broker.client("app"), "/v1/tasks")] == ["cancelled"]
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert (
            broker_command("tasks", env={"BROKER_URL": f"http://127.0.0.1:{unused.getsockname()[1]}"}).returncode == 4
        )


def test_commands_complete_and_help_loads_no_server():
    words = {"_BROKER_COMPLETE": "complete_bash", "COMP_WORDS": "broker tasks ca", "COMP_CWORD": "2"}
    assert broker_command(env=words).stdout.split() == ["cancel"]
    imported = broker_command("--help", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr.split()
    assert not {"httpx2", "starlette", "casbin", "broker.app"} & set(imported)


def test_text_that_the_terminal_cannot_show_is_spelt_out(broker, provider, tmp_path):
    provider.script = [says("Café ✓")]
    env = {"BROKER_URL": broker.url, "BROKER_KEY": broker.key("app"), "PYTHONIOENCODING": "ascii"}
    assert broker_command("run", "x", cwd=tmp_path, env=env).stdout == "Caf\\xe9 \\u2713\n"


def test_binary_files_arrive_unchanged_from_the_command_the_client_and_the_api(broker, cli):
    content, api = bytes(range(256)), broker.client("app")
    with open("a.bin", "wb") as file:
        file.write(content)
    first = cli("run x -f a.bin --json")["id"]
    with Client(broker.url, broker.key("app")) as client:
        second = client.run("y", follows=first, files={"b.bin": content, "c.txt": b"text"}).id
        wrapped = {"a.bin": {"base64": base64.encodebytes(content[::-1]).decode()}}
        third = client.run(TaskRequest(input="z", follows=second, files=wrapped | {"d.bin": content})).id
        assert client.download(first, "a.bin") == client.download(second, "a.bin") == content
        assert [client.download(third, f"{name}.bin") for name in "abd"] == [content[::-1], content, content]
        assert client.download(cli(f"replay {first} --executor loop --json")["id"], "a.bin") == content
    for bad in ({"base64": "data:image/png;base64,AA=="}, {"base64": "AAA"}, {"base64": "é"}, {"text": "a"}, 1):
        refusal = api.post("/v1/tasks", json={"input": "x", "files": {"a.png": bad}})
        assert refusal.status_code == 422 and "files.a.png: give a text, or" in refusal.json()["detail"]


def test_a_top_up_that_needs_confirming_names_the_option(broker, monkeypatch, capsys):
    monkeypatch.setenv("BROKER_KEY", broker.key("admin"))
    monkeypatch.setattr(sys, "argv", ["broker", "budgets", "top-up", "all", "5000"])
    with pytest.raises(SystemExit, match="1"):
        main()
    assert "--confirm" in capsys.readouterr().err

"""What `broker demo` shows."""

import signal
import threading
from contextlib import nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from broker.cli.following import describe_ending
from broker.cli.forge_tour import show_pull_request
from broker.cli.output import print_table, say
from broker.demo import company, console
from broker.demo.company import Errand
from broker.errors import SetupError
from broker.events import parse_event
from broker.narration import describe_event
from broker.ops.reload import load_runtime
from broker.sandbox import backends
from broker.starter import as_served, choose_preset
from broker.testing import LocalBroker, ScriptedProvider
from broker.testing.gitea import LocalGitea, find_gitea


def show_demo(provider: str | None, with_console: bool) -> None:
    preset = as_served(choose_preset(provider), None)[0] if provider else None
    if preset and preset.cloud_settings:
        raise SetupError(f"The demo does not run on a cloud. Run `broker init --provider {preset.name}` instead.")
    with (
        TemporaryDirectory() as folder,
        ScriptedProvider(company.scripted_model) as scripted,
        LocalGitea(Path(folder, "gitea")) if find_gitea() else nullcontext() as gitea,
    ):
        config = company.config(scripted, preset) | (company.forges(gitea.as_forge()) if gitea else {})
        broker = LocalBroker(Path(folder), config, company.POLICY, own_process=True)
        for kind, text in company.PLAYBOOKS.items():
            (playbooks := broker.config_path.with_name("playbooks")).mkdir(exist_ok=True)
            (playbooks / f"{kind}.md").write_text(text)
        runtime = load_runtime(broker.config_path)
        with broker:
            if preset is None:
                model = "The model is scripted and its prices are made up, so no key is needed and nothing is spent."
            elif preset.key_variable:
                model = f"The model is {preset.model} at {preset.name}, and its calls are billed to your key."
            else:
                model = f"The model is the one at {preset.base_url}, at a made-up price."
            say(f"A real broker is running at {broker.url}.\n{model}", "bold")
            for errand in company.ERRANDS:
                say(f"\n{errand.principal}: {errand.story}", "bold cyan")
                executor = runtime.executors.get(errand.executor)
                if problem := executor.problem if executor else "It needs an Anthropic model.":
                    say(f"  Skipped, as {errand.executor} is unavailable. {problem}", "yellow")
                else:
                    _show_errand(broker, errand)
            say(f"\n{company.ISSUE.principal}: {company.ISSUE.story}", "bold cyan")
            if gitea is None:
                say("  Skipped, as it needs `gitea` and `git` on the path.", "yellow")
            elif problem := backends.problem(runtime.config):
                say(f"  Skipped, as there is no sandbox. {problem}", "yellow")
            else:
                show_pull_request(broker, gitea)
            _show_books(broker)
            if with_console:
                _leave_open(broker, preset is not None)
            say("\nFor a broker of your own, run `broker init`.")


def _leave_open(broker: LocalBroker, is_real: bool) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        link = console.prepare(broker, is_real)
        say("\nThe console is open, with a month of sample history. This link signs you in once:", "bold cyan")
        say(f"\n  {link}\n\nTo sign in again, use the key {broker.key(company.GUEST)}\nPress Ctrl-C to stop.")
        threading.Event().wait()


def _show_errand(broker: LocalBroker, errand: Errand) -> None:
    client = broker.client(errand.principal)
    task = client.post("/v1/tasks?wait=600", json=errand.request | {"executor": errand.executor}).json()
    if "code" in task:
        say(f"  Refused ({task['status']}): {task['detail']}", "red")
        return
    for event in client.get(f"/v1/tasks/{task['id']}/events").json()["items"]:
        if event["type"] != "agent.text" and (line := describe_event(parse_event(event["type"], event["data"]))):
            say(f"  {line}", "dim")
    if task["ended_at"]:
        say(f"  {task['output'] or task['error']}", "green" if task["status"] == "succeeded" else "red")
    for check in task["checks"]:
        say(f"  check {check['kind']}: {'passed' if check['passed'] else 'failed'}. {check['detail']}".rstrip())
    say(f"  {describe_ending(task)}")


def _show_books(broker: LocalBroker) -> None:
    finance = broker.client("finance")
    say("\nThe ledger, as finance reads it", "bold cyan")
    rows = [row for row in finance.get("/v1/ledger?limit=1000").json()["items"] if row["type"] != "outcome"]
    print_table(rows, ("team", "executor", "type", "basis", "input_tokens", "output_tokens", "cost_usd"))
    say("\nSpend by team", "bold cyan")
    print_table(finance.get("/v1/spend?by=team").json()["items"], ("team", "cost_usd"))

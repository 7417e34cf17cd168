"""What `broker demo` shows."""

from pathlib import Path
from tempfile import TemporaryDirectory

from broker.app import Setup
from broker.cli.output import print_table, say
from broker.cli.progress import describe_ending, describe_event
from broker.demo import company
from broker.demo.company import Errand
from broker.starter import choose_preset
from broker.testing import LocalBroker, ScriptedProvider


def show_demo(provider: str | None) -> None:
    preset = choose_preset(provider) if provider else None
    with TemporaryDirectory() as folder, ScriptedProvider(company.scripted_model) as scripted:
        broker = LocalBroker(Path(folder), company.config(scripted, preset), company.POLICY, own_process=True)
        executors = Setup.load(broker.config_path).executors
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
                executor = executors.get(errand.executor)
                if problem := executor.problem if executor else "It needs an Anthropic model.":
                    say(f"  Skipped, as {errand.executor} is unavailable. {problem}", "yellow")
                else:
                    _show_errand(broker, errand)
            _show_books(broker)


def _show_errand(broker: LocalBroker, errand: Errand) -> None:
    client = broker.client(errand.principal)
    task = client.post("/v1/tasks?wait=600", json=errand.request | {"executor": errand.executor}).json()
    if "code" in task:
        say(f"  Refused ({task['status']}): {task['detail']}", "red")
        return
    for event in client.get(f"/v1/tasks/{task['id']}/events").json()["items"]:
        if event["type"] != "agent.text" and (line := describe_event(event)):
            say(f"  {line}", "dim")
    say(f"  {task['output'] or task['error']}", "green" if task["output"] else "red")
    say(f"  {describe_ending(task)}")


def _show_books(broker: LocalBroker) -> None:
    finance = broker.client("finance")
    say("\nThe ledger, as finance reads it", "bold cyan")
    rows = [row for row in finance.get("/v1/ledger?limit=1000").json()["items"] if row["type"] != "outcome"]
    print_table(rows, ("team", "executor", "type", "basis", "input_tokens", "output_tokens", "cost_usd"))
    say("\nSpend by team", "bold cyan")
    print_table(finance.get("/v1/spend?by=team").json()["items"], ("team", "cost_usd"))
    say("\nFor a broker of your own, run `broker init`.")

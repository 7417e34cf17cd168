"""`broker eval` and `broker case`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from broker.cli.commands.replay import submitted_request
from broker.cli.connection import connect, route
from broker.cli.options import AsJson
from broker.cli.output import print_json, print_or_say, print_table, say
from broker.errors import SetupError

app = typer.Typer()


@app.command("eval")
def evaluate(
    suite_file: Annotated[Path, typer.Argument(metavar="SUITE.yaml")],
    executor: Annotated[list[str] | None, typer.Option(help="In place of the suite's executors.")] = None,
    model: Annotated[list[str] | None, typer.Option(help="In place of the suite's models.")] = None,
    baseline: Annotated[Path | None, typer.Option(help="Fail only on what is worse than in this file.")] = None,
    save: Annotated[Path | None, typer.Option(help="Write the trials, as a later run's baseline.")] = None,
    junit: Annotated[Path | None, typer.Option(help="Write JUnit XML.")] = None,
    parallel: Annotated[int, typer.Option(min=1, max=64)] = 4,
    as_json: AsJson = False,
) -> None:
    """Run a suite of cases across executors and models. The tasks are real, and are billed."""
    from rich.console import Console
    from rich.progress import track

    from broker.cli.evals import report
    from broker.cli.evals.suite import load_suite
    from broker.cli.evals.trials import Trial, plan, run_all

    suite = load_suite(suite_file)
    suite.executors, suite.models = executor or suite.executors, model or suite.models
    try:
        earlier = [Trial(**trial) for trial in json.loads(baseline.read_bytes())["trials"]] if baseline else []
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise SetupError(f"{baseline} is not a baseline ({error}). Make one with --save.") from None
    for path in filter(None, (save, junit)):
        path.parent.mkdir(parents=True, exist_ok=True)

    running = run_all(connect(), suite, parallel)
    trials = list(track(running, "Running", len(plan(suite)), console=Console(stderr=True), transient=True))
    rows, worse = report.comparison(trials), report.regressions(trials, earlier)
    whole = {"comparison": rows, "regressions": worse, "trials": [asdict(trial) for trial in trials]}
    if save:
        save.write_text(json.dumps(whole, indent=2) + "\n")
    if junit:
        junit.write_bytes(report.junit(trials))
    if as_json:
        print_json(whole)
    else:
        table = report.harness_by_model(trials) or rows
        print_table(table, list(table[0]))
        for line in worse:
            say(line, "red")
    raise typer.Exit(int(bool(worse)))


@app.command()
def case(
    task_id: str,
    suite_file: Annotated[Path, typer.Argument(metavar="SUITE.yaml")],
    name: Annotated[str | None, typer.Option(help="Default: the task's id.")] = None,
    as_json: AsJson = False,
) -> None:
    """Add a real task to a suite as a case, which expects the same tools and at most twice the steps."""
    from ruamel.yaml import YAML

    from broker.cli.evals.suite import load_suite
    from broker.cli.evals.trials import tools_called

    client = connect()
    task = client.get(route("tasks", task_id))
    expect = {"tools_called": tools_called(client, task_id), "max_steps": 2 * task["steps"] + 1}
    added = {"name": name or task_id, "task": submitted_request(client, task_id), "expect": expect}
    yaml = YAML()
    document: dict[str, list[object]] = {"cases": []}
    if suite_file.exists() and suite_file.stat().st_size:
        if added["name"] in [known.name for known in load_suite(suite_file).cases]:
            raise SetupError(f"{suite_file} has a case {added['name']!r} already. Give another --name.")
        document = yaml.load(suite_file.read_bytes())
    document["cases"].append(added)
    yaml.dump(document, suite_file)
    print_or_say(added, as_json, f"Added {added['name']} to {suite_file}. Give it `checks` to judge the answer too.")

"""`broker policy`. Beside a config it reads the files and the store itself. Elsewhere it asks a server."""

import json
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from broker.cli.connection import connect, is_remote
from broker.cli.options import DEFAULT_CONFIG, AsJson, ConfigFile
from broker.cli.output import print_json, print_table, print_text, say
from broker.errors import BrokerError, SetupError, describe

if TYPE_CHECKING:
    from broker.config import Config
    from broker.policy import Policy
    from broker.schemas.policy import PolicyDiff, Question

app = typer.Typer()
group = typer.Typer(no_args_is_help=True)
app.add_typer(group, name="policy", help="Check, test, explain and compare policy files.")

DRAFT_HELP = "A CSV file or a folder of them, in place of the config's policy."
DraftOption = Annotated[Path | None, typer.Option("--policy", help=DRAFT_HELP)]
Period = tuple[datetime | None, datetime | None]
MOMENT_HELP = "A date or time in ISO 8601; UTC unless it says otherwise."


@group.command()
def show(as_json: AsJson = False) -> None:
    """Print the policy that a running broker has in force. Fails if it refused the latest edit."""
    found = connect().get("/v1/policy")
    if as_json:
        print_json(found)
    else:
        print_text("\n".join(f"# {name}\n{text}" for name, text in found["files"].items()))
        for warning in found["warnings"]:
            say(f"Warning: {warning}", "yellow")
        say(found["reload_error"] or f"Version {found['version']}, in force since {found['loaded_at']}.")
    raise typer.Exit(bool(found["reload_error"]))


@group.command()
def check(
    draft: Annotated[Path | None, typer.Argument(help=DRAFT_HELP)] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on a warning too.")] = False,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Load the policy, and warn of rules that are unlikely to do what was meant."""
    from broker.ops.policy_check import warnings

    try:
        settings, policy = _load(config, draft)
    except SetupError as error:
        if not as_json:
            raise
        print_json({"ok": False, "errors": str(error).splitlines(), "warnings": []})
        raise typer.Exit(1) from None
    found = warnings(policy, settings)
    ok = not (strict and found)
    if as_json:
        print_json({"ok": ok, "version": policy.version, "rules": len(policy.rules), "errors": [], "warnings": found})
    else:
        summary = f"{len(policy.rules)} rules, {len(found)} warnings."
        print_text("\n".join([*(f"Warning: {warning}" for warning in found), summary]))
    raise typer.Exit(not ok)


@group.command()
def test(
    cases: Annotated[Path | None, typer.Argument(help="Default: the YAML files beside the policy.")] = None,
    draft: DraftOption = None,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Run the policy's test cases."""
    from broker.policy.cases import read_cases
    from broker.policy.explain import explain

    settings, policy = _load(config, draft)
    executors, results = _executor_facts(settings), []
    cases = cases or (settings.policies.parent if settings.policies.is_file() else settings.policies)
    for place, case in read_cases(cases):
        try:
            answer = explain(policy, settings, executors, case)
        except BrokerError as error:
            raise SetupError(f"{place}: {error}") from None
        name = case.name or f"{case.principal} {case.action} {case.object}"
        result = {"place": place, "name": name, "expected": case.expect, "got": answer.effect, "reason": answer.reason}
        results.append(result | {"passed": answer.effect == case.expect})
    if not results:
        raise SetupError(f"There are no test cases in {cases}. Write some in a YAML file, such as tests.yaml.")
    failed = [result for result in results if not result["passed"]]
    if as_json:
        print_json({"passed": len(results) - len(failed), "failed": len(failed), "cases": results})
    else:
        lines = ["FAILED {place}, {name}: expected {expected}, got {got}. {reason}".format(**each) for each in failed]
        print_text("\n".join([*lines, f"{len(results) - len(failed)} passed, {len(failed)} failed."]))
    raise typer.Exit(bool(failed))


@group.command()
def explain(
    principal: str,
    action: str,
    object: str,
    context: Annotated[str, typer.Option(help='JSON for conditions, such as {"args": {"amount": 500}}.')] = "{}",
    team: str | None = None,
    role: Annotated[list[str] | None, typer.Option(help="A role that an OIDC token would bring.")] = None,
    on_behalf_of: str | None = None,
    draft: DraftOption = None,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Show which rule decides, and through which roles."""
    from pydantic import ValidationError

    from broker.schemas.policy import Explanation, Question

    asked = {"principal": principal, "action": action, "object": object, "team": team, "on_behalf_of": on_behalf_of}
    try:
        question = Question.model_validate(asked | {"groups": role or [], "context": json.loads(context)})
    except ValueError as error:
        fault = describe(error) if isinstance(error, ValidationError) else f"--context is not JSON: {error}"
        raise SetupError(fault) from None
    if is_remote(config) and not draft:
        answer = Explanation.model_validate(connect().post("/v1/policy/explain", question.model_dump()))
    else:
        from broker.policy.explain import explain, needs_budget

        settings, policy = _load(config, draft)
        if needs_budget(policy, question):
            question = _with_budget(config, settings, policy, question)
        answer = explain(policy, settings, _executor_facts(settings), question)
    if as_json:
        print_json(answer.model_dump())
        return
    lines = [f"{answer.effect}: {answer.reason}", f"Roles: {', '.join(answer.roles) or 'none'}"]
    if answer.role_path:
        lines.append(f"Through: {' > '.join(answer.role_path)}")
    for finding in answer.considered:
        failure = f" (its condition failed: {finding.condition_error})" if finding.condition_error else ""
        lines.append(f"  {'matches' if finding.met else 'not met'}  {finding.rule}{failure}")
    print_text("\n".join(lines))


@group.command()
def diff(
    draft: Annotated[Path | None, typer.Argument(help=DRAFT_HELP)] = None,
    start: Annotated[str | None, typer.Option("--from", help=f"{MOMENT_HELP} Default: a week before the end.")] = None,
    end: Annotated[str | None, typer.Option("--to", help=MOMENT_HELP)] = None,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Judge the recorded decisions of a period against a draft: who would gain or lose what."""
    period = _moment(start), _moment(end)
    found = _diff_on_server(draft, period) if draft and is_remote(config) else _diff_on_store(config, draft, period)
    if as_json:
        print_json(found.model_dump())
        return
    if found.changes:
        columns = ("principal", "change", "action", "object", "was", "becomes", "count", "rule")
        print_table([change.model_dump() for change in found.changes], columns)
    for warning in found.warnings:
        say(f"Warning: {warning}", "yellow")
    erased = f" {found.skipped} more could not be judged, since their facts are erased." if found.skipped else ""
    print_text(f"{found.changed} of {found.judged} recorded decisions would change.{erased}")


def _with_budget(config: Path, settings: "Config", policy: "Policy", question: "Question") -> "Question":
    from broker.cli import local
    from broker.ledger.budgets import Budgets
    from broker.policy.explain import with_budget
    from broker.store import StoreUnavailable

    try:
        return local.report(config, with_budget, policy, Budgets(settings.budgets), question)
    except (SetupError, StoreUnavailable) as error:
        say(f"budget.used is taken as 0, unless you give it in --context. {error}", "yellow")
        return question


def _diff_on_server(draft: Path, period: Period) -> "PolicyDiff":
    from broker.policy.load import read_files
    from broker.schemas.policy import PolicyDiff

    start, end = (moment and moment.isoformat() for moment in period)
    body = {"files": read_files(draft), "from": start, "to": end}
    return PolicyDiff.model_validate(connect().post("/v1/policy/diff", body))


def _diff_on_store(config: Path, draft: Path | None, period: Period) -> "PolicyDiff":
    from broker.cli import local
    from broker.ledger.budgets import Budgets
    from broker.ops.policy_check import warnings
    from broker.policy.diff import compare

    settings, policy = _load(config, draft)
    found = local.report(config, compare, policy, Budgets(settings.budgets), *period)
    found.warnings = warnings(policy, settings)
    return found


def _load(config: Path, draft: Path | None) -> tuple["Config", "Policy"]:
    from broker.config.load import load_config
    from broker.policy.load import parse_policy, read_files, read_model

    settings = load_config(config, needs_secrets=False)
    return settings, parse_policy(read_model(settings.policies) | read_files(draft or settings.policies))


def _executor_facts(config: "Config") -> dict[str, Any]:
    from broker.routing.executors import load_executors

    return {name: executor.facts for name, executor in load_executors(config).items()}


def _moment(text: str | None) -> datetime | None:
    try:
        return datetime.fromisoformat(text) if text else None
    except ValueError:
        raise SetupError(f"{text!r} is not a date. Write it like 2027-01-31 or 2027-01-31T09:00+01:00.") from None

"""`broker policy`. Beside a config it reads the files and the store itself. Elsewhere it asks a server."""

import json
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from broker.cli.connection import connect, is_remote
from broker.cli.options import DEFAULT_CONFIG, AsJson, ConfigFile
from broker.cli.output import print_json, print_or_say, print_table, print_text, say
from broker.errors import SetupError, describe

if TYPE_CHECKING:
    from broker.config import Config
    from broker.policy import Policy
    from broker.schemas.policy import PolicyDiff, Question

app = typer.Typer()
group = typer.Typer(no_args_is_help=True)
app.add_typer(group, name="policy", help="Check, test, explain, compare and save policy files.")

DRAFT_HELP = "A CSV file or a folder of them, in place of the config's policy."
DraftOption = Annotated[Path | None, typer.Option("--policy", help=DRAFT_HELP)]
IgnoreTests = Annotated[bool, typer.Option("--ignore-tests", help="Even if a test of the policy fails.")]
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
    cases: Annotated[
        Path | None, typer.Argument(help="Default: the YAML files of the draft, or else of the policy.")
    ] = None,
    draft: DraftOption = None,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Run the policy's test cases."""
    from broker.ops.editing import policy_folder
    from broker.policy.cases import run_cases

    settings, policy = _load(config, draft)
    cases = cases or (draft if draft and any(draft.glob("*.y*ml")) else policy_folder(settings))
    results = [result.model_dump() for result in run_cases(cases, policy, settings, _executor_facts(settings))]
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
        question, person_groups = _with_groups(config, settings, question)
        if needs_budget(policy, question):
            question = _with_budget(config, settings, policy, question)
        answer = explain(policy, settings, _executor_facts(settings), question, person_groups)
    if as_json:
        print_json(answer.model_dump())
        return
    lines = [f"{answer.effect}: {answer.reason}", f"Roles: {', '.join(answer.roles) or 'none'}"]
    if answer.groups:
        lines.append(f"From single sign-on: {', '.join(answer.groups)}")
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


@group.command()
def save(
    draft: Annotated[Path, typer.Argument(help="A CSV file or a folder of them: the whole policy.")],
    base: Annotated[str, typer.Option(help="The version that the draft began from, as `policy show` gives it.")],
    note: str = "",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what it would change, and save nothing.")] = False,
    ignore_tests: IgnoreTests = False,
    as_json: AsJson = False,
) -> None:
    """Have a running broker write a draft to its policy files, unless those have changed."""
    from broker.policy.load import read_files

    if not dry_run:
        body = {"files": read_files(draft), "base": base, "note": note, "ignore_tests": ignore_tests}
        _say_saved(connect().request("PUT", "/v1/policy", body), as_json)
        return
    found = connect().post("/v1/policy/review", {"files": read_files(draft)})
    lines = [found["diff"], *("FAILED {place}, {name}. {reason}".format(**case) for case in found["failed_tests"])]
    lines += ["It takes away your own `admin policy`."] * found["locks_you_out"]
    lines.append(f"{found['changed']} of {found['judged']} recorded decisions would change.")
    print_json(found) if as_json else print_text("\n".join(lines))


@group.command()
def versions(
    number: Annotated[int | None, typer.Argument(help="Show what this one changed.")] = None, as_json: AsJson = False
) -> None:
    """List the versions that have been in force."""
    if number is None:
        columns = ("number", "version", "at", "author", "note")
        print_table(list(connect().items("/v1/policy/versions")), columns, as_json=as_json)
    else:
        found = connect().get(f"/v1/policy/versions/{number}")
        print_json(found) if as_json else print_text(found["diff"])


@group.command()
def restore(number: int, ignore_tests: IgnoreTests = False, as_json: AsJson = False) -> None:
    """Put an earlier version back in force."""
    now = connect().get("/v1/policy")
    body = {"base": (now["on_disk"] or now)["version"], "ignore_tests": ignore_tests}
    _say_saved(connect().post(f"/v1/policy/versions/{number}/restore", body), as_json)


def _say_saved(saved: dict[str, Any], as_json: bool) -> None:
    print_or_say(saved, as_json, f"Version {saved['number']} ({saved['version']}) is in force.")


def _with_groups(config: Path, settings: "Config", question: "Question") -> tuple["Question", list[str]]:
    from broker.cli import local
    from broker.identity.people import PREFIX
    from broker.policy.explain import last_seen_groups
    from broker.store import StoreUnavailable

    try:
        if any(name and name.startswith(PREFIX) for name in (question.principal, question.on_behalf_of)):
            return local.report(config, last_seen_groups, settings, question)
    except (SetupError, StoreUnavailable) as error:
        say(f"No groups are taken into account, unless you give them with --role. {error}", "yellow")
    return question, []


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
    from broker.ops import versions
    from broker.ops.policy_check import warnings
    from broker.policy.diff import compare
    from broker.policy.load import parse_policy

    settings, policy = _load(config, draft)
    last = local.report(config, versions.latest, "policy")
    in_force = parse_policy(versions.files_of(last)) if last else None
    found = local.report(config, compare, policy, in_force, Budgets(settings.budgets), *period)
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

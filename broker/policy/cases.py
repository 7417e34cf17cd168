"""Test cases for a policy: YAML files beside it, each a list of questions with the answer to expect."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import ValidationError

from broker.config import Config
from broker.config.load import read_yaml
from broker.errors import BrokerError, SetupError, describe
from broker.policy import Facts, Policy
from broker.policy.explain import explain
from broker.schemas import ShortText
from broker.schemas.policy import CaseResult, Effect, Question


class Case(Question):
    name: str = ""
    principal: ShortText
    expect: Effect


def case_files(folder: Path) -> list[Path]:
    found = (file for file in sorted(folder.glob("*")) if file.suffix.lower() in (".yaml", ".yml"))
    return [file for file in found if not file.name.startswith(".")]


def read_cases(path: Path, drafts: Mapping[str, str] | None = None) -> Iterator[tuple[str, Case]]:
    """Each case with its place, from one file or from every YAML file in a folder. `drafts` stand in for files."""
    drafts = drafts or {}
    for file in [path] if path.is_file() else sorted({*case_files(path), *(path / name for name in drafts)}):
        cases = parse_cases(file, drafts.get(file.name))
        yield from ((f"{file.name} #{number}", case) for number, case in enumerate(cases, 1))


def parse_cases(file: Path, draft: str | None = None) -> list[Case]:
    fix = "Write a list of cases, each with principal, action, object and expect."
    if not isinstance(written := read_yaml(file, draft) or [], list):
        raise SetupError(f"{file}: it is not a list. {fix}")
    cases = []
    for number, case in enumerate(written, 1):
        try:
            cases.append(Case.model_validate(case))
        except ValidationError as error:
            raise SetupError(f"{file} #{number}: {describe(error)}. {fix}") from None
    return cases


def run_cases(
    path: Path, policy: Policy, config: Config, executors: Mapping[str, Facts], drafts: Mapping[str, str] | None = None
) -> list[CaseResult]:
    """Raises `SetupError` for a case that cannot be read or asked."""
    results = []
    for place, case in read_cases(path, drafts):
        try:
            answer = explain(policy, config, executors, case)
        except BrokerError as error:
            raise SetupError(f"{place}: {error}") from None
        result = CaseResult(
            place=place,
            name=case.name or f"{case.principal} {case.action} {case.object}",
            expected=case.expect,
            got=answer.effect,
            reason=answer.reason,
            passed=answer.effect == case.expect,
        )
        results.append(result)
    return results

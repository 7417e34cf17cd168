"""Test cases for a policy: YAML files beside it, each a list of questions with the answer to expect."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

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


def read_cases(path: Path) -> Iterator[tuple[str, Case]]:
    """Each case with its place, from one file or from every YAML file in a folder."""
    beside = (file for file in sorted(path.glob("*")) if file.suffix.lower() in (".yaml", ".yml"))
    for file in [path] if path.is_file() else (file for file in beside if not file.name.startswith(".")):
        try:
            cases = TypeAdapter(list[Case]).validate_python(read_yaml(file) or [])
        except ValidationError as error:
            raise SetupError(
                f"{file}: {describe(error)}. Write a list of cases, each with principal, action, object and expect."
            ) from None
        yield from ((f"{file.name} #{number}", case) for number, case in enumerate(cases, 1))


def run_cases(path: Path, policy: Policy, config: Config, executors: Mapping[str, Facts]) -> list[CaseResult]:
    """Raises `SetupError` for a case that cannot be read or asked."""
    results = []
    for place, case in read_cases(path):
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

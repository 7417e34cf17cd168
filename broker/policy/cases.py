"""Test cases for a policy: YAML files beside it, each a list of questions with the answer to expect."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from broker.config.load import read_yaml
from broker.errors import SetupError, describe
from broker.schemas import ShortText
from broker.schemas.policy import Effect, Question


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

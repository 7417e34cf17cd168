"""A rule's condition: CEL, checked and compiled once."""

import re
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any
from zoneinfo import ZoneInfo

from pydantic_core import SchemaValidator, core_schema

from broker.errors import suggest
from broker.policy import context, data_classes
from broker.util import clock

Facts = Mapping[str, Any]

MAX_CHARS = 8000
# The library's parser recurses, and would take the process down with it.
MAX_DEPTH = 24
MAX_OPERATORS = 300

_BUILT_IN = (
    *("size", "contains", "startsWith", "endsWith", "matches"),
    *("int", "uint", "double", "string", "bytes", "type", "dyn", "duration", "timestamp"),
    *("getFullYear", "getMonth", "getDate", "getDayOfMonth", "getDayOfYear", "getMinutes", "getSeconds"),
)
_ADDED: dict[str, Callable[..., Any]] = {
    "lowerAscii": lambda text: text.lower(),
    "trim": lambda text: text.strip(),
    "getHours": lambda moment, zone="UTC": moment.astimezone(ZoneInfo(zone)).hour,
    "getDayOfWeek": lambda moment, zone="UTC": moment.astimezone(ZoneInfo(zone)).isoweekday() % 7,
}
# The library would compile the pattern of `matches` at each use, which takes ten times as long as the rest.
_WRITTEN_PATTERN = re.compile(rf"{context.TEXT}|(?P<call>\.\s*matches)(?=\s*\(\s*r?(?:{context.TEXT})\s*\))")


class Condition:
    """A compiled condition, and the names that it reads."""

    def __init__(self, text: str) -> None:
        """Raises ValueError, which says what to change."""
        self.text, self._program = text, _compiled(text)
        variables, called = self._program.variables(), self._program.functions()
        context.check(text, variables)
        for name in called:
            if name[0].isalpha() and name not in _BUILT_IN and name not in _ADDED:
                raise ValueError(f"{name}() is not known in a condition. {suggest(name, (*_BUILT_IN, *_ADDED))}")
        if not variables and text[0] in "'\"":
            raise ValueError("the condition is only text. Take away the quotes round it.")
        self.names = frozenset(variables).intersection(context.NAMES)
        self._reads_data = "task" in self.names and "data" in text
        folded = data_classes.in_condition(text)
        self._spell = data_classes.in_lower_case if folded else partial(data_classes.as_spelled_in, text)
        rewritten = folded or data_classes.with_caseless_patterns(text)
        rewritten = _WRITTEN_PATTERN.sub(lambda found: ".matchesCompiled" if found["call"] else found[0], rewritten)
        if rewritten != text:
            self._program = _cel().compile(rewritten)
            called = self._program.functions()
        functions = _ADDED | {"matchesCompiled": _matches}
        self._functions = {name: functions[name] for name in called if name in functions}

    def evaluate(self, facts: Facts) -> bool:
        """Raises ValueError if it fails, or gives something else than true or false."""
        known: dict[str, Any] = {name: facts[name] for name in self.names if name in facts} | self._functions
        if self._reads_data and "data" in known.get("task", ()):
            known["task"] = {**known["task"], "data": self._spell(known["task"]["data"])}
        if "now" in self.names and "now" not in facts:
            known["now"] = clock.to_datetime(clock.now_ms())
        if not isinstance(value := _value(self._program, known), bool):
            raise ValueError("it gives neither true nor false")
        return value

    def holds(self, facts: Facts, *, on_error: bool) -> bool:
        try:
            return self.evaluate(facts)
        except ValueError:
            return on_error


def _matches(text: object, pattern: str) -> bool:
    if not isinstance(text, str):
        raise TypeError("matches() is for text")
    return _regex(pattern).isinstance_python(text)


@lru_cache(4096)
def _regex(pattern: str) -> SchemaValidator:
    """Pydantic has the engine that CEL's library uses. Unlike Python's, it never backtracks."""
    return SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex"))


@lru_cache(1024)
def expression(text: str) -> Callable[[Facts], Any]:
    """CEL of any value, about an `event`. Making it and calling it raise ValueError."""
    program = _compiled(text)
    for name in set(program.variables()) - {"event", *re.findall(context.MACRO, text)}:
        raise ValueError(f"{name!r} is not known here. The body is `event`, and text needs 'quotes'.")
    return lambda event: _value(program, {"event": event, **_ADDED})


def _compiled(text: str) -> Any:
    _check_size(text)
    try:
        return _cel().compile(text)
    except ValueError as error:
        fault = str(error).rpartition("ERROR: <input>:")[2].splitlines()[0].partition(" expecting")[0]
        raise ValueError(
            f"the condition is not valid CEL ({fault[:120]}). Keep it on one line, with straight quotes, "
            "and write ==, && and ||."
        ) from None


def _value(program: Any, known: dict[str, Any]) -> Any:
    try:
        return program.execute(known)
    except Exception as error:
        raise ValueError(f"{type(error).__name__}: {str(error).partition('. ')[0][:200]}") from None


def _check_size(text: str) -> None:
    depth = deepest = 0
    code = context.without_texts(text[: MAX_CHARS + 1])
    for character in code:
        depth += (character in "([{") - (character in ")]}")
        deepest = max(deepest, depth)
    if len(text) > MAX_CHARS or deepest > MAX_DEPTH or sum(map(code.count, "+-*/%?<>=.[")) > MAX_OPERATORS:
        raise ValueError(
            f"a condition may have {MAX_CHARS} characters, {MAX_OPERATORS} operators and {MAX_DEPTH} levels of "
            "brackets. Split the rule in several."
        )


@cache
def _cel() -> Any:
    """Only the compiled half of the package, whose `__init__` spends half a second importing an interactive shell."""
    package = find_spec("cel")
    spec = package and PathFinder.find_spec("cel.cel", package.submodule_search_locations)
    assert spec and spec.loader, "common-expression-language is not installed"
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

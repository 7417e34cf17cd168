"""Text from arguments, files and stdin."""

import json
import sys
from pathlib import Path
from typing import Any

import typer

from broker.errors import SetupError


def _read_bytes(path: Path | str) -> bytes:
    """`-` is stdin."""
    try:
        return sys.stdin.buffer.read() if str(path) == "-" else Path(path).read_bytes()
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}.") from None


def read_text(path: Path | str) -> str:
    try:
        return _read_bytes(path).decode("utf-8-sig")
    except UnicodeError as error:
        raise SetupError(f"{'stdin' if str(path) == '-' else path} is not UTF-8 text: {error}") from None


def text_or_stdin(argument: str) -> str:
    return read_text("-") if argument == "-" else argument


def read_object(given: str) -> dict[str, Any]:
    """A JSON object: written out, in a file, or on stdin."""
    is_literal = given.lstrip().startswith("{")
    try:
        value = json.loads(given if is_literal else read_text(given))
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{'The argument' if is_literal else given} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise SetupError(f"{given} must hold a JSON object.")
    return value


def pairs(given: list[str] | None) -> dict[str, str]:
    found = {}
    for text in given or ():
        name, equals, value = text.partition("=")
        if not equals or name in found:
            raise typer.BadParameter(f"{text!r}: give each name once, as NAME=VALUE")
        found[name] = value
    return found


def fields(given: list[str] | None) -> dict[str, str]:
    """`@FILE` is the file's text without its last line break, `@-` is stdin, and `@@` is a plain `@`."""

    def value_of(text: str) -> str:
        if text.startswith("@") and not text.startswith("@@"):
            return read_text(text[1:]).removesuffix("\n").removesuffix("\r")
        return text.removeprefix("@")

    return {name: value_of(text) for name, text in pairs(given).items()}


def workspace_files(paths: list[Path] | None) -> dict[str, Any]:
    """A file under the current folder keeps its path, and any other only its name."""
    from broker.schemas.workspaces import as_given

    files = {}
    for path in paths or ():
        name = path.name if path.is_absolute() or ".." in path.parts else path.as_posix()
        if path.is_dir():
            raise SetupError(f"{path} is a folder. Send it with --repo.")
        if name in files:
            raise SetupError(f"Two files would both be called {name}. Rename one.")
        files[name] = as_given(_read_bytes(path))
    return files

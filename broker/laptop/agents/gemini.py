"""Gemini CLI. It takes no settings from the command line, so it gets a home that mirrors the user's, but for those."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from broker.errors import SetupError
from broker.laptop.agents import HOOK_TIMEOUT_S, Command, Setup

SETTINGS = "settings.json"
SESSION_FOLDERS = ("tmp", "history")
# For these it would call Google's models by their names, whichever model the user has chosen.
CHORES = (
    *("classifier", "prompt-completion", "fast-ack-helper", "edit-corrector", "loop-detection-double-check"),
    *("summarizer-default", "summarizer-shell", "agent-history-provider-summarizer"),
    *(f"gemini-{version}-flash-base" for version in ("2.5", "3", "3.5")),
    *(f"chat-compression-{size}" for size in ("default", "3-pro", "3-flash", "3.1-flash-lite")),
    *(f"chat-compression-2.5-{size}" for size in ("pro", "flash", "flash-lite")),
)
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\]|\\.)*")|//[^\n]*|/\*.*?\*/', re.DOTALL)


@contextmanager
def prepare(setup: Setup) -> Iterator[Command]:
    home, model = Path(os.getenv("GEMINI_CLI_HOME") or Path.home()), setup.offer["model"]
    theirs, ours = home / ".gemini", setup.folder / ".gemini"
    for name in SESSION_FOLDERS:
        (theirs / name).mkdir(parents=True, exist_ok=True)
    ours.mkdir()
    for entry in theirs.iterdir():
        if not entry.name.startswith(SETTINGS):
            (ours / entry.name).symlink_to(entry)
    (setup.folder / ".agents").symlink_to(home / ".agents")
    gate = {"type": "command", "command": setup.hook_command(), "timeout": HOOK_TIMEOUT_S * 1000}
    settings = {
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "hooksConfig": {"enabled": True},
        "hooks": {"BeforeTool": [{"matcher": ".*", "hooks": [gate]}], "BeforeAgent": [{"hooks": [setup.marker_hook]}]},
        "mcpServers": {"broker": {"httpUrl": f"{setup.url}/mcp", "headers": setup.headers}},
        "modelConfigs": {
            "customOverrides": [{"match": {"model": use}, "modelConfig": {"model": model}} for use in CHORES]
        },
    }
    setup.write(f".gemini/{SETTINGS}", _merged(_read(theirs / SETTINGS), settings))
    env = {"GEMINI_CLI_HOME": str(setup.folder), "GEMINI_MODEL": model}
    try:
        yield Command(setup.args, env | {"GEMINI_API_KEY": setup.key, "GOOGLE_GEMINI_BASE_URL": f"{setup.url}/llm"})
    finally:
        _keep_state(ours, theirs)


def _keep_state(ours: Path, theirs: Path) -> None:
    """What it has saved for itself, such as the folders that the user trusts, goes where it would have gone."""
    for entry in ours.iterdir():
        if not (entry.is_symlink() or entry.name.startswith(SETTINGS) or (theirs / entry.name).is_dir()):
            shutil.move(entry, (theirs / entry.name).resolve())


def _read(path: Path) -> Any:
    try:
        return json.loads(_STRING_OR_COMMENT.sub(r"\1", path.read_text("utf-8-sig")).strip() or "{}")
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON ({error}). Correct it.") from None


def _merged(theirs: Any, ours: Any) -> Any:
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return theirs | {name: _merged(theirs.get(name), value) for name, value in ours.items()}
    return theirs + ours if isinstance(theirs, list) and isinstance(ours, list) else ours

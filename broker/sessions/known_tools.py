"""The tools of known agents, as the shared tools that policy names. Any other function is `client.NAME`."""

import posixpath
import shlex
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from broker.executor import Json
from broker.policy import CLIENT_TOOLS, Actor, Policy
from broker.policy.names import BUILT_IN_TOOLS as SHARED_TOOLS
from broker.sessions import scripts
from broker.util.apply_patch import Call, calls_in_patch

# An edit is also judged as a write.
EDITS = ("edit_file", "write_file")
CLIENT = CLIENT_TOOLS.removeprefix("tool/")
# The broker's own connectors, which the gate judges when it runs them.
SERVED_BY_BROKER = ("mcp__broker__", "mcp_broker_")
MAX_TAILS = 64
MAX_NAME_CHARS = 200


class Known(NamedTuple):
    """One agent's tool of some name."""

    parameters: tuple[str, ...]
    """A tool of that name is this one only if it has them all."""
    becomes: tuple[str, ...]
    translate: Callable[[Json], list[Call]]


def _renamed(shared: str, optional: Json | None = None, **required: str) -> Known:
    """The keys are the shared tool's names for its arguments, and the values the agent's."""
    names = required | (optional or {})

    def translate(args: Json) -> list[Call]:
        return [(shared, {ours: args[theirs] for ours, theirs in names.items() if theirs in args})]

    return Known(tuple(required.values()), EDITS if shared == "edit_file" else (shared,), translate)


def _command(parameter: str) -> Known:
    return Known((parameter,), ("shell",), lambda args: [("shell", {"command": _as_line(args[parameter])})])


def _as_line(command: Any) -> Any:
    """Codex's older shell tool takes a list, which is nearly always a shell and its script."""
    match command:
        case [str(shell), "-c" | "-lc", str(script)] if shell.endswith("sh"):
            return script
    return shlex.join(command) if isinstance(command, list) else command


def _patch(parameter: str) -> Known:
    return Known((parameter,), EDITS, lambda args: calls_in_patch(args[parameter]))


def _edits(path: str, old: str, new: str) -> Known:
    def translate(args: Json) -> list[Call]:
        sides = {side: "\n".join(edit[name] for edit in args["edits"]) for side, name in (("old", old), ("new", new))}
        return [("edit_file", {"path": args[path], **sides})]

    return Known((path, "edits"), EDITS, translate)


def _search(glob: str = "", *, shows_text: bool = False) -> Known:
    def translate(args: Json) -> list[Call]:
        place = args.get("path") or args.get("dir_path") or "."
        if not shows_text:
            return [("search_files", {"text": "", "path": place, "glob": args["pattern"]})]
        search = {"text": args["pattern"], "path": place, "glob": args.get(glob) or "*"}
        return [("search_files", search), *([("read_file", {"path": place})] if place != "." else [])]

    return Known(("pattern",), ("search_files", "read_file") if shows_text else ("search_files",), translate)


def _text_editor(args: Json) -> list[Call]:
    """The one that Anthropic defines."""
    path = args["path"]
    if args["command"] == "view":
        return [("read_file", {"path": path})]
    if args["command"] == "create":
        return [("write_file", {"path": path, "content": args["file_text"]})]
    new = args.get("new_str") or args.get("insert_text") or ""
    return [("edit_file", {"path": path, "old": args.get("old_str", ""), "new": new})]


def _operation(args: Json) -> list[Call]:
    """The patch tool that OpenAI defines."""
    operation = args["operation"]
    action = {"create_file": "Add", "update_file": "Update", "delete_file": "Delete"}[operation["type"]]
    return calls_in_patch(f"*** {action} File: {operation['path']}\n{operation.get('diff') or ''}")


def _commands(args: Json) -> list[Call]:
    return [("shell", {"command": line}) for line in args["commands"]]


def _typed(args: Json) -> list[Call]:
    """What is typed into a running shell is a command too. With nothing to type, the agent only waits for output."""
    return [("shell", {"command": args["chars"]})] if args.get("chars") else []


_WRITE = _renamed("write_file", path="file_path", content="content")
_READ = _renamed("read_file", path="file_path")
_EDITOR = Known(("command", "path"), ("read_file", "write_file", "edit_file"), _text_editor)
_REPLACEMENT = {"path": "file_path", "old": "old_string", "new": "new_string"}
KNOWN: dict[str, list[Known]] = {
    # Claude Code. Codex's hook also calls its shell `Bash`.
    "Bash": [_command("command")],
    "PowerShell": [_command("command")],
    "Monitor": [_command("command")],
    "Read": [_READ],
    "Write": [_WRITE],
    "Edit": [_renamed("edit_file", {"replace_all": "replace_all"}, **_REPLACEMENT)],
    "MultiEdit": [_edits("file_path", "old_string", "new_string")],
    "NotebookEdit": [_renamed("write_file", path="notebook_path", content="new_source")],
    "Grep": [_search("glob", shows_text=True)],
    "Glob": [_search()],
    "WebFetch": [_renamed("fetch", url="url")],
    # Codex, and the tools that OpenAI defines
    "exec_command": [_command("cmd")],
    "write_stdin": [Known(("session_id",), ("shell",), _typed)],
    "shell_command": [_command("command")],
    "shell": [_command("command"), Known(("commands",), ("shell",), _commands)],
    "local_shell": [_command("command")],
    "apply_patch": [
        *map(_patch, ("input", "command", "patchText")),
        Known(("operation",), EDITS, _operation),
    ],
    "view_image": [_renamed("read_file", path="path")],
    # Gemini CLI
    "run_shell_command": [_command("command")],
    "read_file": [_READ],
    "write_file": [_WRITE],
    "replace": [_renamed("edit_file", {"replace_all": "allow_multiple"}, **_REPLACEMENT)],
    "grep_search": [_search("include_pattern", shows_text=True)],
    "list_directory": [_renamed("search_files", path="dir_path")],
    "web_fetch": [_renamed("fetch", prompt="prompt")],
    # OpenCode, then Pi
    "bash": [_command("command")],
    "read": [_renamed("read_file", path="filePath"), _renamed("read_file", path="path")],
    "write": [_renamed("write_file", path=path, content="content") for path in ("filePath", "path")],
    "edit": [
        _renamed("edit_file", {"replace_all": "replaceAll"}, path="filePath", old="oldString", new="newString"),
        _edits("path", "oldText", "newText"),
    ],
    "grep": [_search("include", shows_text=True)],
    "glob": [_search()],
    "webfetch": [_renamed("fetch", url="url")],
    # The editor that Anthropic defines
    "str_replace_based_edit_tool": [_EDITOR],
    "str_replace_editor": [_EDITOR],
}
_BECOMES = {name: {tool for known in each for tool in known.becomes} for name, each in KNOWN.items()}
_BECOMES[scripts.TOOL] = set(SHARED_TOOLS)


def is_restricted(policy: Policy, actor: Actor, name: str) -> bool:
    """Whether a rule could match a call of this name."""
    restricted = policy.restricted_tools(actor)
    if not restricted.isdisjoint(_BECOMES.get(name, ())):
        return True
    if CLIENT + "*" not in restricted:
        return False
    # Answers are kept by name, so none is worked out for a name that no provider would take.
    return name == scripts.TOOL or len(name) > MAX_NAME_CHARS or bool(policy.restrictions(actor, CLIENT_TOOLS + name))


def as_shared(name: str, args: Json, parameters: Collection[str] = (), *, is_hooked: bool = False) -> list[Call]:
    """The calls that policy judges. `parameters` are those that the request declares for the tool."""
    if name.startswith(SERVED_BY_BROKER):
        return []
    if name == scripts.TOOL and isinstance(args.get("input"), str):
        return [(CLIENT + name, args), *_in_script(args["input"], is_hooked)]
    for known in KNOWN.get(name, ()):
        if all(parameter in args or parameter in parameters for parameter in known.parameters):
            try:
                return known.translate(args)
            except (LookupError, TypeError, AttributeError):
                # A condition on an argument that is missing counts as met, so this gets past no rule.
                return [(tool, {"arguments": args}) for tool in known.becomes]
    return [(CLIENT + name, args)]


def _in_script(code: str, is_hooked: bool) -> Iterator[Call]:
    """What cannot be read from the code is left to the hook. Without one, it meets every rule that could bind it."""
    for name, args in scripts.calls_in(code):
        if name and args is not None:
            yield from as_shared(name, args) if name != scripts.TOOL else ()
        elif not (is_hooked or name.startswith(SERVED_BY_BROKER)):
            tools = _BECOMES.get(name, [CLIENT + name]) if name else SHARED_TOOLS
            yield from ((tool, {"script": code}) for tool in sorted(tools))


def spellings(call: Call, folder: Callable[[], str]) -> Iterator[Call]:
    """All that one call is judged as. A path is made relative to the agent's folder, as a task's is to its workspace.

    Where that folder is not known, each tail of an absolute path is judged, so that no rule misses it.
    """
    tool, args = call
    path = args.get("path")
    if tool not in SHARED_TOOLS or not isinstance(path, str):
        yield call
        if tool == "edit_file":
            yield "write_file", args
        return
    # Some agents take `@path` for `path`.
    path, root = (text.replace("\\", "/") for text in (path.strip().removeprefix("@"), folder()))
    is_absolute = path.startswith(("/", "~")) or path[1:3] == ":/"
    path = posixpath.normpath(path if is_absolute else posixpath.join(root, path))
    paths = [path]
    if root and f"{path}/".startswith(root.rstrip("/") + "/"):
        paths = [path[len(root.rstrip("/")) + 1 :] or "."]
    elif path.startswith("~") or (is_absolute and not root):
        parts = path.split("/")
        paths += ["/".join(parts[start:]) for start in range(max(len(parts) - MAX_TAILS, 1), len(parts))]
    for each in paths:
        yield tool, args | {"path": each}
        if tool == "edit_file":
            yield "write_file", {"path": each, "content": args.get("new")}

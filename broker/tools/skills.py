"""Agent Skills: the operator's and the repository's. The model sees their descriptions, and loads one on use."""

import asyncio
import logging
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from broker.config.markdown import FRONT_MATTER, parse_front_matter, split_markdown
from broker.config.watch import visible_files
from broker.errors import SetupError, suggest
from broker.executor import ARTIFACTS, ToolResult
from broker.scope import CallScope
from broker.tasks.state import Touched
from broker.tools.tool import Arguments, Tool, ToolContext, ToolError, broker_tool
from broker.workspaces.guidance import Guidance
from broker.workspaces.tree import PathError

log = logging.getLogger(__name__)

MAX_DESCRIPTION_CHARS = 1024
MAX_FRONT_MATTER_CHARS = 4096
_DESCRIPTION = re.compile(r"^description:(.*(?:\n(?:[ \t].*|$))*)", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Skill:
    """One folder with a SKILL.md."""

    description: str
    body: str
    files: Mapping[str, Path]


class SkillArguments(Arguments):
    name: str
    file: str = ""
    """One of the skill's other files."""


def load_skills(folder: Path) -> dict[str, Skill]:
    """Skills are often other people's work, so one that cannot be read does not stop the broker."""
    skills = {}
    for path in sorted(path for path in folder.glob("[!.]*/*") if path.name.lower() == "skill.md"):
        try:
            skills[path.parent.name] = _read_skill(path)
        except SetupError as error:
            log.warning("a skill is left out", extra={"skill": path.parent.name, "error": str(error)})
    return skills


def _read_skill(path: Path) -> Skill:
    front_matter, body = split_markdown(path)
    if not (description := _description(front_matter)):
        raise SetupError(f"{path} needs a `description`, from which the model knows when to use it.")
    others = (file for file in map(Path, visible_files(path.parent)) if file.is_file() and file != path)
    files = {file.relative_to(path.parent).as_posix(): file for file in others}
    return Skill(description[:MAX_DESCRIPTION_CHARS], body, files)


def _description(front_matter: str) -> str:
    """Other agents take front matter that is not quite YAML, so many published skills have it."""
    entry = _DESCRIPTION.search(front_matter)
    for text in (front_matter, entry[0] if entry else ""):
        with suppress(ValueError):
            found = parse_front_matter(text).get("description") or ""
            if isinstance(found, str):
                return found.strip()
    return " ".join(entry[1].split()) if entry else ""


def listing(scope: CallScope, guidance: Guidance | None) -> str:
    """For the task's instructions. A repository's skill cannot take the place of the operator's."""
    operators = scope.runtime.skills
    own = {name: path for name, path in guidance.skills().items() if name not in operators} if guidance else {}
    if not (own or operators):
        return ""
    may_load = scope.runtime.policy.could_allow(scope.actor, "call", "tool/load_skill")
    lines = [f"- {name}: {skill.description}" for name, skill in operators.items() if may_load]
    for name, path in own.items():
        parts = FRONT_MATTER.fullmatch(guidance.read(path)) if guidance else None
        if parts and (description := _description(parts[1][:MAX_FRONT_MATTER_CHARS])):
            lines.append(f"- {name}: {description[:MAX_DESCRIPTION_CHARS]} ({path})")
            scope.has_own_skills = True
    how = "load it with load_skill" if may_load else "read its file"
    return "\n".join([f"When one of these skills fits the work, {how} first:", *lines]) if lines else ""


def skill_tool(skills: Mapping[str, Skill]) -> Tool:
    @broker_tool(SkillArguments, "task", "reads")
    async def load_skill(context: ToolContext, args: SkillArguments) -> ToolResult:
        """Load a skill that your instructions list, and follow it."""
        skill = skills.get(args.name)
        if skill is None:
            guidance = Guidance(context.workspace, context.may_read)
            if args.name not in (own := guidance.skills()):
                raise ToolError(f"There is no skill {args.name[:100]!r}. {suggest(args.name, [*skills, *own])}")
            return ToolResult(_from_repository(guidance, own[args.name], args.file))
        if not args.file:
            return ToolResult(skill.body + await _other_files(context, args.name, skill))
        if args.file not in skill.files:
            raise ToolError(f"The skill has no such file. {suggest(args.file, skill.files)}")
        return ToolResult(skill.files[args.file].read_text("utf-8-sig", "replace"))

    return load_skill


def _from_repository(guidance: Guidance, path: str, file: str) -> str:
    folder = os.path.dirname(path)
    if not file:
        return f"{guidance.read(path)}\n\nAny files that it names are in {folder}/."
    if not (text := guidance.read(os.path.normpath(f"{folder}/{file}"))):
        raise ToolError("The skill has no such file.")
    return text


async def _other_files(context: ToolContext, name: str, skill: Skill) -> str:
    """A skill's scripts can be run only where the shell sees them."""
    if not skill.files:
        return ""
    folder, where = f"{ARTIFACTS}/skills/{name}", ""

    def copy() -> None:
        for path, source in skill.files.items():
            with source.open("rb") as content, context.workspace.open(f"{folder}/{path}", write=True) as file:
                shutil.copyfileobj(content, file)
                os.fchmod(file.fileno(), 0o755 if os.access(source, os.X_OK) else 0o644)

    with suppress(PathError):
        await asyncio.to_thread(copy)
        context.writer.note(Touched(workspace=True))
        where = f", copied to {folder}/"
    return f"\n\nIts other files{where}: {', '.join(skill.files)}"

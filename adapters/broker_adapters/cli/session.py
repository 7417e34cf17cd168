"""The broker's side of a CLI agent's session: what it is told, what it may do, and what is kept for a resume."""

import hashlib
import json
import posixpath
import re
from collections.abc import AsyncIterator, Callable, Sequence

from broker.executor import (
    WORKSPACE,
    ApprovalRequested,
    Event,
    Failed,
    Json,
    ModelReplied,
    Process,
    Run,
    TaskWaiting,
    ToolFinished,
    ToolResult,
)

Call = tuple[str, Json]
Translate = Callable[[str, Json], Sequence[Call]]
"""A native call as the calls that policy judges. None at all means that the broker runs and judges it over MCP."""

MAX_RESULT_CHARS = 30_000
CUT_OFF = Failed("The model's replies were cut off. Raise its max_output_tokens.")
INTERRUPTED = (
    "You were interrupted. Go on with the task. If a tool call got no result, check what it did before you repeat it."
)
AFTER_WAIT = {
    "approval": "Your last tool call did not run: it waited for approval. "
    "Make the same call again, unchanged, unless a message below says otherwise.",
    "connection": "Your last tool call did not run: it waited for an account to be connected. Go on with the task.",
    "tasks": "Your last tool call waited for other tasks. Make the same call again, unchanged, to get their results.",
    "input": "Here is the answer to your question. Go on with the task.",
}
# Agents expand or decode these after the gate has judged the path as written.
_LOOSE_PATH = re.compile(r"""^[\s@~"']|^file:|[\s"']$|%[0-9a-f]{2}|\\""", re.IGNORECASE)
_SESSION_ID = re.compile(r"[^\0-][^\0]{0,499}")
_UNOPENED: Json = {
    "id": None,
    "has_task": False,
    "instructions": None,
    "unanswered": [],
    "cleared": [],
    "finished": False,
}


class Session:
    def __init__(self, run: Run, translate: Translate, saved: Json | None) -> None:
        self.run = run
        self.has_begun = False
        """The running process has opened its session."""
        self.has_screen = False
        """Its tools answer in pictures, which some agents drop unless they are told that the model reads them."""
        self._translate = translate
        self._state: Json = saved or dict(_UNOPENED)
        self._allowed: dict[str, list[tuple[str, Call]]] = {}

    @property
    def id(self) -> str | None:
        session_id: str | None = self._state["id"]
        return session_id

    @property
    def has_task(self) -> bool:
        """It has been opened for this task, and not only for the one that this follows."""
        return bool(self._state["has_task"])

    async def take_over_earlier(self) -> None:
        """A follow-up goes on in the session of the task that it follows."""
        earlier = await self.run.earlier()
        if earlier and earlier.executor == self.run.task.executor and (saved := earlier.checkpoint):
            self._state |= {
                "id": saved["id"],
                "knows_earlier": saved["finished"],
                "instructions": saved["instructions"],
            }

    async def prompt(self, messages: Sequence[str]) -> str:
        """What the next process is told first."""
        # The inbox gives a message only once, so it is kept here until the agent has answered it.
        if messages:
            await self._save(unanswered=[*self._state["unanswered"], *messages])
        parts = list(self._state["unanswered"])
        if not self.has_task:
            parts = [await self._task(), *([INTERRUPTED] if self.run.task.resumed else ()), *parts]
        elif not (self._state["finished"] and parts):
            past: Sequence[Event] = await self.run.events(ModelReplied, ApprovalRequested, TaskWaiting, ToolFinished)
            match past[-1:]:
                case [TaskWaiting(waiting_for)]:
                    parts.insert(0, AFTER_WAIT.get(waiting_for, INTERRUPTED))
                case [ApprovalRequested()]:
                    parts.insert(0, AFTER_WAIT["approval"])
                case _:
                    parts.insert(0, INTERRUPTED)
            # Until its second turn, an agent may not have written the first to disk.
            if sum(isinstance(event, ModelReplied) for event in past) < 2:
                parts.insert(0, await self._task())
        text = "\n\n".join(parts)
        # An agent would take these for one of its own commands.
        return f"Task: {text}" if text.lstrip().startswith(("/", "!")) else text

    def forget(self) -> None:
        self._state |= {"id": None, "has_task": False, "knows_earlier": False, "instructions": None}

    async def began(self, session_id: str) -> None:
        # It goes on the next process's command line.
        if not _SESSION_ID.fullmatch(session_id):
            raise ValueError("not a session id")
        self.has_begun = True
        instructions = "several" if self._has_other_instructions() else digest_of(self.run.task.instructions)
        await self._save(id=session_id, has_task=True, finished=False, instructions=instructions)

    async def answered(self) -> None:
        await self._save(unanswered=[], finished=True)

    async def say(self, text: str) -> None:
        if text.strip():
            await self.run.emit("agent.text", {"text": text})

    async def refusal(self, call_id: str, tool: str, args: Json) -> str | None:
        """Puts a native call to the gate. Returns the reason if it must not run."""
        if not (isinstance(call_id, str) and isinstance(tool, str) and isinstance(args, dict)):
            raise TypeError("not a tool call")
        calls = self._translate(tool, args)
        if fault := next(filter(None, (_path_fault(*call) for call in calls)), None):
            return fault
        allowed: list[tuple[str, Call]] = []
        whole = digest_of(calls)
        for number, call in enumerate(calls):
            part_id = f"{call_id}/{number}" if number else call_id
            digest = f"{whole}/{number}"
            # A patch of many files may wait for several approvals, and each can be used only once.
            cleared = set(self._state["cleared"])
            if refusal := await self.run.authorize(part_id, *call, again=digest in cleared):
                for earlier, _ in allowed:
                    await self.run.report(earlier, ToolResult("Not run: another part of it was refused.", True))
                await self._save(cleared=[])
                return refusal
            allowed.append((part_id, call))
            await self._save(cleared=sorted({*cleared, digest}) if number + 1 < len(calls) else [])
        self._allowed[call_id] = allowed
        return None

    def is_allowed(self, call_id: str) -> bool:
        return call_id in self._allowed

    def unfinished(self, *tools: str) -> dict[str, Json]:
        """The arguments of the allowed calls of these shared tools that have no result yet, oldest first."""
        return {call_id: args for call_id, parts in self._allowed.items() for _, (t, args) in parts[:1] if t in tools}

    async def finished(self, call_id: str, text: str, is_error: bool = False) -> None:
        for part_id, _ in self._allowed.pop(call_id, ()):
            await self.run.report(part_id, ToolResult(text[:MAX_RESULT_CHARS], is_error))

    async def _task(self) -> str:
        task, parts = self.run.task, []
        # Some agents keep the instructions that a session began with.
        if self._has_other_instructions():
            parts.append(f"These instructions replace the earlier ones:\n{task.instructions or '(none)'}")
        if not self._state.get("knows_earlier") and (earlier := await self.run.earlier()):
            parts.append(earlier.gist)
        return "\n\n".join([*parts, "Now:", task.input]) if parts else task.input

    def _has_other_instructions(self) -> bool:
        return self._state["instructions"] not in (None, digest_of(self.run.task.instructions))

    async def _save(self, **changes: object) -> None:
        if self._state | changes != self._state:
            self._state |= changes
            await self.run.checkpoint(self._state)


def _path_fault(tool: str, args: Json) -> str | None:
    path = args.get("path")
    if tool not in ("read_file", "write_file", "edit_file") or not isinstance(path, str):
        return None
    if _LOOSE_PATH.search(path):
        return f"Give the file's plain, absolute path, under {WORKSPACE}."
    # Agents run git unasked, and its config can name programs.
    if tool != "read_file" and ".git" in path.lower().split("/"):
        return "Files in .git cannot be written."
    return None


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def absolute(path: str) -> str:
    return posixpath.join(WORKSPACE, path)


def text_of(content: object) -> str:
    """The text of a string or of a list of content blocks."""
    if isinstance(content, list):
        return "".join(block.get("text", "") for block in content if isinstance(block, dict))
    return content if isinstance(content, str) else "" if content is None else json.dumps(content)


def send(process: Process, **message: object) -> None:
    process.send(json.dumps(message).encode() + b"\n")


async def received(process: Process) -> AsyncIterator[Json]:
    """The JSON objects that it prints, one a line. Anything else is a banner or a log line."""
    while line := await process.line():
        try:
            message = json.loads(line)
            # JavaScript can cut a text between the halves of an emoji, and half of one cannot be recorded.
            if b"\\ud" in line:
                message = json.loads(json.dumps(message, ensure_ascii=False).encode(errors="replace"))
        except (ValueError, RecursionError):
            continue
        if isinstance(message, dict):
            yield message

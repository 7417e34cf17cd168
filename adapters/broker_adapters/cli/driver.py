"""What every CLI agent shares. A profile says how to launch one, how its tools are named, and how to read it."""

import asyncio
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, NamedTuple

from broker.executor import Adapter, Api, Done, Failed, Guarantees, Json, Process, ProcessError, Result, Run, Stop
from broker_adapters.cli import replies
from broker_adapters.cli.packages import Package
from broker_adapters.cli.session import CUT_OFF, Call, Session, absolute

INSTRUCTIONS = "/run/agent/instructions.md"
HOOK = "/run/agent/hook"
# The broker ends every wait itself, and some agents let a call run when its hook times out.
HOOK_TIMEOUT_S = 2_000_000
SAVE_GRACE_S = 2
# Agents write their session a little behind, so one that is held at a call is not ended at once.
FLUSH_S = 1
RETRIES_WHEN_CUT_OFF = 2
LOST = Failed("The provider lost the model's replies again and again. Try later.")
SAY_AGAIN = "Your last reply was cut off. If it was your answer, give it again, whole, and shorter if you can."
ANSWER_NOW = "Your last reply held no answer. Go on with the task, or give your answer."
UNREADABLE = (LookupError, TypeError, ValueError, AttributeError)
# These agents run a call whose hook has failed, unless it exits with 2.
HOOK_SCRIPT = r"""
trap 'echo "The broker did not answer, so this call did not run." >&2; exit 2' EXIT HUP INT TERM PIPE
set -e
LC_ALL=C
body=$(cat)
exec 3<>/dev/tcp/127.0.0.1/{port}
printf 'POST /hook HTTP/1.0\r\nAuthorization: Bearer {token}\r\nContent-Length: %d\r\n\r\n%s' "${{#body}}" "$body" >&3
reply=$(cat <&3)
[[ $reply == "HTTP/1.1 200 "*"}}" ]] || exit
printf %s "${{reply#*$'\r\n\r\n'}}"
trap - EXIT
"""
# Agents run git unasked, and files that look like a bare repository could otherwise name a program for it.
SAFE_GIT = {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "safe.bareRepository", "GIT_CONFIG_VALUE_0": "explicit"}


class Native(NamedTuple):
    """One of an agent's own tools, as the shared tool that it is."""

    shared: str
    arguments: Mapping[str, str]
    """The agent's name for each of the shared tool's arguments."""


@dataclass(frozen=True)
class Launch:
    argv: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)
    """Its config, which it cannot change."""
    masked: Sequence[str] = ()
    """Folders in the workspace from which it would load hooks or plugins."""
    mounts: Sequence[Path] = ()


class SessionAgent(Adapter):
    """An agent that runs as a confined process and keeps a session in its HOME."""

    name: ClassVar[str]
    tools: ClassVar[Mapping[str, Native]] = {}
    mcp_prefix: ClassVar[str | None] = "mcp__broker__"
    """How it names the broker's tools, if it asks about those too."""

    @abstractmethod
    def launch(self, session: Session) -> Launch: ...

    @abstractmethod
    async def converse(self, session: Session, process: Process, prompt: str) -> Result | None:
        """Returns None if the output ends with no result."""

    async def hook(self, session: Session, request: Json) -> Json:
        """Answers the `HOOK` script."""
        raise LookupError("no hook")

    def translate(self, tool: str, args: Json) -> Sequence[Call]:
        if native := self.tools.get(tool):
            return [
                (native.shared, {ours: args[theirs] for ours, theirs in native.arguments.items() if theirs in args})
            ]
        return [] if self.mcp_prefix and tool.startswith(self.mcp_prefix) else [(f"{self.name}.{tool}", args)]

    def rehearsal(self, tool: str, args: Json, offered: Sequence[str]) -> Call:
        for name, native in self.tools.items():
            if native.shared == tool:
                return name, {native.arguments[key]: absolute(v) if key == "path" else v for key, v in args.items()}
        return super().rehearsal(tool, args, offered)

    def mcp_url(self, run: Run) -> str:
        """The broker's tools, without those that the agent has of its own."""
        return f"{run.access.url}/mcp?except={','.join(native.shared for native in self.tools.values())}"

    async def run(self, run: Run) -> Result:
        saved = await run.last_checkpoint() if run.task.resumed else None
        session = Session(run, self.translate, saved)
        session.has_screen = any(tool.category == "screen" for tool in await run.tools())
        if self.session_paths and not saved:
            await session.take_over_earlier()
        messages, retries = await run.inbox(), RETRIES_WHEN_CUT_OFF
        while True:
            result = await self._turn(session, await session.prompt(messages))
            if isinstance(result, Failed) and session.id and not session.has_begun:
                # It was stopped before it had saved anything to go on from.
                session.forget()
                result = await self._turn(session, await session.prompt(()))
            # The meter shortens a reply when money is short. Its next call tells which limit that was.
            if (result := await self._as_metered(run, result)) in (CUT_OFF, LOST, replies.NO_ANSWER) and retries:
                messages, retries = [ANSWER_NOW if result is replies.NO_ANSWER else SAY_AGAIN], retries - 1
                continue
            if not isinstance(result, Done):
                return result
            await session.answered()
            if not (messages := await run.inbox()):
                return result
            await run.keep_answer(result.output)

    async def _as_metered(self, run: Run, result: Result) -> Result:
        return result

    async def _turn(self, session: Session, prompt: str) -> Result:
        run, launch, gone = session.run, self.launch(session), asyncio.Event()
        session.has_begun = False

        async def hook(request: Json) -> Json:
            try:
                return await self.hook(session, request)
            except Stop:
                # Told of a refusal, the agent would go on spending. It gets no answer, and is ended.
                talking.cancel()
                await gone.wait()
                raise

        script = HOOK_SCRIPT.format(port=run.access.url.rpartition(":")[2], token=run.access.token)
        files = {INSTRUCTIONS: run.task.instructions, HOOK: script, **launch.files}
        env = {**SAFE_GIT, **launch.env}
        try:
            async with run.process(
                launch.argv, env=env, mounts=launch.mounts, files=files, masked=launch.masked, hook=hook
            ) as process:
                talking = asyncio.create_task(self._result(session, process, prompt))
                try:
                    await asyncio.wait([talking])
                finally:
                    talking.cancel()
                    await asyncio.wait([talking])
                if talking.cancelled() or isinstance(talking.exception(), Stop):
                    await asyncio.sleep(FLUSH_S)
                return Failed("It was stopped.", "interrupted") if talking.cancelled() else talking.result()
        finally:
            gone.set()

    async def _result(self, session: Session, process: Process, prompt: str) -> Result:
        try:
            result = await self.converse(session, process, prompt)
        except UNREADABLE as error:
            return Failed(f"{self.name} wrote an event that its adapter cannot read ({error!r:.200}).")
        if result:
            exited = await _exit(process)
            return result if result is CUT_OFF else replace(result, detail=result.detail | exited)
        code = await process.wait()
        return Failed(f"{self.name} exited with {code} and no result. {process.errors}", detail={"exit_code": code})


class CliAgent(SessionAgent):
    """One that the broker installs at a pinned version, and gates."""

    package: ClassVar[Package]
    speaks: ClassVar[Sequence[Api]]
    sessions_in: ClassVar[Sequence[str]] = ()
    """The folders in HOME that hold its sessions, and no config or plugins."""

    @property
    def guarantees(self) -> Guarantees:
        return Guarantees(
            metered=True, gated=True, workspace=True, resumable=True, sandboxed=True, continues_conversations=True
        )

    @property
    def session_paths(self) -> Sequence[str]:
        return self.sessions_in

    @property
    def apis(self) -> Sequence[Api]:
        return self.speaks

    def api(self, run: Run) -> Api:
        """The model's own if the agent speaks that, so that nothing has to be translated."""
        return next((api for api in run.model_info().apis if api in self.speaks), self.speaks[0])

    def problem(self) -> str | None:
        return self.package.problem()

    @classmethod
    def install(cls) -> str:
        return cls.package.install()

    async def _as_metered(self, run: Run, result: Result) -> Result:
        if await replies.was_lost(run):
            return LOST
        return await replies.judged(run, result) if isinstance(result, Done) else result


async def _exit(process: Process) -> Json:
    """An agent that has given its result gets a moment to write its session and exit. How it exits changes nothing."""
    process.close_input()
    with suppress(TimeoutError, ProcessError):
        async with asyncio.timeout(SAVE_GRACE_S):
            await process.output()
            return {"exit_code": await process.wait()}
    return {"lingered": True}

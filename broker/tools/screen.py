"""The tools with which an agent works at its task's screen."""

import asyncio
import base64
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Self

from pydantic import Field, field_validator, model_validator

from broker.config.screen import ScreenConfig
from broker.errors import BrokerError, suggest
from broker.executor import Image, Json, ToolResult
from broker.outbound import parse_url
from broker.schemas.screens import MAX_TEXT_CHARS, Button, Direction, Key, Pixel
from broker.screen.display import OPEN_TIMEOUT_S, SETTLE_TIMEOUT_S, Display
from broker.screen.preview import OWN_PORTS, Preview
from broker.screen.screen import Screen
from broker.screen.screens import Screens
from broker.tasks.state import Touched
from broker.tools.tool import Arguments, Tool, ToolContext, ToolError, broker_tool

CATEGORY = "screen"
NAMES = tuple(f"screen_{verb}" for verb in ("open", "look", "click", "type", "key", "scroll", "serve", "ask_person"))
NOT_RUN = "Not run: you had not seen the screen as it is now. Look at this picture, and decide again."


class LookArguments(Arguments):
    wait_s: float = Field(default=0, ge=0, le=60)


class OpenArguments(Arguments):
    url: str = Field(default="", max_length=8000)
    program: str = ""

    @model_validator(mode="after")
    def _one_thing(self) -> Self:
        if bool(self.url) == bool(self.program):
            raise ValueError("give either `url` or `program`")
        return self

    @field_validator("url")
    @classmethod
    def _as_it_will_be_opened(cls, url: str) -> str:
        try:
            return url and str(parse_url(url))
        except BrokerError as error:
            raise ValueError(error.detail) from None


class PointArguments(Arguments):
    x: Pixel
    y: Pixel


class ClickArguments(PointArguments):
    button: Button = "left"
    clicks: int = Field(default=1, ge=0, le=3)
    """2 is a double click, and 0 only moves the pointer."""
    drag_to: list[Pixel] = Field(default_factory=list, max_length=2)
    """x and y, to drag there and not click."""


class ScrollArguments(PointArguments):
    direction: Direction = "down"
    notches: int = Field(default=5, ge=1, le=50)


class TypeArguments(Arguments):
    text: str = Field(min_length=1, max_length=MAX_TEXT_CHARS)


class KeyArguments(Arguments):
    keys: list[Key] = Field(min_length=1, max_length=50)
    """Pressed one after another, such as ["ctrl+a", "Backspace", "Tab", "Enter"]."""


class ServeArguments(Arguments):
    command: str = Field(pattern=r"^[^\x00]+$")
    port: int = Field(ge=1024, lt=2**16)
    timeout_s: float = Field(default=60, gt=0, le=600)
    """How long to wait for it to listen."""


class AskArguments(Arguments):
    reason: str = Field(min_length=1, max_length=500)
    """What the person should do."""


class Seat:
    """The agent's place at the screen, for one run."""

    def __init__(self, screen: Screen, context: ToolContext) -> None:
        self.screen, self._context = screen, context
        self.server = AsyncExitStack()
        self._last_checksum: int | None = None
        self._refused_in_step: int | None = None

    async def show(self, action: Callable[[Display], Awaitable[None]] | None = None) -> ToolResult:
        async with self.screen.agents_turn() as display:
            if action:
                await action(display)
            return await self._picture(display, OPEN_TIMEOUT_S if action else SETTLE_TIMEOUT_S)

    async def act(self, action: Callable[[Display], Awaitable[None]]) -> ToolResult:
        """For input that the model has aimed by a picture, which a person or a restart may have made out of date."""
        async with self.screen.agents_turn() as display:
            step = self._context.task.state.steps
            # The other calls of the same reply were aimed by the same picture.
            if self.screen.news or (step and step == self._refused_in_step):
                self._refused_in_step = step
                result = await self._picture(display)
                return replace(result, text=f"{NOT_RUN}\n{result.text}", is_error=True)
            await action(display)
            return await self._picture(display)

    def check_point(self, x: int, y: int) -> None:
        width, height = self.screen.settings.width, self.screen.settings.height
        if x >= width or y >= height:
            raise ToolError(f"({x}, {y}) is off the screen, which is {width} by {height} pixels.")

    async def _picture(self, display: Display, timeout_s: float = SETTLE_TIMEOUT_S) -> ToolResult:
        self._context.stays_for_s = self.screen.settings.wait_s
        await display.settle(timeout_s)
        frame, title = await display.frame(is_fresh=True), await display.title()
        news, refusals = self.screen.news, self.screen.network.refusals
        # The checksum lets a harness that compares only texts tell progress from going round in circles.
        lines = [*news, f"Window: {title or 'none'}", f"Picture: {frame.checksum:08x}", *refusals]
        news.clear()
        refusals.clear()
        changed, self._last_checksum = frame.checksum != self._last_checksum, frame.checksum
        picture = Image("image/jpeg", base64.b64encode(frame.jpeg).decode())
        return ToolResult("\n".join(lines), changed=changed, images=[picture])


def screen_tools(screens: Screens, settings: ScreenConfig) -> list[Tool]:
    def seat_of(context: ToolContext) -> Seat:
        if CATEGORY not in context.sessions:
            assert context.link
            screen = Screen(screens, settings, context.scope, context.workspace.scratch, context.link.holding)
            context.sessions[CATEGORY] = new = Seat(screen, context)
            context.resources.push_async_exit(new.server)
            context.resources.push_async_callback(screen.close)
        seat: Seat = context.sessions[CATEGORY]
        return seat

    @broker_tool(OpenArguments, CATEGORY, "changes")
    async def screen_open(context: ToolContext, args: OpenArguments) -> ToolResult:
        """Open a URL in a new tab of the browser on your screen. Screen tools return a picture of the result."""
        if args.url:
            return await seat_of(context).show(lambda display: display.browse(args.url))
        if args.program not in settings.programs:
            raise ToolError(f"There is no program {args.program[:100]!r}. {suggest(args.program, settings.programs)}")
        return await seat_of(context).show(lambda display: display.launch(settings.programs[args.program]))

    @broker_tool(LookArguments, CATEGORY, "reads")
    async def screen_look(context: ToolContext, args: LookArguments) -> ToolResult:
        """Take a picture of the screen, after waiting if you ask to."""
        await asyncio.sleep(args.wait_s)
        return await seat_of(context).show()

    @broker_tool(ClickArguments, CATEGORY, "changes")
    async def screen_click(context: ToolContext, args: ClickArguments) -> ToolResult:
        """Click or drag on the screen, at pixels counted from its top left corner."""
        (seat := seat_of(context)).check_point(args.x, args.y)
        if len(args.drag_to) == 1:
            raise ToolError("Give drag_to as [x, y].")
        if args.drag_to:
            seat.check_point(*args.drag_to)

        async def click(display: Display) -> None:
            if args.drag_to:
                x, y = args.drag_to
                await display.hold_button(args.x, args.y, args.button, is_down=True)
                # Programs begin a drag at the first move, and follow it from the second.
                await display.move((args.x + x) // 2, (args.y + y) // 2)
                await display.move(x, y)
                await display.hold_button(x, y, args.button, is_down=False)
            elif args.clicks:
                await display.click(args.x, args.y, args.button, args.clicks)
            else:
                await display.move(args.x, args.y)

        return await seat.act(click)

    @broker_tool(TypeArguments, CATEGORY, "changes")
    async def screen_type(context: ToolContext, args: TypeArguments) -> ToolResult:
        """Type text on the screen, where the focus is. A newline presses Enter."""
        return await seat_of(context).act(lambda display: display.write(args.text))

    @broker_tool(KeyArguments, CATEGORY, "changes")
    async def screen_key(context: ToolContext, args: KeyArguments) -> ToolResult:
        """Press keys on the screen. alt+Left goes back, F5 reloads, ctrl+w closes a tab, alt+Tab changes window."""
        return await seat_of(context).act(lambda display: display.press(args.keys))

    @broker_tool(ScrollArguments, CATEGORY, "changes")
    async def screen_scroll(context: ToolContext, args: ScrollArguments) -> ToolResult:
        """Turn the mouse wheel over a point of the screen."""
        (seat := seat_of(context)).check_point(args.x, args.y)
        return await seat.act(lambda display: display.scroll(args.x, args.y, args.direction, args.notches))

    @broker_tool(ServeArguments, CATEGORY, "changes", also_judged_as=_as_shell)
    async def screen_serve(context: ToolContext, args: ServeArguments) -> ToolResult:
        """Start a web server in the workspace with a bash command, and keep it running in place of any earlier one.

        The screen reaches it at http://localhost:PORT. It does not reach a server that you start in any other way.
        """
        if args.port in OWN_PORTS:
            raise ToolError(f"Port {args.port} is the sandbox's own. Use another.")
        seat = seat_of(context)
        await seat.server.aclose()
        await context.writer.write(Touched(processes=True), is_intent=True)
        seat.screen.network.preview = preview = Preview()
        await seat.server.enter_async_context(preview.running(context.confine, args.command))
        if await preview.listens_within(args.port, args.timeout_s):
            return ToolResult(f"{preview.output}\n[Open http://localhost:{args.port}/ on the screen.]", changed=True)
        await seat.server.aclose()
        return ToolResult(f"{preview.output}\n[It did not listen on port {args.port}, and has ended.]", is_error=True)

    @broker_tool(AskArguments, CATEGORY, "changes", idempotent=True)
    async def screen_ask_person(context: ToolContext, args: AskArguments) -> ToolResult:
        """Ask a person to take control of the screen, as to sign in, and wait. Open the page first.

        Never ask for a password in any other way.
        """
        assert context.link
        seat = seat_of(context)
        async with context.link.waiting():
            has_come = await seat.screen.wait_for_person(args.reason)
        if not has_come:
            raise ToolError("Nobody took control. Unless a message says otherwise, say in your answer what is needed.")
        return await seat.show()

    about = f"{screen_open.spec.description} It is {settings.width} by {settings.height} pixels."
    if settings.programs:
        about += f" In place of a URL, name a program to start: {', '.join(settings.programs)}."
    described = replace(screen_open, spec=replace(screen_open.spec, description=about))
    return [
        *(described, screen_look, screen_click, screen_type),
        *(screen_key, screen_scroll, screen_serve, screen_ask_person),
    ]


def _as_shell(args: Json) -> list[tuple[str, Json]]:
    return [("shell", {"command": args["command"], "timeout_s": args["timeout_s"]})]

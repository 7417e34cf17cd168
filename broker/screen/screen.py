"""One run's screen, and whose turn it is."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from broker.config.screen import ScreenConfig
from broker.errors import BrokerError
from broker.events import ScreenChanged, TaskWaiting
from broker.executor import ProcessError
from broker.journal import tasks
from broker.ledger import audit
from broker.notifications import call_to_screen
from broker.plugins import ToolError
from broker.scope import CallScope
from broker.screen.display import Display, Frame, open_display
from broker.screen.network import Network
from broker.screen.screens import Screens
from broker.store import Db
from broker.util import clock

ABANDONED = "A person took control and did not hand it back, so the screen was cleared, with its sign-ins."


@dataclass(slots=True)
class Control:
    """A person's turn."""

    by: str
    ends_at: float
    heard_at: float
    refusals: list[str] = field(default_factory=list)
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Screen:
    """The display opens at the agent's first call, and again after it has stopped."""

    def __init__(
        self,
        screens: Screens,
        settings: ScreenConfig,
        scope: CallScope,
        scratch: Path,
        holding: Callable[[], AbstractContextManager[None]],
    ) -> None:
        assert scope.writer
        self.settings, self.scope, self.lane = settings, scope, tasks.lane(scope.writer.task)
        self.network = Network(scope.writer.store, scope)
        self.control: Control | None = None
        self.wanted_for: str | None = None
        """Why the agent is waiting for a person."""
        self.news: list[str] = []
        """What has changed the screen since the agent last saw it."""
        self.watchers: set[str] = set()
        self._screens, self._writer, self._scratch, self._holding = screens, scope.writer, scratch, holding
        self._display: Display | None = None
        self._turn, self._waiting, self._turns_taken = asyncio.Lock(), asyncio.Event(), 0
        self._running, self._held = AsyncExitStack(), ExitStack()
        self._watchdog: asyncio.Task[None] | None = None
        self._is_closed = False

    @asynccontextmanager
    async def agents_turn(self) -> AsyncIterator[Display]:
        """Waits for as long as a person has control."""
        while True:
            async with self._turn:
                if not (control := self.control):
                    try:
                        yield self._display or await self._open()
                    except ProcessError:
                        await self._shut()
                        raise
                    return
            await control.ended.wait()

    async def wait_for_person(self, reason: str) -> bool:
        """Says whether anyone took control in time. A message ends the wait too, since it may be the answer."""
        with self._writer.store.watch(tasks.WOKEN, self.scope.task_id) as woken:
            try:
                async with self.agents_turn():
                    self.wanted_for, self._waiting, turns_before = reason, woken, self._turns_taken
                    await self._writer.store.write(self._call_person, reason)
                await woken.next(self.settings.wait_s)
            finally:
                self.wanted_for = None
        await self._writer.store.write(self._writer.end_stay)
        return self._turns_taken > turns_before

    async def frame_for(self, principal: str) -> Frame | None:
        """None while someone else has control, and once the display has stopped."""
        control, display = self.control, self._display
        if display is None or (control and control.by != principal):
            return None
        if control:
            control.heard_at = time.monotonic()
        try:
            frame = await display.frame()
        except ProcessError:
            await self._lose(display)
            return None
        return frame if self.control is control else None

    async def take(self, by: str) -> None:
        """Waits for the agent's action that is under way."""
        async with self._turn:
            if self._display is None:
                raise closed()
            if self.control and self.control.by != by:
                raise BrokerError(409, "screen_taken", f"{self.control.by} has control. Wait until they hand it back.")
            if self.control:
                return
            await self._record("taken", by, f"{by} took control of the screen.")
            now = time.monotonic()
            self.control = control = Control(by, now + self.settings.max_control_s, now)
            self.network.persons_refusals = control.refusals
            self._held.enter_context(self._holding())
            self._watchdog = asyncio.create_task(self._end_when_left(control))
            self._turns_taken += 1
            self._waiting.set()

    @asynccontextmanager
    async def persons_turn(self, by: str) -> AsyncIterator[Display]:
        async with self._turn:
            if not (self._display and self.control and self.control.by == by):
                raise BrokerError(409, "not_in_control", "You do not have control of this screen. Take it first.")
            try:
                yield self._display
            except ToolError as error:
                raise BrokerError(422, "invalid_request", str(error)) from None
            except ProcessError:
                await self._shut()
                raise closed() from None

    async def hand_back(self, by: str) -> None:
        async with self.persons_turn(by) as display:
            await display.release_buttons()
            # The capture that watchers share is still one of this person's.
            await display.frame(is_fresh=True)
            await self._record("returned", by, f"{by} handed the screen back.")
            self.news.append("A person has had control of the screen, and has handed it back.")
            self._end_control()

    async def close(self) -> None:
        """The run is over. If the task goes on in another, the browser's profile does too."""
        self._is_closed = True
        running = asyncio.current_task()
        is_worth_keeping = self.settings.keep_s and not self.control and not (running and running.cancelling())
        try:
            if self._display and is_worth_keeping:
                with suppress(ProcessError):
                    if profile := await self._display.save():
                        self._screens.keep(self.scope.task_id, self.lane, profile, self.settings.keep_s)
        finally:
            async with self._turn:
                await self._shut()

    async def _open(self) -> Display:
        task_id, most = self.scope.task_id, self.settings.max_per_team
        if self._is_closed:
            raise ToolError("The task is being stopped.")
        if self._screens.count(self.lane) >= most:
            raise ToolError(f"The team has {most} screens open (screen.max_per_team). Try again later.")
        self._screens.open[task_id] = self
        self._running.callback(self._screens.open.pop, task_id, None)
        self._running.callback(self.network.close)
        config, profile = self.scope.runtime.config, self._screens.take_profile(task_id)
        try:
            display = open_display(config, self.settings, self._scratch, self.network.listeners, profile)
            self._display = await self._running.enter_async_context(display)
            await self._writer.write(ScreenChanged("opened", "The screen is open."))
        except BaseException:
            await self._shut()
            raise
        self.news.append(
            "The screen has opened again, and its pages were reloaded." if profile else "The screen is new."
        )
        return self._display

    async def _shut(self) -> None:
        """A person who has not handed back may have left a password on the screen, so nothing of it is kept."""
        self._display = None
        try:
            await self._running.aclose()
            if control := self.control:
                self.news.append(ABANDONED)
                with suppress(BrokerError):
                    text = f"{control.by} did not hand the screen back, so it was cleared."
                    await self._record("abandoned", control.by, text)
        finally:
            self._end_control()

    async def _lose(self, display: Display) -> None:
        async with self._turn:
            if self._display is display:
                await self._shut()

    async def _end_when_left(self, control: Control) -> None:
        while (left_s := min(control.heard_at + self.settings.away_s, control.ends_at) - time.monotonic()) > 0:
            await asyncio.sleep(left_s)
        async with self._turn:
            self._watchdog = None
            await self._shut()

    def _end_control(self) -> None:
        if self._watchdog:
            self._watchdog.cancel()
        if self.control:
            self.control.ended.set()
        self.control = self._watchdog = self.network.persons_refusals = None
        self._held.close()

    def _call_person(self, db: Db, reason: str) -> None:
        wanted = ScreenChanged("wanted", f"The agent asks for a person at the screen: {reason}")
        self._writer.record(db, wanted)
        self._writer.stay(db, TaskWaiting("screen", {"reason": reason}))
        call_to_screen(db, self.scope, clock.now_ms() + int(self.settings.wait_s * 1000))

    async def _record(self, change: str, by: str, text: str) -> None:
        def record(db: Db) -> None:
            self._writer.record(db, ScreenChanged(change, text, by))
            if self.wanted_for:
                tasks.end_stay(db, self.scope.task_id)
            audit.record_admin(db, by, f"screen.{change}", self.scope.task_id, {}, task_id=self.scope.task_id)

        await self._writer.store.write(record)


def closed() -> BrokerError:
    return BrokerError(409, "no_screen", "This task has no screen open.")

"""Watching a task's screen, and taking control of it. Each needs a rule, and the right to read the task."""

import asyncio
import time

from broker.errors import BrokerError
from broker.executor import Json
from broker.identity import Caller
from broker.journal import tasks
from broker.outbound import parse_url
from broker.schemas.screens import Pointer, Press, ScreenInput, ScreenState, Scroll, Text
from broker.scope import CallScope
from broker.screen.display import FRAME_INTERVAL_S, Frame
from broker.screen.screen import Screen, closed
from broker.services import Services
from broker.store import Row

WAIT_S = 5


class Visit:
    """One request of one person's, for the screen of a task that they may read."""

    def __init__(self, services: Services, caller: Caller, row: Row) -> None:
        self._services, self._caller, self._row = services, caller, row
        self._object = f"screen/{row['team']}"
        scope = CallScope.of_task(services.runtime_ref, tasks.from_row(row))
        self._facts: Json = {"task": scope.task_facts(), **({"executor": f} if (f := scope.executor_facts) else {})}

    async def address_of_its_node(self) -> str | None:
        """In a cluster, where to ask if the task runs elsewhere."""
        nodes, row = self._services.router.nodes, self._row
        if nodes.is_cluster and row["status"] == "running" and row["node"] != nodes.id:
            for node in await self._services.store.read(nodes.others):
                if node.id == row["node"] and not node.profile.url:
                    raise BrokerError(503, "no_node_url", "The task runs on a node that has no cluster.node_url.")
                if node.id == row["node"]:
                    return node.profile.url
        return None

    async def watch(self) -> ScreenState:
        """The audit log gets a person's first look at a screen, and not each picture."""
        screen, principal = self._screen, self._caller.principal
        if screen and (principal not in screen.watchers or self._refusal("watch")):
            await self._require("watch")
            screen.watchers.add(principal)
        return self._state(screen)

    async def next_frame(self, checksum: int | None) -> tuple[ScreenState, Frame | None]:
        """Waits a while for a picture that differs from this one, or for a change of state."""
        state, deadline, screen = await self.watch(), time.monotonic() + WAIT_S, self._screen
        while screen and screen is self._screen and self._state(screen) == state and time.monotonic() < deadline:
            if (frame := await screen.frame_for(self._caller.principal)) and frame.checksum != checksum:
                return self._state(screen), frame
            await asyncio.sleep(FRAME_INTERVAL_S)
        return await self.watch(), None

    async def take(self) -> None:
        await self.watch()
        await self._require("control")
        await self._open_screen.take(self._caller.principal)

    async def hand_back(self) -> None:
        await self._open_screen.hand_back(self._caller.principal)

    async def send(self, given: ScreenInput) -> None:
        """Nothing of it is recorded."""
        if self._refusal("control"):
            await self._require("control")
        for event in given.events:
            async with self._open_screen.persons_turn(self._caller.principal) as display:
                match event:
                    case Pointer(do="move"):
                        await display.move(event.x, event.y)
                    case Pointer():
                        await display.hold_button(event.x, event.y, event.button, is_down=event.do == "down")
                    case Scroll():
                        await display.scroll(event.x, event.y, event.direction, event.notches)
                    case Press():
                        await display.press([event.key])
                    case Text(do="type"):
                        await display.write(event.text)
                    case Text():
                        await display.browse(str(parse_url(event.text.strip())))

    @property
    def _screen(self) -> Screen | None:
        screens = self._services.gate.catalogue.screens
        return screens.open.get(self._row["id"]) if screens else None

    @property
    def _open_screen(self) -> Screen:
        if (screen := self._screen) is None:
            raise closed()
        return screen

    def _state(self, screen: Screen | None) -> ScreenState:
        if screen is None:
            return ScreenState()
        control = screen.control
        is_yours = control is not None and control.by == self._caller.principal
        return ScreenState(
            is_open=True,
            controller=control and control.by,
            is_yours=is_yours,
            wanted_for=screen.wanted_for,
            control_refusal=self._refusal("control"),
            refusals=control.refusals if control and is_yours else [],
            max_control_s=screen.settings.max_control_s,
        )

    def _refusal(self, action: str) -> str | None:
        decision = self._services.authority.decide(self._caller, action, self._object, **self._facts)
        return None if decision.allowed else decision.reason

    async def _require(self, action: str) -> None:
        await self._services.authority.require(self._caller, action, self._object, **self._facts)


async def visit(services: Services, caller: Caller, task_id: str) -> Visit:
    return Visit(services, caller, await services.tasks.readable(caller, task_id))

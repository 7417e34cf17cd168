"""The broker's end of a running display."""

import asyncio
import base64
import re
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from broker.config import Config
from broker.config.screen import ScreenConfig
from broker.executor import ProcessError
from broker.plugins import ToolError
from broker.sandbox import backends, proxy
from broker.sandbox.container.arguments import OWN_PYTHON
from broker.sandbox.interface import ProcessSpec, ProtocolFactory
from broker.sandbox.process import Confined, confine
from broker.screen import programs

DESKTOP = "/run/screen/desktop.py"
COMMAND = ("sh", "-c", f"PATH=$PATH:{OWN_PYTHON}/bin exec python3 -I {DESKTOP}")
SYSTEM_SETTINGS = (Path("/etc/fonts"), Path("/etc/X11/app-defaults"))
"""Without the second, a program such as xcalc has no buttons."""
REPLY_TIMEOUT_S = 120
FRAME_INTERVAL_S = 0.1
# Shorter than the blink of a caret.
STILL_S = 0.4
SETTLE_TIMEOUT_S, OPEN_TIMEOUT_S = 4, 12
MAX_TITLE_CHARS = 200
BUTTONS = {"left": 1, "middle": 2, "right": 3}
# X has no key for some control characters, and would take others for Escape or Delete.
UNTYPABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
WHEEL_BUTTONS = {"up": 4, "down": 5, "left": 6, "right": 7}
# X has its own names for these. It knows the rest, such as Tab, Escape and F5, as people write them.
KEY_NAMES = {
    "enter": "Return",
    "esc": "Escape",
    "backspace": "BackSpace",
    "del": "Delete",
    "space": "space",
    "pageup": "Page_Up",
    "pagedown": "Page_Down",
    "cmd": "ctrl",
    "+": "plus",
    "-": "minus",
    "=": "equal",
    **{name.lower(): name for name in ("Return", "Tab", "Escape", "Delete", "Home", "End")},
    **{prefix + name.lower(): name for name in ("Up", "Down", "Left", "Right") for prefix in ("", "arrow")},
    **{f"f{number}": f"F{number}" for number in range(1, 13)},
}


class Frame(NamedTuple):
    """What the display showed at one moment."""

    checksum: int
    jpeg: bytes


class Display:
    """Its methods raise `ToolError` for a request that cannot be met, and `ProcessError` once it has stopped."""

    def __init__(self, process: Confined) -> None:
        self.has_browser_sandbox = False
        self._process, self._numbers = process, count()
        self._asking, self._capturing = asyncio.Lock(), asyncio.Lock()
        self._frame, self._frame_at = Frame(-1, b""), 0.0

    async def frame(self, *, is_fresh: bool = False) -> Frame:
        """All who watch share one capture."""
        async with self._capturing:
            if is_fresh or time.monotonic() - self._frame_at >= FRAME_INTERVAL_S:
                if (checksum := await self._ask("checksum")) != self._frame.checksum:
                    self._frame = Frame(int(checksum), base64.b64decode(await self._ask("picture")))
                self._frame_at = time.monotonic()
            return self._frame

    async def settle(self, timeout_s: float) -> None:
        """Waits until the picture stands still, which it does not while a page loads."""
        started = changed = time.monotonic()
        last = None
        while (now := time.monotonic()) - changed < STILL_S and now - started < timeout_s:
            await asyncio.sleep(FRAME_INTERVAL_S)
            if (checksum := await self._ask("checksum")) != last or await self._ask("is_busy"):
                last, changed = checksum, time.monotonic()

    async def title(self) -> str:
        return str(await self._ask("title"))[:MAX_TITLE_CHARS]

    async def browse(self, url: str) -> None:
        await self._ask("browse", url)

    async def launch(self, command: Sequence[str]) -> None:
        await self._ask("launch", command)

    async def move(self, x: int, y: int) -> None:
        await self._point("mousemove", x, y)

    async def click(self, x: int, y: int, button: str, times: int = 1) -> None:
        await self._point("mousemove", x, y, "click", "--repeat", times, "--delay", 20, BUTTONS[button])

    async def scroll(self, x: int, y: int, direction: str, notches: int) -> None:
        await self._point("mousemove", x, y, "click", "--repeat", notches, "--delay", 20, WHEEL_BUTTONS[direction])

    async def hold_button(self, x: int, y: int, button: str, *, is_down: bool) -> None:
        await self._point("mousemove", x, y, "mousedown" if is_down else "mouseup", BUTTONS[button])
        if not is_down:
            # A browser is slower to pass on a click than the keys that follow it.
            await self._ask("wait_until_idle")

    async def release_buttons(self) -> None:
        await self._point("mouseup", 1, "mouseup", 2, "mouseup", 3)

    async def press(self, keys: Sequence[str]) -> None:
        """Each is a key or a chord, such as `ctrl+a`."""
        chords = (re.split(r"(?<=[^+])\+", chord) for chord in keys)
        await self._ask("press", ["+".join(KEY_NAMES.get(key.lower(), key) for key in chord) for chord in chords])

    async def write(self, text: str) -> None:
        await self._ask("write", UNTYPABLE.sub("", text))

    async def save(self) -> str | None:
        """Ends the browser, and returns a `profile` for another display."""
        profile: str | None = await self._ask("save")
        return profile

    async def _start(self, settings: ScreenConfig, profile: str | None) -> None:
        size = f"{settings.width}x{settings.height}"
        self.has_browser_sandbox = await self._ask("start", size, programs.WINDOW_MANAGER, programs.BROWSER, profile)

    async def _point(self, *commands: object) -> None:
        await self._ask("point", [str(part) for part in commands])

    async def _ask(self, request: str, *arguments: object) -> Any:
        async with self._asking:
            number = next(self._numbers)
            self._process.send(orjson.dumps([number, request, arguments]) + b"\n")
            try:
                async with asyncio.timeout(REPLY_TIMEOUT_S):
                    # The reply to a request that was cancelled comes first.
                    while (line := await self._process.line()) and (reply := orjson.loads(line))["number"] != number:
                        pass
                    if not line:
                        await self._process.wait()
                        raise ProcessError(f"The screen has stopped. {self._process.errors}")
            except TimeoutError:
                raise ProcessError("The screen has stopped answering.") from None
        if "fault" in reply:
            raise ToolError(reply["fault"])
        return reply["result"]


@asynccontextmanager
async def open_display(
    config: Config,
    settings: ScreenConfig,
    scratch: Path,
    listeners: Mapping[int, ProtocolFactory],
    profile: str | None = None,
) -> AsyncIterator[Display]:
    """All that it can write to is in memory, so nothing of it is left when it ends, however it does."""
    (empty := scratch / "screen").mkdir(parents=True, exist_ok=True)
    has_own_settings = backends.choose(config, settings.image).runs_images
    spec = ProcessSpec(
        COMMAND,
        empty,
        scratch,
        image=settings.image,
        env=proxy.ENVIRONMENT,
        mounts=[*settings.mounts, *(path for path in SYSTEM_SETTINGS if not has_own_settings and path.exists())],
        listeners=listeners,
        read_only=["."],
        files={DESKTOP: Path(__file__).with_name("desktop.py").read_text(), **programs.files(settings)},
    )
    async with confine(config, spec) as process:
        display = Display(process)
        await display._start(settings, profile)
        yield display

"""The program in a screen's sandbox. It starts the display, and answers the broker's requests, a line of JSON each.

It runs on whatever Python the sandbox has, so it needs no more than Python 3.8. It prints nothing that is typed.
"""

from __future__ import annotations

import base64
import glob
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

PACKAGES = {
    "Xvfb": "xvfb",
    "xmodmap": "x11-xserver-utils",
    **{name: name for name in ("chromium", "openbox", "scrot", "xdotool")},
}
"""Debian's, by program."""
PROFILE = Path.home() / "browser"
# What holds sign-ins and open tabs. Without its preferences, a profile counts as new and restores neither.
KEPT = ("Preferences", "Cookies", "Local Storage", "Session Storage", "IndexedDB", "Sessions", "Sessions_Encrypted")
MAX_KEPT_BYTES = 8 * 2**20
FRAME_BUFFER, PICTURE = Path("/tmp/Xvfb_screen0"), Path("/tmp/picture.jpg")
READY = Path("/tmp/ready")
JPEG_QUALITY = "80"
START_TIMEOUT_S, COMMAND_TIMEOUT_S, QUIT_TIMEOUT_S, IDLE_TIMEOUT_S = 30, 90, 10, 1
POLL_S = 0.05
TYPING_DELAY_MS = "8"
QUIET: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


class Fault(Exception):
    """A request cannot be met, and the screen goes on."""


class Desktop:
    """Each public method is a request."""

    def __init__(self) -> None:
        self._browser_command: list[str] = []
        self._browser: subprocess.Popen[bytes] | None = None
        self._server: subprocess.Popen[bytes] | None = None
        self._spare_keys: list[str] = []
        self._on_spare_keys: list[str] = []

    def start(self, size: str, window_manager: list[str], browser: list[str], profile: str | None) -> bool:
        """Says whether Chromium can make its own sandbox inside this one."""
        missing = [package for program, package in PACKAGES.items() if not shutil.which(program)]
        if missing:
            raise Fault(f"The screen's sandbox lacks programs. Run `apt install {' '.join(missing)}` for it.")
        command = ["Xvfb", "-displayfd", "1", "-screen", "0", f"{size}x24", "-fbdir", "/tmp", "-noreset"]
        self._server = subprocess.Popen(
            [*command, "-nolisten", "tcp"], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
        )
        assert self._server.stdout
        number = self._server.stdout.readline().decode().strip()
        if not number:
            sys.exit("Xvfb did not start.")
        os.environ["DISPLAY"] = f":{number}"
        keyboard = subprocess.check_output(["xmodmap", "-pke"], text=True)
        self._spare_keys = re.findall(r"keycode +(\d+) =\n", keyboard)[1:]
        # Openbox announces itself before it is ready, and misses a window that opens in between.
        manager = subprocess.Popen([*window_manager, "--startup", f"touch {READY}"], **QUIET)
        _wait_until(READY.exists, manager, "The window manager")
        nests = subprocess.run("unshare --user --map-root-user --pid --net --fork true", shell=True, **QUIET)
        self._browser_command = [*browser, f"--user-data-dir={PROFILE}", *["--no-sandbox"] * bool(nests.returncode)]
        if profile:
            (PROFILE / "Default").mkdir(parents=True)
            subprocess.run(["tar", "-xzC", PROFILE / "Default"], input=base64.b64decode(profile), check=True)
            self.browse("--restore-last-session")
        return not nests.returncode

    def checksum(self) -> int:
        if not self._server or self._server.poll() is not None:
            sys.exit("Xvfb has exited.")
        return zlib.crc32(FRAME_BUFFER.read_bytes())

    def wait_until_idle(self) -> None:
        """Waits a moment for the programs to take in their input."""
        deadline = time.monotonic() + IDLE_TIMEOUT_S
        while time.monotonic() < deadline:
            time.sleep(POLL_S)
            if not self.is_busy():
                return

    def is_busy(self) -> bool:
        """Whether a program is running or wants to. On a loaded machine, a still picture may be only half drawn."""
        for thread in glob.glob("/proc/[0-9]*/task/*/stat"):
            with suppress(OSError, IndexError):
                is_ours = thread.startswith(f"/proc/{os.getpid()}/")
                if not is_ours and Path(thread).read_bytes().rpartition(b") ")[2][0] in b"RD":
                    return True
        return False

    def picture(self) -> str:
        command = ["scrot", "--overwrite", "--silent", "--quality", JPEG_QUALITY, str(PICTURE)]
        subprocess.run(command, check=True, timeout=COMMAND_TIMEOUT_S, **QUIET)
        return base64.b64encode(PICTURE.read_bytes()).decode()

    def title(self) -> str:
        return _xdotool("getactivewindow", "getwindowname").stdout.decode(errors="replace").strip()

    def browse(self, address: str) -> None:
        command = [*self._browser_command, address]
        if self._browser and self._browser.poll() is None:
            # It hands the address to the one that runs, and exits.
            subprocess.run(command, timeout=COMMAND_TIMEOUT_S, **QUIET)
        else:
            self._browser = _open_window(command)

    def launch(self, command: list[str]) -> None:
        if not shutil.which(command[0]):
            raise Fault(f"{command[0]} is not in the screen's sandbox. Install it, or add it to screen.mounts.")
        _open_window(command)

    def point(self, commands: list[str]) -> None:
        _xdotool(*commands)

    def press(self, keys: list[str]) -> None:
        # One at a time, since xdotool takes a later key that is spelt like one of its commands for that command.
        for key in keys:
            # It would also take a number for a key's code, and the spare keys hold part of what a person has typed.
            if re.search(r"(^|\+)\d[^+]", key) or _xdotool("key", "--", key).stderr:
                raise Fault(f"There is no key {key!r}. Use names such as Enter, Tab, Page_Down or ctrl+a.")

    def write(self, text: str) -> None:
        """A character that the keyboard lacks is put on a spare key, and left there.

        xdotool would free the key at once, and a window that is slow to look it up would lose the character.
        """
        start = 0
        for place, character in enumerate(text):
            if not character.isascii() and character not in self._on_spare_keys:
                if len(self._on_spare_keys) == len(self._spare_keys):
                    _type(text[start:place])
                    self.wait_until_idle()
                    start, self._on_spare_keys = place, []
                key, symbol = self._spare_keys[len(self._on_spare_keys)], f"U{ord(character):04X}"
                subprocess.run(["xmodmap", "-"], input=f"keycode {key} = {symbol} {symbol}\n".encode(), check=True)
                self._on_spare_keys.append(character)
        _type(text[start:])

    def save(self) -> str | None:
        """Ends the browser, which then writes its cookies, and returns what is worth keeping of its profile."""
        if not self._browser:
            return None
        # On SIGTERM it would leave without writing its tabs.
        self._browser.send_signal(signal.SIGINT)
        self._browser.wait(QUIT_TIMEOUT_S)
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as archive:
            for name in KEPT:
                if (PROFILE / "Default" / name).exists():
                    archive.add(PROFILE / "Default" / name, name)
        return base64.b64encode(packed.getvalue()).decode() if packed.tell() <= MAX_KEPT_BYTES else None


def _xdotool(*arguments: str, text: str = "") -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(["xdotool", *arguments], input=text.encode(), capture_output=True, timeout=COMMAND_TIMEOUT_S)


def _type(text: str) -> None:
    # On stdin, since anyone on the machine can read a command line.
    typed = _xdotool("type", "--delay", TYPING_DELAY_MS, "--file", "-", text=re.sub("\r?\n", "\r", text))
    if typed.returncode:
        raise Fault("The text could not be typed.")


def _open_window(command: list[str]) -> subprocess.Popen[bytes]:
    before = _windows()
    process = subprocess.Popen(command, **QUIET)
    _wait_until(lambda: bool(_windows() - before), process, command[0])
    return process


def _windows() -> set[bytes]:
    """The active one, and all with a title: a program that takes no keys, such as xclock, never becomes active."""
    titled = _xdotool("search", "--onlyvisible", "--name", ".")
    return {*titled.stdout.split(), *_xdotool("getactivewindow").stdout.split()}


def _wait_until(is_ready: Callable[[], bool], process: subprocess.Popen[bytes], name: str) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while not is_ready():
        if process.poll():
            raise Fault(f"{name} exited with code {process.returncode}.")
        if time.monotonic() > deadline:
            raise Fault(f"{name} has shown nothing in {START_TIMEOUT_S} s.")
        time.sleep(POLL_S)


def main() -> None:
    os.chdir(Path.home())
    desktop = Desktop()
    for line in sys.stdin.buffer:
        number, name, arguments = json.loads(line)
        try:
            reply = {"result": getattr(desktop, name)(*arguments)}
        except Fault as fault:
            reply = {"fault": str(fault)}
        except (subprocess.SubprocessError, OSError, ValueError) as error:
            # Its own text would quote the command.
            sys.exit(f"`{name}` failed with {type(error).__name__}.")
        print(json.dumps({"number": number, **reply}), flush=True)


if __name__ == "__main__":
    main()

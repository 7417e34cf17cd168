"""A developer's machine: an empty HOME, their own copies of the agents, and no network but a way to the broker.

Run as a program inside it, this file is that way: it listens at the broker's port and passes on to a socket outside.
"""

import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

ADAPTERS = {"claude": "claude-code", "codex": "codex", "gemini": "gemini-cli", "opencode": "opencode", "pi": "pi"}
HOME = "/home/dev"
OFFLINE = {"npm_config_offline": "true", "OPENCODE_DISABLE_MODELS_FETCH": "1", "PI_OFFLINE": "1"}


def bridge(listener, connect):
    def pump(source, target):
        with suppress(OSError):
            while data := source.recv(2**16):
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def accept():
        with suppress(OSError):
            while True:
                near, _ = listener.accept()
                try:
                    far = connect()
                except OSError:
                    near.close()
                    continue
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


class Laptop:
    def __init__(self, folder, broker):
        self.home, self.project, self.etc = folder / "home", folder / "home/project", folder / "etc"
        self.env = {"HOME": HOME, "PATH": f"{HOME}/bin:/usr/bin:/bin", "TERM": "xterm-256color", "LANG": "C.UTF-8"}
        self.env |= OFFLINE
        self._port, self._mounts = broker.port, []
        for made in (self.project, self.etc, self.home / "bin"):
            made.mkdir(parents=True)
        self._script("broker", [sys.executable, "-m", "broker"])

    def __enter__(self):
        # A socket's path has to be short.
        self._sockets = tempfile.TemporaryDirectory()
        self._listener = socket.create_server(f"{self._sockets.name}/broker", family=socket.AF_UNIX)
        bridge(self._listener, lambda: socket.create_connection(("127.0.0.1", self._port)))
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self._sockets.cleanup()

    def install(self, agent):
        from broker.routing.executors import adapter_class
        from tests.support import need

        need((adapter := adapter_class(ADAPTERS[agent])()).problem())
        self._mounts += adapter.package.mounts
        self._script(agent, adapter.package.command)

    def write(self, path, text):
        (file := self.home / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)

    def command(self, *argv):
        shared = [Path(__file__).parents[2], Path(sys.prefix), Path(sys.base_prefix), *self._mounts]
        mounts = [("--ro-bind", "/", "/"), *(("--tmpfs", path) for path in ("/tmp", "/run", "/home", "/etc"))]
        mounts += [("--ro-bind-try", path, path) for path in (*shared, *Path("/etc").iterdir())]
        mounts += [("--ro-bind", path, f"/etc/{path.name}") for path in self.etc.iterdir()]
        mounts += [("--bind", self.home, HOME), ("--bind", self._sockets.name, "/run/outside")]
        env = [("--clearenv",), *(("--setenv", *pair) for pair in self.env.items())]
        options = ["--unshare-all", "--uid", "1000", "--die-with-parent", *(p for part in mounts + env for p in part)]
        options += ["--proc", "/proc", "--dev", "/dev", "--chdir", f"{HOME}/project"]
        return [str(part) for part in ("bwrap", *options, sys.executable, "-I", __file__, self._port, *argv)]

    def run(self, *argv, input=""):
        return subprocess.run(self.command(*argv), input=input, capture_output=True, text=True, timeout=150)

    @contextmanager
    def terminal(self, *argv):
        from tests.support import need

        need(None if shutil.which("tmux") else "tmux is missing. Run `apt install tmux`.")
        (script := Path(self._sockets.name, "start")).write_text(f"{shlex.join(self.command(*argv))}; exec sleep 600")
        terminal = Terminal(f"{self._sockets.name}/tmux")
        terminal.tmux("-f", os.devnull, "new-session", "-d", "-x", "200", "-y", "60", "sh", script)
        try:
            yield terminal
        finally:
            terminal.tmux("kill-server")

    def _script(self, name, command):
        self.write(f"bin/{name}", f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        (self.home / "bin" / name).chmod(0o755)


class Terminal:
    def __init__(self, socket_path):
        self._socket = socket_path

    def tmux(self, *args):
        return subprocess.run(["tmux", "-S", self._socket, *args], check=True, capture_output=True, text=True).stdout

    def shows(self, text, timeout_s=60):
        """Waits for it, and returns the screen."""
        from tests.support import eventually

        try:
            return eventually(lambda: text in (screen := self.tmux("capture-pane", "-p")) and screen, timeout_s)
        except AssertionError:
            raise AssertionError(f"{text!r} is not on the screen:\n{self.tmux('capture-pane', '-p')}") from None

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def answer(self, question, *keys):
        """A dialog ignores keys for a moment after it appears."""
        self.shows(question)
        time.sleep(1)
        self.press(*keys, "Enter")

    def enter(self, text):
        self.tmux("send-keys", "-l", text)
        self.shows(text)
        # An Enter right after the text would pass for part of a paste.
        time.sleep(0.5)
        self.press("Enter")


def _outside():
    (connection := socket.socket(socket.AF_UNIX)).connect("/run/outside/broker")
    return connection


if __name__ == "__main__":
    bridge(socket.create_server(("127.0.0.1", int(sys.argv[1]))), _outside)
    sys.exit(subprocess.call(sys.argv[2:]))

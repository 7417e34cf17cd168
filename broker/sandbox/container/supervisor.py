"""The first process in a container. It runs the broker's commands, one at a time, and relays all their streams.

Its stdio is the container's only way out. When its input ends, as it does if the broker is killed, it exits, and the
kernel ends the rest. It needs no more than Python 3.8, and few modules, since some images compile each one anew.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import ctypes
import os
import resource
import select
import stat
import struct
import sys
import time

from broker.sandbox import linux
from broker.sandbox.container import relay

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

SAMPLE_INTERVAL_S = 0.25
PR_SET_DUMPABLE, PR_SET_SECCOMP, SECCOMP_MODE_FILTER = 4, 22, 2
SECCOMP_STEP_BYTES = 8
# Under cgroups v2 and v1.
MEMORY_EVENTS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control")
# Engines leave these writable under a read-only root.
ENGINE_FOLDERS = ("/dev", "/dev/mqueue", "/sys/fs/cgroup")
# What outlasts the process that made it, and what a command would inherit from this one.
KERNEL_STATE = ("sysvipc/shm", "sysvipc/msg", "sysvipc/sem", "self/limits", "self/oom_score_adj")


class Loop:
    """As much of an event loop as the relay needs. Importing asyncio would take longer than all the rest."""

    def __init__(self) -> None:
        self._readers: dict[int, Callable[[], object]] = {}
        self._writers: dict[int, Callable[[], object]] = {}

    def add_reader(self, fd: int, callback: Callable[[], object]) -> None:
        self._readers[fd] = callback

    def add_writer(self, fd: int, callback: Callable[[], object]) -> None:
        self._writers[fd] = callback

    def remove_reader(self, fd: int) -> None:
        self._readers.pop(fd, None)

    def remove_writer(self, fd: int) -> None:
        self._writers.pop(fd, None)

    def run_once(self, timeout_s: float) -> None:
        poll = select.poll()
        for callbacks, event in ((self._readers, select.POLLIN), (self._writers, select.POLLOUT)):
            for fd in callbacks:
                poll.register(fd, event)
        for fd, _ in poll.poll(timeout_s * 1000):
            callback = self._readers.get(fd) or self._writers.get(fd)
            if callback:
                callback()


class Supervisor:
    """Serves the broker until it hangs up."""

    def __init__(self, max_processes: int, scratch: list[str]) -> None:
        self._max_processes, self._loop = max_processes, Loop()
        # What is in these folders now are mount points, and the image's own files.
        self._scratch = {folder: set(os.listdir(folder)) for folder in scratch}
        self._as_new = _lasting_state(scratch)
        self._relay = relay.Relay(self._loop, os.dup(0), os.dup(1), self._obey, sys.exit)
        self._listeners: list[_socket.socket] = []
        self._command = self._earlier_oom_kills = 0
        self._last_stream = relay.STDERR
        exits, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        _signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        self._loop.add_reader(exits, lambda: self._reap(exits))

    def serve(self) -> None:
        self._relay.send(relay.IDLE)
        sampled_at = time.monotonic()
        while True:
            self._loop.run_once(SAMPLE_INTERVAL_S if self._command else 3600)
            if self._command and time.monotonic() - sampled_at >= SAMPLE_INTERVAL_S:
                sampled_at = time.monotonic()
                self._report_usage()

    def _obey(self, kind: int, number: int, payload: bytes) -> None:
        if kind == relay.START:
            ports, *texts = payload.split(b"\0")
            self._start(ports.split(), texts[:number], texts[number:])
        elif kind == relay.KILL:
            _kill_all()
        elif kind == relay.CLEAR:
            self._clear()

    def _start(self, ports: list[bytes], argv: list[bytes], variables: list[bytes]) -> None:
        for port in ports:
            self._listen(int(port))
        self._earlier_oom_kills = _oom_kills()
        stdin, stdout, stderr = os.pipe(), os.pipe(), os.pipe()
        theirs = stdin[0], stdout[1], stderr[1]
        self._command = os.fork()
        if not self._command:
            _become(argv, variables, theirs)
        for fd in theirs:
            os.close(fd)
        self._relay.add_sink(relay.STDIN, stdin[1])
        self._relay.add_source(relay.STDOUT, stdout[0])
        self._relay.add_source(relay.STDERR, stderr[0])

    def _listen(self, port: int) -> None:
        def accept() -> None:
            try:
                fd, _ = listener._accept()  # type: ignore[attr-defined]
            except OSError:
                return
            connection = _socket.socket(fileno=fd)
            connection.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
            self._last_stream += 1
            self._relay.send(relay.CONNECTED, self._last_stream, b"%d" % port)
            self._relay.add_socket(self._last_stream, connection.detach())

        listener = _socket.socket()
        listener.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
        listener.setblocking(False)
        listener.bind(("127.0.0.1", port))
        listener.listen(128)
        self._listeners.append(listener)
        self._loop.add_reader(listener.fileno(), accept)

    def _reap(self, exits: int) -> None:
        os.read(exits, 4096)
        while self._command:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return
            if pid == self._command:
                self._end_all()
                self._report_usage()
                code = os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status)
                self._relay.send(relay.EXITED, code)

    def _report_usage(self) -> None:
        figures = (*linux.census("/proc", self._max_processes), _oom_kills() - self._earlier_oom_kills)
        self._relay.send(relay.USAGE, payload=b"%d %d %d" % figures)

    def _end_all(self) -> None:
        self._command = 0
        try:
            while True:
                _kill_all()
                os.wait()
        except ChildProcessError:
            pass

    def _clear(self) -> None:
        """The next command finds the container as a new one would be, or else this exits and it gets a new one."""
        self._end_all()
        self._relay.drop_streams()
        while self._listeners:
            self._loop.remove_reader(self._listeners[-1].fileno())
            self._listeners.pop().close()
        left = [f"{folder}/{name}" for folder, kept in self._scratch.items() for name in {*os.listdir(folder)} - kept]
        if left and os.spawnvp(os.P_WAIT, "rm", ["rm", "-rf", *left]):
            sys.exit("The last command's temporary files cannot be removed.")
        if _lasting_state(list(self._scratch)) != self._as_new:
            sys.exit("The last command has changed the container.")
        self._relay.send(relay.IDLE)


def _lasting_state(scratch: list[str]) -> set[object]:
    """What one command could change for the next, outside its workspace."""
    state: set[object] = {("priority", os.getpriority(os.PRIO_PROCESS, 0), os.sched_getscheduler(0))}
    for path in filter(os.path.exists, (f"/proc/{name}" for name in KERNEL_STATE)):
        with open(path, "rb") as file:
            state.add((path, file.read()))
    for folder in (*scratch, *ENGINE_FOLDERS):
        if os.access(folder, os.W_OK):
            state.update(_files(folder, os.stat(folder).st_dev))
    return state


def _files(path: str, device: int) -> Iterator[tuple[str, int, int]]:
    """Each with its mode and the time of its last write. What is mounted from elsewhere is left out."""
    found = os.lstat(path)
    if found.st_dev == device:
        yield path, found.st_mode, found.st_mtime_ns if stat.S_ISREG(found.st_mode) else 0
        for name in os.listdir(path) if stat.S_ISDIR(found.st_mode) else ():
            yield from _files(f"{path}/{name}", device)


def _become(argv: list[bytes], variables: list[bytes], stdio: tuple[int, int, int]) -> None:
    try:
        for number, fd in enumerate(stdio):
            os.dup2(fd, number)
        os.setsid()
        # Python ignores these, and the command would inherit that.
        _signal.signal(_signal.SIGPIPE, _signal.SIG_DFL)
        _signal.signal(_signal.SIGXFSZ, _signal.SIG_DFL)
        # The image's own variables stay. The empty ones are there to override the engine's.
        env = {name: value for name, value in os.environb.items() if value}
        env.update(variable.partition(b"=")[::2] for variable in variables)
        os.execvpe(argv[0], argv, env)
    except OSError as error:
        advice = b"Is it in the image or in `mounts`, and on the PATH?"
        os.write(2, b"%s cannot be run in the sandbox: %s. %s\n" % (argv[0], str(error.strerror).encode(), advice))
    finally:
        os._exit(1)


def _kill_all() -> None:
    try:  # noqa: SIM105
        os.kill(-1, _signal.SIGKILL)
    except ProcessLookupError:
        pass


def _oom_kills() -> int:
    for path in filter(os.path.exists, MEMORY_EVENTS):
        with open(path, "rb") as events:
            return sum(int(line.split()[1]) for line in events if line.startswith(b"oom_kill "))
    return 0


def _restrict(max_file_bytes: int, max_cpus: int) -> None:
    """Commands inherit all of it. They run as the same user, so this process must not let itself be traced."""
    for limit, value in ((resource.RLIMIT_FSIZE, max_file_bytes), (resource.RLIMIT_CORE, 0)):
        inherited = resource.getrlimit(limit)[1]
        ceiling = value if inherited == resource.RLIM_INFINITY else min(value, inherited)
        resource.setrlimit(limit, (ceiling, ceiling))
    os.nice(linux.NICENESS)
    cores, rules = linux.shared_cores(max_cpus), linux.seccomp_filter()
    if cores:
        os.sched_setaffinity(0, cores)
    # The first process gets only the signals that it handles.
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    libc = ctypes.CDLL(None)
    libc.prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
    if rules:
        steps = ctypes.create_string_buffer(rules)
        program = struct.pack("HP", len(rules) // SECCOMP_STEP_BYTES, ctypes.addressof(steps))
        libc.prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, program, 0, 0)


if __name__ == "__main__":
    if os.getpid() != 1:
        sys.exit("The supervisor ends every process that it sees, so it must be a container's first.")
    max_processes, max_file_bytes, max_cpus = map(int, sys.argv[1:4])
    _restrict(max_file_bytes, max_cpus)
    Supervisor(max_processes, sys.argv[4:]).serve()

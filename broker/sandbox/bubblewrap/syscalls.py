"""Linux calls that `os` lacks in a Python built against old headers, as conda's is. They raise `OSError`."""

import ctypes
import os
import signal

# The same on every architecture.
PIDFD_SEND_SIGNAL = 424
PIDFD_OPEN = 434
MFD_CLOEXEC = 1

_libc = ctypes.CDLL(None, use_errno=True)


def memory_file() -> int:
    return _checked(_libc.memfd_create(b"file", MFD_CLOEXEC))


def open_process(pid: int) -> int:
    """A descriptor that stays with the process even if its id is reused, and is readable once it has exited."""
    return _checked(_libc.syscall(PIDFD_OPEN, pid, 0))


def kill_process(descriptor: int) -> None:
    _checked(_libc.syscall(PIDFD_SEND_SIGNAL, descriptor, int(signal.SIGKILL), None, 0))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result

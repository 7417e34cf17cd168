"""The limits that both back ends set and read with Linux calls.

A container's supervisor imports this too, on whatever Python its image has. So it needs no more than Python 3.8.
"""

from __future__ import annotations

import errno
import os
import struct

# On a busy core the broker comes first.
NICENESS = 5

# The audit number of each machine, and its numbers for `fallocate` and `sched_setaffinity`.
_MACHINES = {"x86_64": (0xC000003E, 285, 203), "aarch64": (0xC00000B7, 47, 122)}
_LOAD, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_CALL_FIELD, _MACHINE_FIELD = 0, 4
_ALLOW, _ANSWER_ERRNO = 0x7FFF0000, 0x00050000


def seccomp_filter() -> bytes | None:
    """Stops two system calls that would get round the limits.

    `fallocate` takes a whole disk between two samples. Programs cope without it, since some file systems lack it.
    `sched_setaffinity` would take the broker's core. It succeeds, and does nothing.
    """
    if os.uname().machine not in _MACHINES:
        return None
    machine, fallocate, sched_setaffinity = _MACHINES[os.uname().machine]
    # Each step is an operation, how many steps to skip if it holds and if not, and an operand.
    steps = (
        (_LOAD, 0, 0, _MACHINE_FIELD),
        (_IF_EQUAL, 0, 5, machine),
        (_LOAD, 0, 0, _CALL_FIELD),
        (_IF_EQUAL, 0, 1, fallocate),
        (_RETURN, 0, 0, _ANSWER_ERRNO | errno.EOPNOTSUPP),
        (_IF_EQUAL, 0, 1, sched_setaffinity),
        (_RETURN, 0, 0, _ANSWER_ERRNO),
        (_RETURN, 0, 0, _ALLOW),
    )
    return b"".join(struct.pack("=HBBI", *step) for step in steps)


def shared_cores(max_cpus: int | None) -> list[int] | None:
    """All sandboxes share these, so that the others are the broker's however many processes they start."""
    cores = sorted(os.sched_getaffinity(0))
    shared = cores[-(max_cpus or max(len(cores) - 1, 2)) :]
    return None if shared == cores else shared


def census(table: str, max_processes: int) -> tuple[int, int]:
    """The number of processes in a sandbox's /proc, and the bytes of memory that are theirs alone."""
    try:
        pids = [name for name in os.listdir(table) if name.isdigit()]
    except OSError:
        return 0, 0
    return len(pids), sum(_own_pages(f"{table}/{pid}") for pid in pids[:max_processes]) * os.sysconf("SC_PAGESIZE")


def _own_pages(process: str) -> int:
    try:
        with open(f"{process}/statm", "rb") as figures:
            _, resident, shared, *_ = map(int, figures.read().split())
    except (OSError, ValueError):
        return 0
    return resident - shared

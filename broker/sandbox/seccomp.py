"""Two system calls that would get round the sandbox's limits, as a filter for bubblewrap.

`fallocate` takes a whole disk between two samples. Programs cope without it, since some file systems lack it.
`sched_setaffinity` would take the broker's core. It succeeds, and does nothing.
"""

import errno
import platform
import struct

# The audit number of each machine, and its numbers for the two calls.
_MACHINES = {"x86_64": (0xC000003E, 285, 203), "aarch64": (0xC00000B7, 47, 122)}
_LOAD, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_CALL_FIELD, _MACHINE_FIELD = 0, 4
_ALLOW, _ANSWER_ERRNO = 0x7FFF0000, 0x00050000


def program() -> bytes | None:
    if platform.machine() not in _MACHINES:
        return None
    machine, fallocate, sched_setaffinity = _MACHINES[platform.machine()]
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

"""The first program in a sandbox. It sets limits, hands the broker its listening sockets, and becomes the command.

The sandbox has a network of its own, so a socket made here and served from outside is its only way out.
Every start pays for these imports, hence the low-level modules.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import os
import resource
import sys

channel_fd, max_threads, max_file_bytes, ports, *argv = sys.argv[1:]
for limit, value in (
    (resource.RLIMIT_NPROC, int(max_threads)),
    (resource.RLIMIT_FSIZE, int(max_file_bytes)),
    (resource.RLIMIT_CORE, 0),
):
    inherited = resource.getrlimit(limit)[1]
    ceiling = value if inherited == resource.RLIM_INFINITY else min(value, inherited)
    resource.setrlimit(limit, (ceiling, ceiling))

# On a busy core the broker comes first. Where the kernel shares time out by session, only the second has an effect.
NICENESS = 5
os.nice(NICENESS)
try:  # noqa: SIM105
    os.write(os.open("/proc/self/autogroup", os.O_WRONLY), b"%d" % NICENESS)
except OSError:
    pass

listeners = [_socket.socket() for _ in ports.split()]
for listener, port in zip(listeners, ports.split(), strict=True):
    listener.bind(("127.0.0.1", int(port)))
    listener.listen(128)
descriptors = b"".join(listener.fileno().to_bytes(4, sys.byteorder) for listener in listeners)
channel = _socket.socket(fileno=int(channel_fd))
channel.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors)] if listeners else [])
channel.close()

# Python ignores these, and the command would inherit that.
_signal.signal(_signal.SIGPIPE, _signal.SIG_DFL)
_signal.signal(_signal.SIGXFSZ, _signal.SIG_DFL)
try:
    os.execvp(argv[0], argv)
except OSError as error:
    sys.exit(f"{argv[0]} cannot be run in the sandbox: {error.strerror}. Is its folder in `mounts`?")

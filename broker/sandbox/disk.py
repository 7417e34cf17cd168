"""Keeps confined processes from filling the disk that holds the ledger.

A quota needs privileges, so this samples. Free space costs one system call to read. The folders are measured only once
the disk has lost enough for them to be over their limit.
"""

import asyncio
import math
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from broker.config.limits import SandboxConfig
from broker.executor import ProcessError

MEBIBYTE = 2**20
# A disk can run out of files before it runs out of bytes.
BYTES_PER_FILE = 16_384
FASTEST_BYTES_PER_S = 5 * 2**30
FASTEST_FILES_PER_S = 500_000
MAX_RESERVED_SHARE = 0.1
NEARLY_FULL = "The broker's disk is nearly full (sandbox.min_free_disk_mb), so no process may run. Make room on it."


class OutOfDisk(ProcessError):
    """What was written is still there, so another command would only add to it."""


class DiskWatch:
    """Samples free space while confined processes run."""

    def __init__(self, folders: Sequence[Path], limits: SandboxConfig) -> None:
        self._folders, self._limits = folders, limits
        self._taken = _taken(os.statvfs(folders[0]))
        self._unmeasured_bytes, self._room_bytes = 0, MEBIBYTE

    def check_free(self) -> float:
        """Raises `OutOfDisk`. Returns for how many seconds even a fast writer cannot use up half the reserve."""
        disk = os.statvfs(self._folders[0])
        max_bytes = self._limits.min_free_disk_mb * MEBIBYTE
        supplies = (
            (disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize, max_bytes, FASTEST_BYTES_PER_S),
            (disk.f_favail, disk.f_files, max_bytes / BYTES_PER_FILE, FASTEST_FILES_PER_S),
        )
        seconds = math.inf
        # Some file systems have no count of inodes.
        for free, total, most, speed in (supply for supply in supplies if supply[1]):
            reserved = min(most, MAX_RESERVED_SHARE * total)
            if free < reserved:
                raise OutOfDisk(NEARLY_FULL)
            seconds = min(seconds, (free - reserved / 2) / speed)
        return seconds

    async def check_size(self) -> None:
        """Raises `OutOfDisk`."""
        limits, disk = self._limits, os.statvfs(self._folders[0])
        self._unmeasured_bytes += max(_taken(disk) - self._taken, 0)
        self._taken = _taken(disk)
        if self._unmeasured_bytes > self._room_bytes:
            room = limits.max_disk_mb * MEBIBYTE - await asyncio.to_thread(_size, self._folders)
            if room < 0:
                raise OutOfDisk(f"The task's files take over {limits.max_disk_mb} MB (sandbox.max_disk_mb).")
            self._unmeasured_bytes, self._room_bytes = 0, max(room, MEBIBYTE)


def _taken(disk: os.statvfs_result) -> int:
    return (disk.f_blocks - disk.f_bfree) * disk.f_frsize


def _size(folders: Sequence[Path]) -> int:
    listing = subprocess.run(["du", "-sck", *folders], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL).stdout
    return int(listing.split()[-2]) * 1024

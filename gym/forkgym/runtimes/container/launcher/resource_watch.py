"""Enforces a container's limits on memory and disk space by measuring it again and again.

Only cgroups and quotas could enforce them beforehand, and an ordinary user can set up neither.
"""

from __future__ import annotations

import contextlib
import os
import signal
import stat
import time

from . import processes
from .file_trees import BLOCK, Survey

PAGE = os.sysconf("SC_PAGE_SIZE")
SURVEY_SECONDS, SURVEY_SHARE = 2.0, 0.02  # Routine surveys take at most this share of a core.
FULL_DISK_BYTES = 16 << 20


class ResourceWatch:
    """Watches one container, whose changes are in the folder `upper` and take `used` bytes."""

    def __init__(self, upper: int, memory: int, disk: int, used: int) -> None:
        self._upper, self._memory, self._disk = upper, memory, disk
        self._used = self._at_most = used
        self._dying: set[int] = set()
        self._free = self._free_space()
        self._next_survey = time.monotonic() + SURVEY_SECONDS

    def enforce_memory(self) -> bool:
        """Kill the largest processes until the rest fit. Return whether any was killed."""
        pids = processes.pids()
        self._dying &= pids  # On a busy machine, they keep their memory for a while.
        pids -= self._dying
        if sum(map(_resident, pids)) <= self._memory:
            return False
        # The exact figure is slower to get, but counts a page that processes share only once.
        sizes = sorted((_proportional(pid), pid) for pid in pids)
        while sum(size for size, _ in sizes) > self._memory:
            self._dying.add(largest := sizes.pop()[1])
            processes.send(largest, signal.SIGKILL)
        return len(sizes) < len(pids)

    def is_disk_exceeded(self) -> bool:
        """Return whether the container has grown, and is beyond its limit.

        It cannot have grown by more than the disk's free space fell, so most calls read no folder.
        """
        free, began = self._free_space(), time.monotonic()
        self._at_most += max(0, self._free - free)
        self._free = free
        if self._at_most <= max(self._disk, self._used) and began < self._next_survey:
            return False
        before = self._used
        with contextlib.suppress(FileNotFoundError):
            self._used = self._at_most = Survey(self._upper).bytes + _nameless_bytes()
        took = time.monotonic() - began
        self._next_survey = began + max(SURVEY_SECONDS, took / SURVEY_SHARE)
        return self._used > max(self._disk, before)

    def expect_freed_space(self) -> None:
        """Soon measure a container that is beyond its limit, as it may have shrunk."""
        if self._used > self._disk:
            self._next_survey = 0.0

    def is_host_disk_full(self) -> bool:
        disk = os.fstatvfs(self._upper)
        no_inodes = disk.f_files > 0 and disk.f_favail < 16
        return no_inodes or disk.f_bavail * disk.f_frsize < FULL_DISK_BYTES

    def _free_space(self) -> int:
        disk = os.fstatvfs(self._upper)
        return disk.f_bfree * disk.f_frsize + disk.f_ffree * BLOCK


def host_memory_kills() -> bytes:
    """Return the count of the processes that the kernel has killed for lack of memory."""
    return processes.read("vmstat").partition(b"\noom_kill ")[2].partition(b"\n")[0]


def _resident(pid: int) -> int:
    fields = processes.read(f"{pid}/statm").split()
    return int(fields[1]) * PAGE if fields else 0


def _proportional(pid: int) -> int:
    lines = processes.read(f"{pid}/smaps_rollup").splitlines()
    counted = (b"Pss_Anon:", b"Pss_Shmem:", b"SwapPss:")
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(counted))


def _nameless_bytes() -> int:
    """Return the size of the files that are open but deleted, which no folder shows."""
    sizes = {}
    for pid in processes.pids():
        for path in processes.open_files(pid):
            with contextlib.suppress(OSError):
                status = os.stat(path)
                if stat.S_ISREG(status.st_mode) and not status.st_nlink:
                    sizes[status.st_dev, status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())

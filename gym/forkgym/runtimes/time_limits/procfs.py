"""Reads the CPU time of threads and processes from the kernel, and whether they are asleep.

Everything here tolerates a thread or process that has just ended. One that cannot be read is
reported as wanting to run, since nothing shows that it sleeps.
"""

from __future__ import annotations

import ctypes
import functools
import os
import time
from collections.abc import Container
from typing import Literal, NamedTuple

# A task in any other state wants to run: it has a core or waits for one (R), waits for the disk
# or is frozen (D), or has been stopped (T).
ASLEEP = (b"S", b"Z", b"X")
# These are the indexes of fields in the result of `stat`.
STATE, REAPED_USER, REAPED_SYSTEM, NICE, THREADS, POLICY = 0, 13, 14, 16, 17, 38
# These are the numbers of the system calls futex, flock and fcntl.
LOCK_CALLS = {"x86_64": (b"202", b"73", b"72"), "aarch64": (b"98", b"32", b"25")}.get(
    os.uname().machine
)
FUTEX_PRIVATE = 128
TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")

# Calls through PyDLL keep the GIL. Python's own would give it up, and the event loop would then
# queue behind every computing thread three times for each file.
_libc = ctypes.PyDLL(None)


class Activity(NamedTuple):
    """This holds a thread's or process's CPU seconds so far, and whether it wants to run."""

    cpu: float
    busy: bool


def read(path: str) -> bytes:
    """Return the first page of a file under /proc, or no bytes if it cannot be read."""
    descriptor = _libc.open(f"/proc/{path}".encode(), os.O_RDONLY | os.O_CLOEXEC)
    if descriptor < 0:
        return b""
    page = ctypes.create_string_buffer(4096)
    size = _libc.read(descriptor, page, ctypes.c_size_t(len(page)))
    _libc.close(descriptor)
    return page.raw[: max(size, 0)]


def stat(pid: int, thread: int) -> list[bytes]:
    """Return the fields of a thread's `stat` file that follow its name."""
    return read(f"{pid}/task/{thread}/stat").rpartition(b")")[2].split()


def process_cpu(pid: int) -> float:
    """Return the CPU seconds of all threads of a process, including those that have exited."""
    return _cpu_clock(~pid << 3 | 2)  # This is the id that clock_getcpuclockid(pid) returns.


def thread_cpu(thread: int) -> float:
    """Return the CPU seconds of one thread of this process, given its native id."""
    return _cpu_clock(~thread << 3 | 6)


def core_wait(pid: int) -> float:
    """Return the seconds that the main thread has waited for a core, or 0 without schedstat."""
    fields = read(f"{pid}/schedstat").split()
    return int(fields[1]) / 1e9 if fields else 0.0


def threads(pid: int) -> list[int]:
    try:
        if (fields := stat(pid, pid)) and fields[THREADS] == b"1":
            return [pid]
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def children(pid: int, thread: int) -> list[int]:
    return [int(child) for child in read(f"{pid}/task/{thread}/children").split(b" ")[:-1]]


def wants_to_run(pid: int, *, unless_yielding: bool = False) -> bool:
    """Return whether any thread wants to run. `unless_yielding` ignores low-priority threads."""

    def any_awake() -> bool:
        seen = False
        for fields in filter(None, (stat(pid, thread) for thread in threads(pid))):
            if fields[STATE] not in ASLEEP and not (
                unless_yielding and _has_lowered_priority(fields)
            ):
                return True
            seen = True
        return not seen

    before = process_cpu(pid)
    # If the process ran meanwhile, a thread may have passed work to one already checked.
    return any_awake() or (process_cpu(pid) != before and any_awake())


def process_tree(root: int, excluded: Container[int] = (), *, may_park: bool = False) -> Activity:
    """Return the activity of a process and its descendants, skipping `excluded` subtrees.

    With `may_park`, a stopped descendant is idle, because the program may have stopped it itself.
    """
    cpu, busy, pending = 0.0, False, [root]
    while pending:
        fields = stat(pid := pending.pop(), pid)
        is_parked = may_park and pid != root and fields[:1] == [b"T"]
        busy = busy or (not is_parked and wants_to_run(pid))
        if fields:
            reaped = int(fields[REAPED_USER]) + int(fields[REAPED_SYSTEM])
            cpu += process_cpu(pid) + reaped / TICKS_PER_SECOND
            pending += [c for t in threads(pid) for c in children(pid, t) if c not in excluded]
    return Activity(cpu, busy)


def descendants_cpu(root: int) -> float:
    """Return the CPU seconds of a process's descendants, both those that run and those reaped."""
    cpu, pending = 0.0, [root]
    while pending:
        if fields := stat(pid := pending.pop(), pid):
            cpu += (int(fields[REAPED_USER]) + int(fields[REAPED_SYSTEM])) / TICKS_PER_SECOND
            cpu += process_cpu(pid) if pid != root else 0.0
            parents = [pid] if fields[THREADS] == b"1" else threads(pid)
            pending += [child for thread in parents for child in children(pid, thread)]
    return cpu


def own_thread(thread: int, last_cpu: float) -> Activity:
    """Return the activity of a thread of this process. Waiting for the GIL counts as busy.

    Not every kernel says what a thread waits for. But waiting for the GIL wakes a thread every few
    milliseconds, so a thread whose CPU time is still `last_cpu` waits for something else.
    """
    fields, cpu = stat(os.getpid(), thread), thread_cpu(thread)
    asleep = bool(fields) and fields[STATE] in ASLEEP
    return Activity(cpu, not asleep or _waits_for_gil(thread, if_unknown=cpu != last_cpu))


def awaited_lock(pid: int | Literal["self"], thread: int) -> Literal["private", "shared"] | None:
    """Return the kind of lock that a thread waits for. Other processes can hold a shared one."""
    call = read(f"{pid}/task/{thread}/syscall").split()
    if call and LOCK_CALLS:
        if call[0] == LOCK_CALLS[0] and int(call[2], 16) & FUTEX_PRIVATE:
            return "private"
        return "shared" if call[0] in LOCK_CALLS else None
    function = read(f"{pid}/task/{thread}/wchan")
    return "shared" if function.startswith((b"futex", b"locks_", b"flock", b"fcntl")) else None


def _cpu_clock(clock: int) -> float:
    try:
        return time.clock_gettime(clock)
    except OSError:
        return 0.0


def _has_lowered_priority(fields: list[bytes]) -> bool:
    """Return whether a thread has lowered the priority that it inherited from the service."""
    niced = int(fields[NICE]) > os.getpriority(os.PRIO_PROCESS, 0)
    return niced or int(fields[POLICY]) == os.SCHED_IDLE != os.sched_getscheduler(0)


def _waits_for_gil(thread: int, *, if_unknown: bool) -> bool:
    """Detect a wait for the GIL by its address: it lies in `_PyRuntime`, and other locks do not."""
    call = read(f"self/task/{thread}/syscall").split()
    if not call:
        return if_unknown
    return call == [b"running"] or _symbol_at(int(call[1], 16)) == b"_PyRuntime"


@functools.lru_cache(maxsize=256)
def _symbol_at(address: int) -> bytes | None:
    # This is a Dl_info, which holds a file, its address, a symbol and its address.
    found = (ctypes.c_char_p * 4)()
    _libc.dladdr(ctypes.c_void_p(address), found)
    symbol: bytes | None = found[2]
    return symbol

"""What a server and all its descendants use."""

import contextlib
import time

import psutil


def tree(pid: int) -> list[psutil.Process]:
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def cpu_seconds(pid: int) -> float:
    """User and system time, that of ended processes included, once the tree has gone quiet."""
    readings = [-1.0, _cpu_now(pid)]
    while abs(readings[-1] - readings[-2]) > 0.001:
        time.sleep(0.15)
        readings.append(_cpu_now(pid))
    return readings[-1]


def _cpu_now(pid: int) -> float:
    # A live process has a clock of nanoseconds; its collected children are counted in ticks.
    total = 0.0
    for process in tree(pid):
        with contextlib.suppress(psutil.NoSuchProcess, OSError):
            times = process.cpu_times()
            total += times.children_user + times.children_system
            total += time.clock_gettime(~process.pid << 3 | 2)
    return total


def footprint(pid: int) -> dict[str, float]:
    """`memory_mb` divides shared pages among their users, so that the sum is the true one."""
    live = [process for process in tree(pid) if process.status() != psutil.STATUS_ZOMBIE]
    return {
        "processes": len(live),
        "descriptors": sum(process.num_fds() for process in live),
        "memory_mb": sum(process.memory_full_info().pss for process in live) / 1e6,
    }

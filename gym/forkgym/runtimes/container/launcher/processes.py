"""Lists, pauses and kills the processes of a container, from its init."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Collection, Iterator

from .linux import closing

EVERYONE = -1
POLL_SECONDS = 0.0005
ORDERLY_ROUNDS, MOST_ROUNDS = 1000, 20_000
# Programs such as netstat read these. Checking all of /proc/net would add 5% to a start.
NETWORK_TABLES = ("dev", "route", "tcp", "tcp6", "udp", "udp6", "unix")


class Process:
    """Holds what /proc said of one process."""

    def __init__(self, pid: int, fields: list[bytes]) -> None:
        self.pid, self.state, self.parent = pid, fields[0], int(fields[1])
        # A process whose first thread has ended looks like a zombie while its others run.
        self.is_alive = self.state not in (b"Z", b"X") or int(fields[17]) > 1


def read(path: str) -> bytes:
    """Return the start of a file under /proc, or no bytes if its process has ended."""
    try:
        with closing(os.open(f"/proc/{path}", os.O_RDONLY)) as file:
            return os.read(file, 16384)
    except OSError:
        return b""


def pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()} - {1}


def living() -> dict[int, Process]:
    found = (Process(pid, fields) for pid in sorted(pids()) if (fields := _stat(str(pid))))
    return {process.pid: process for process in found if process.is_alive}


def command_line(pid: int) -> str:
    text = read(f"{pid}/cmdline").replace(b"\0", b" ") or read(f"{pid}/comm")
    return text.strip().decode(errors="replace")[:200]


def program(pid: int) -> str:
    return read(f"{pid}/comm").strip().decode(errors="replace")


def is_busy(pid: int) -> bool:
    """Return whether a thread of the process computes, or waits for a core or the disk."""
    return any(_stat(thread)[:1] in ([b"R"], [b"D"]) for thread in _threads(pid))


def open_sockets() -> int:
    fields = read("net/sockstat").split()
    return int(fields[2]) if fields else 0


def is_network_unused() -> bool:
    """Return whether the network has no socket, no past packet and no altered table."""
    counts = read("net/dev").partition(b" lo:")[2].partition(b"\n")[0].split()
    return (
        set(counts) == {b"0"} and not open_sockets() and not any(map(_is_altered, NETWORK_TABLES))
    )


def _is_altered(table: str) -> bool:
    """The network itself keeps the mode and owner that `chmod -R` or `chown -R` gives a table."""
    try:
        status = os.stat(f"/proc/net/{table}")
    except FileNotFoundError:
        return False
    return (status.st_mode & 0o7777, status.st_uid, status.st_gid) != (0o444, 0, 0)


def last_pid() -> int:
    return int(read("loadavg").split()[-1])


def open_files(pid: int) -> list[str]:
    """Return the paths under /proc of a process's descriptors."""
    try:
        return [f"/proc/{pid}/fd/{name}" for name in os.listdir(f"/proc/{pid}/fd")]
    except OSError:
        return []


def send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def kill_all_but(spared: Collection[int]) -> None:
    """Kill all but `spared` and their descendants, and wait for that.

    Nothing is reaped meanwhile, so a fork bomb gets no room to grow again.
    """
    while True:
        table = living()
        victims = [pid for pid in table if not any(p in spared for p in _lineage(pid, table))]
        if not victims:
            return
        for pid in victims:
            send(pid, signal.SIGKILL)
        time.sleep(POLL_SECONDS)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Stop every process for the time of the block.

    Parents stop before their children and go on after them, so that no shell sees a job stop.
    """
    stopped: list[int] = []
    try:
        for attempt in range(MOST_ROUNDS):  # A process that is stuck in the kernel cannot write.
            running = {pid: each for pid, each in living().items() if not _has_stopped(pid)}
            if not running:
                break
            if is_forced := attempt >= ORDERLY_ROUNDS:  # A child keeps waking its parent.
                send(EVERYONE, signal.SIGSTOP)
            for pid, process in running.items():
                if is_forced or process.parent not in running:
                    send(pid, signal.SIGSTOP)
                    stopped += [pid] * (pid not in stopped)
            time.sleep(POLL_SECONDS)
        yield
    finally:
        for pid in reversed(stopped):
            send(pid, signal.SIGCONT)


def _threads(pid: int) -> list[str]:
    try:
        return [f"{pid}/task/{thread}" for thread in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def _has_stopped(pid: int) -> bool:
    return all(map(_is_halted, _threads(pid)))


def _is_halted(thread: str) -> bool:
    state = _stat(thread)[:1]
    if state == [b"D"]:  # The parent of a vfork cannot stop, but cannot run before its child does.
        return any(name in read(f"{thread}/wchan") for name in (b"vfork", b"kernel_clone"))
    return state not in ([b"R"], [b"S"])


def _lineage(pid: int, table: dict[int, Process]) -> Iterator[int]:
    for _ in table:
        if pid not in table:
            return
        yield pid
        pid = table[pid].parent


def _stat(folder: str) -> list[bytes]:
    return read(f"{folder}/stat").rpartition(b")")[2].split()

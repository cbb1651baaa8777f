"""Runs a program as its tiny parent, so that it and all its descendants end with the service.

Run as `python -I -S subreaper.py FD PROGRAM...`. It writes the program's pid, and later its exit
code, as lines to the socket FD. When the other end closes, as it does even after `kill -9`, it
kills every descendant. A parent-death signal could not do this: forks do not inherit it, and an
episode must outlive the task process that it was forked from.
"""

import contextlib
import ctypes
import os
import select
import signal
import sys
import time
from collections.abc import Collection

PR_SET_CHILD_SUBREAPER = 36


def children() -> list[int]:
    found = []
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{name}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


def kill_children(spare: Collection[int] = ()) -> None:
    """Kill each child but those to `spare`, with its process group unless that is ours."""
    for pid in set(children()).difference(spare):
        with contextlib.suppress(ProcessLookupError):
            if (group := os.getpgid(pid)) != os.getpgrp():
                os.killpg(group, signal.SIGKILL)
            os.kill(pid, signal.SIGKILL)


def reap(program: int, channel: int) -> bool:
    """Collect the children that ended, report the program's exit, and say if any is left."""
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return False
        if pid == 0:
            return True
        if pid == program:
            with contextlib.suppress(OSError):
                os.write(channel, b"%d\n" % os.waitstatus_to_exitcode(status))


def main(channel: int, argv: list[str]) -> None:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.set_inheritable(channel, False)
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: None)

    program = os.posix_spawnp(argv[0], argv, os.environ, setpgroup=0)
    for name in os.listdir("/proc/self/fd"):  # What we passed on is the program's alone.
        if int(name) not in (0, 1, 2, channel, woken, wake):
            with contextlib.suppress(OSError):
                os.close(int(name))

    events = select.poll()
    events.register(channel, select.POLLIN)
    events.register(woken, select.POLLIN)
    with contextlib.suppress(OSError):
        os.write(channel, b"%d\n" % program)
    while channel not in dict(events.poll()):
        signals = os.read(woken, 4096)
        reap(program, channel)
        if set(signals) != {signal.SIGCHLD}:
            break

    while reap(program, channel):  # Killing a child hands its own children to us.
        kill_children()
        time.sleep(0.005)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])

"""Detects a standby through which a lost step could pass on what the backend told it.

A fork shares pipes, sockets, shared memory, and the position and flags of each open file with its
parent. Without this check, a policy could try an action, leave the reply there, and crash so that
the action is undone. The service looks from outside, since the sandbox may have been taken over.
"""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from pathlib import Path

# `fcntl` can change these on an open file, and so for every process that holds it.
CHANGEABLE_FLAGS = os.O_APPEND | os.O_NONBLOCK | os.O_DIRECT | os.O_NOATIME | os.O_ASYNC


def may_hold_leaks(standby_pid: int, task_process_pid: int) -> bool:
    """Return whether a standby holds anything shareable that its task process does not.

    It may hold /dev/null and its own socket to the service, unless their flags were changed.
    """
    try:
        held, inherited = _descriptors(standby_pid), _descriptors(task_process_pid)
        not_null = Counter(target for target in held.values() if target != os.devnull)
        own = list((not_null - Counter(inherited.values())).elements())
        return (
            len(own) > 1
            or not all(target.startswith("socket:") for target in own)
            or any(
                _flags(standby_pid, number) & CHANGEABLE_FLAGS
                for number, target in held.items()
                if target in (os.devnull, *own)
            )
            or not _shared_maps(standby_pid) <= _shared_maps(task_process_pid)
        )
    except OSError:
        return True


def _descriptors(pid: int) -> dict[str, str]:
    """Return what each descriptor of a process leads to."""
    targets = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        # A task process may be forking for other episodes, and then closes their sockets.
        with contextlib.suppress(FileNotFoundError):
            targets[link.name] = os.readlink(link)
    return targets


def _flags(pid: int, number: str) -> int:
    info = Path(f"/proc/{pid}/fdinfo/{number}").read_text()
    return int(info.partition("flags:")[2].split()[0], 8)


def _shared_maps(pid: int) -> set[str]:
    maps = Path(f"/proc/{pid}/maps").read_text(errors="replace").splitlines()
    return {line for line in maps if line.endswith("/dev/zero (deleted)")}

"""Chooses the host's user and group ids that stand for those inside containers.

Root in a container is never the host's root, whom the kernel exempts from the limit on processes.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pwd
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

IDS = 65536
FEWEST_IDS = 1002  # A smaller range would lack an image's first ordinary users.
FIRST_ID_FOR_ROOT = 1_000_000_000  # useradd gives out ranges only below 600,100,000.
ENTER_SCRIPT = Path(__file__).with_name("launcher") / "enter_user_namespace.py"

Extent = tuple[int, int, int]
"""An extent is a line of `uid_map`: the first id inside, the first id outside, and a count."""


class IdMapping(NamedTuple):
    """A mapping gives containers the ids below `size`. Only the launcher has any further ones."""

    kind: Literal["root", "range", "single"]
    size: int
    users: tuple[Extent, ...]
    groups: tuple[Extent, ...]

    @property
    def name(self) -> str:
        """Return a folder name that differs between mappings that cannot share layers."""
        owners = (extent[1] for extent in (*self.users[:2], *self.groups[:2]))
        return "-".join(map(str, ("ids", self.size, *owners)))


@functools.cache
def id_mapping() -> IdMapping:
    uid, gid = os.geteuid(), os.getegid()
    if uid == 0:
        users, groups = _extents_for_root("uid_map"), _extents_for_root("gid_map")
        if users and groups:
            return IdMapping("root", min(users[0][2], groups[0][2]), users, groups)
    elif shutil.which("newuidmap") and shutil.which("newgidmap"):
        user_range, group_range = _subordinate("/etc/subuid"), _subordinate("/etc/subgid")
        if user_range and group_range:
            size = 1 + min(user_range[2], group_range[2])
            return IdMapping("range", size, ((0, uid, 1), user_range), ((0, gid, 1), group_range))
    return IdMapping("single", 1, ((0, uid, 1),), ((0, gid, 1),))


def as_container_root(command: Sequence[str]) -> list[str]:
    """Return a command that runs `command` as the owner of all layers, with the host's files."""
    mapping = id_mapping()
    maps = (
        ",".join(" ".join(map(str, extent)) for extent in extents)
        for extents in (mapping.users, mapping.groups)
    )
    return [sys.executable, "-I", "-S", str(ENTER_SCRIPT), mapping.kind, *maps, *command]


def _extents_for_root(file: str) -> tuple[Extent, ...]:
    """Map unused ids first, and above them the owners of the files that the launcher must reach."""
    lines = [line.split() for line in Path("/proc/self", file).read_text().splitlines()]
    count, first = max((int(count), int(first)) for first, _, count in lines)
    if first == 0 and count >= FIRST_ID_FOR_ROOT + IDS:
        return (0, FIRST_ID_FOR_ROOT, IDS), (IDS, 0, FIRST_ID_FOR_ROOT)
    # The service is itself in a user namespace, as in a rootless container.
    size = min(IDS, first + count - max(first, 1))
    return ((0, max(first, 1), size), (size, 0, 1)) if size >= FEWEST_IDS else ()


def _subordinate(file: str) -> Extent | None:
    with contextlib.suppress(OSError, KeyError):  # newuidmap refuses a user who has no name.
        names = (pwd.getpwuid(os.geteuid()).pw_name, str(os.geteuid()))
        for line in Path(file).read_text(errors="replace").splitlines():
            with contextlib.suppress(ValueError):
                owner, first, count = line.split(":")
                if owner in names and int(count) >= FEWEST_IDS:
                    return 1, int(first), min(int(count), IDS - 1)
    return None

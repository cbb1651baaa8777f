"""Lets a container rename the folders that a fork has frozen into a lower layer.

An overlay without privileges refuses to rename a lower folder, so `os.rename` would work before a
fork and fail after it. In a container with frozen layers, each rename therefore waits for the
init, which first moves such a folder back into the upper layer. A folder of the image stays as it
is, since it could not be renamed before the fork either.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct

from . import file_trees, linux, processes, seccomp
from .layers import Layers
from .linux import FOLDER, closing, open_inside

RECEIVE, SEND, CONTINUE = 0xC0502100, 0xC0182101, 1
NOTIFICATION = struct.Struct("QIIiIQ6Q")
PLAIN_RENAME = seccomp.RENAMES["rename"][linux.COLUMN or 0]
EXCHANGE = 2


class InexactFork(Exception):
    """The container no longer behaves as it would have without a fork."""


class FrozenRenames:
    """Answers the renames of all processes that the init starts from now on."""

    def __init__(self, renames: seccomp.Filter, root: int, layers: Layers) -> None:
        self._root, self._layers = root, layers
        self.listener = renames.install(seccomp.NEW_LISTENER)

    def answer(self) -> None:
        notification = bytearray(NOTIFICATION.size)
        try:
            fcntl.ioctl(self.listener, RECEIVE, notification)
        except (FileNotFoundError, InterruptedError):  # A signal has ended the call.
            return
        identifier, thread, _, number, _, _, *arguments = NOTIFICATION.unpack(notification)
        if number == PLAIN_RENAME:
            moved = [(linux.CWD, arguments[0])]
        else:
            swaps = number == linux.RENAMEAT2 and arguments[4] & EXCHANGE
            moved = [(arguments[0], arguments[1]), (arguments[2], arguments[3])][: 1 + bool(swaps)]
        try:
            for folder, address in moved:
                if path := self._frozen_folder(thread, folder, address):
                    self._thaw(path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                fcntl.ioctl(self.listener, SEND, struct.pack("QqiI", identifier, 0, 0, CONTINUE))

    def _frozen_folder(self, thread: int, folder: int, address: int) -> str | None:
        """Return the full path that the thread renames, if that is a frozen folder."""
        try:
            with closing(os.open(f"/proc/{thread}/mem", os.O_RDONLY)) as memory:
                path = os.fsdecode(os.pread(memory, 4096, address).partition(b"\0")[0])
            if path.startswith("/"):
                start = "root"
            else:
                is_cwd = folder & 0xFFFFFFFF == linux.CWD & 0xFFFFFFFF
                start = "cwd" if is_cwd else f"fd/{folder & 0xFFFFFFFF}"
            path = f"/proc/{thread}/{start}/{path.rstrip('/')}"
            with closing(os.open(path, FOLDER | os.O_PATH | os.O_NOFOLLOW)) as found:
                if os.fstat(found).st_dev != os.fstat(self._root).st_dev:
                    return None
                path = os.readlink(f"/proc/self/fd/{found}")
            entry = self._layers.merged().find(path)
        except (OSError, OverflowError):  # It is no folder, and the kernel will say so if it must.
            return None
        lowest = entry.layers[-1] if entry else None
        return path if lowest in self._layers.frozen else None

    def _thaw(self, path: str) -> None:
        """Replace the folder with a new one, and move all its files there."""
        above, _, name = path.rpartition("/")
        scratch = f".thawing-{os.urandom(8).hex()}"
        if _is_in_use(path):
            raise InexactFork(
                f"A command renamed {path} while a process was in it, which is not possible after "
                "a fork of a container with many changes."
            )
        with closing(open_inside(self._root, above or "/", FOLDER, linux.NO_LINKS)) as parent:
            with (
                closing(file_trees.open_folder(parent, name)) as old,
                closing(file_trees.make_folder(parent, scratch)) as new,
            ):
                file_trees.mirror(old, new, lambda at, entry, _, to: _rename(at, entry, to, entry))
            file_trees.remove(parent, name)
            _rename(parent, scratch, parent, name)


def _is_in_use(path: str) -> bool:
    """Return whether a process holds a folder at or below `path`, and would be left behind."""
    for pid in processes.pids():
        for link in (f"/proc/{pid}/cwd", *processes.open_files(pid)):
            with contextlib.suppress(OSError):
                if f"{os.readlink(link)}/".startswith(f"{path}/") and os.path.isdir(link):
                    return True
    return False


def _rename(folder: int, name: str, to: int, new_name: str) -> None:
    linux.call("syscall", linux.RENAMEAT2, folder, name, to, new_name, 0, seccomp.UNWATCHED)

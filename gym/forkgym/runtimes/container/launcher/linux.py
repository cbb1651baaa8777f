"""Wraps the system calls for namespaces and mounts, which the standard library lacks."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import signal
import struct
from collections.abc import Iterable, Iterator

NEW_MOUNTS, NEW_HOSTNAME, NEW_IPC = 0x20000, 0x4000000, 0x8000000
NEW_USERS, NEW_PIDS, NEW_NETWORK = 0x10000000, 0x20000000, 0x40000000
READ_ONLY, NO_SUID, NO_DEVICES, NO_EXEC, BIND, RECURSIVE = 1, 2, 4, 8, 0x1000, 0x4000
PRIVATE, SLAVE = 0x40000, 0x80000
NO_MAGIC_LINKS, NO_LINKS, IN_ROOT = 2, 4, 16
SET_PARENT_DEATH_SIGNAL, SET_DUMPABLE, KEEP_CAPABILITIES, SET_NAME = 1, 4, 8, 15
DROP_FROM_BOUNDING_SET, ADOPT_ORPHANS, AMBIENT = 24, 36, 47
FOLDER = os.O_RDONLY | os.O_DIRECTORY
CWD, EMPTY_PATH, WHOLE_TREE = -100, 0x1000, 0x8000

SIGCHLD, SIGPIPE, SHARE_MEMORY = int(signal.SIGCHLD), int(signal.SIGPIPE), 0x100

MACHINES = ("x86_64", "aarch64")
COLUMN = MACHINES.index(os.uname().machine) if os.uname().machine in MACHINES else None
CLONE, PIVOT_ROOT, SECCOMP, RENAMEAT2 = ((56, 155, 317, 316), (220, 41, 277, 276))[COLUMN or 0]
SIGACTION = (13, 134)[COLUMN or 0]
# Calls that were added since Linux 5.1 have the same number on every machine.
OPEN_TREE, MOVE_MOUNT, FSOPEN, FSCONFIG, FSMOUNT = 428, 429, 430, 431, 432
CLOSE_RANGE, OPENAT2, MOUNT_SETATTR = 436, 437, 442

_libc = ctypes.PyDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long
# Looking these up once, in the zygote, saves each container the work.
_FUNCTIONS = {
    name: getattr(_libc, name)
    for name in (
        *("syscall", "clone", "mount", "umount2", "unshare", "setns", "prctl", "capset"),
        *("signal", "signalfd", "sigprocmask"),
    )
}
_PAUSE = ctypes.cast(_libc.pause, ctypes.c_void_p).value or 0
_SPARE_MEMORY = ctypes.create_string_buffer(16384)
SPARE_STACK = (ctypes.addressof(_SPARE_MEMORY) + len(_SPARE_MEMORY)) & ~15
_ONLY_SIGCHLD = struct.pack("Q120x", 1 << SIGCHLD - 1)
_NOT_FOR_STOPS = struct.pack("4Q", signal.SIG_DFL, 1, 0, 0)  # The flag is SA_NOCLDSTOP.


class Refused(Exception):
    """The host does not allow a step that every container needs."""


@contextlib.contextmanager
def step(what: str) -> Iterator[None]:
    """Name a step of the setup, so that the service can tell which setting forbids it."""
    try:
        yield
    except OSError as error:
        raise Refused(f"cannot {what}: {error.strerror}") from None


class closing:
    """Closes a descriptor at the end of a block."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def __enter__(self) -> int:
        return self._descriptor

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)


def _for_c(argument: int | str | bytes | None) -> ctypes.c_long | bytes | None:
    if isinstance(argument, int):
        return ctypes.c_long(argument)
    return os.fsencode(argument) if isinstance(argument, str) else argument


def call(function: str, *arguments: int | str | bytes | None) -> int:
    result: int = _FUNCTIONS[function](*map(_for_c, arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def clone(namespaces: int = 0) -> int:
    """Fork into new namespaces. This skips Python's own preparations, which only threads need."""
    return call("syscall", CLONE, namespaces | SIGCHLD, 0, 0, 0, 0)


def clone_idle(namespaces: int) -> int:
    """Start a process that only holds new namespaces. It shares our memory, which costs nothing."""
    return call("clone", _PAUSE, SPARE_STACK, namespaces | SHARE_MEMORY | SIGCHLD, 0)


def reset_signals() -> None:
    """Undo what Python and `child_exits` did to the signals, which a program would inherit."""
    call("signal", SIGPIPE, 0)
    call("sigprocmask", 1, _ONLY_SIGCHLD, None)


def stop_ignoring_reserved_signals() -> None:
    """Reset the two signals that glibc lets no program change, and that `make` leaves ignored."""
    action = ctypes.create_string_buffer(32)
    for number in (32, 33):
        call("syscall", SIGACTION, number, None, ctypes.addressof(action), 8)
        if struct.unpack_from("P", action)[0] == signal.SIG_IGN:
            call("syscall", SIGACTION, number, bytes(32), None, 8)


def drop_from_bounding_set(capabilities: Iterable[int]) -> None:
    drop = _FUNCTIONS["prctl"]
    for capability in capabilities:
        if drop(DROP_FROM_BOUNDING_SET, capability):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def prctl(option: int, first: int | str, second: int = 0) -> None:
    call("prctl", option, first, second, 0, 0)


def set_title(title: str) -> None:
    """Change what `ps` shows. A task's `pgrep -f python` must not find its container's init."""
    start, end = _command_line_addresses()
    ctypes.memmove(start, title.encode().ljust(end - start, b"\0"), end - start)
    prctl(SET_NAME, title)


@functools.cache
def _command_line_addresses() -> tuple[int, int]:
    with open("/proc/self/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
    return int(fields[45]), int(fields[46])


def child_exits() -> int:
    """Return a descriptor that becomes readable when a child of this process ends."""
    call("sigprocmask", 0, _ONLY_SIGCHLD, None)
    call("syscall", SIGACTION, SIGCHLD, _NOT_FOR_STOPS, None, 8)
    return call("signalfd", -1, _ONLY_SIGCHLD, os.O_CLOEXEC | os.O_NONBLOCK)


def reap(exits: int) -> dict[int, int]:
    """Return the status of each child that has ended, as a shell would report it."""
    statuses = {}
    with contextlib.suppress(BlockingIOError):
        os.read(exits, 4096)
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            code = os.waitstatus_to_exitcode(ended[1])
            statuses[ended[0]] = code if code >= 0 else 128 - code
    return statuses


def close_all_but(*kept: int) -> None:
    first = 0
    for descriptor in (*sorted(kept), 1 << 30):
        if first < descriptor:
            call("syscall", CLOSE_RANGE, first, descriptor - 1, 0)
        first = descriptor + 1


def open_inside(root: int, path: str, flags: int, resolve: int = NO_MAGIC_LINKS) -> int:
    """Open `path` as if `root` were the root, so that no link leads out of it."""
    if "\0" in path:
        raise OSError(22, "A path cannot hold a null character")
    mode = 0o600 if flags & os.O_CREAT else 0
    how = struct.pack("QQQ", flags | os.O_CLOEXEC, mode, IN_ROOT | resolve)
    for _ in range(1000):  # The kernel asks for a retry if anything was renamed or mounted.
        with contextlib.suppress(BlockingIOError):
            return call("syscall", OPENAT2, root, path, how, len(how))
    return call("syscall", OPENAT2, root, path, how, len(how))


def mount(kind: str, target: str, flags: int = 0, options: str | None = None) -> None:
    call("mount", kind, target, kind, flags, options)


def bind(source: str, target: str) -> None:
    call("mount", source, target, None, BIND | RECURSIVE, None)


def unmount(target: str) -> None:
    call("umount2", target, 2)  # It is detached at once, and freed when nothing uses it.


def restrict(folder: int, path: str, attributes: int) -> None:
    """Add `attributes`, such as `READ_ONLY`, to a mount and to all mounts below it."""
    change = struct.pack("QQQQ", attributes, 0, PRIVATE, 0)
    call("syscall", MOUNT_SETATTR, folder, path, EMPTY_PATH | WHOLE_TREE, change, len(change))


def detached_bind(folder: int) -> int:
    """Return a bind mount of `folder` that `attach` can place, even in another namespace."""
    return call("syscall", OPEN_TREE, folder, "", 1 | os.O_CLOEXEC | EMPTY_PATH | WHOLE_TREE)


def detached_tmpfs(size: int) -> int:
    with closing(call("syscall", FSOPEN, "tmpfs", 1)) as context:
        call("syscall", FSCONFIG, context, 1, "size", str(size), 0)
        call("syscall", FSCONFIG, context, 6, None, None, 0)
        return call("syscall", FSMOUNT, context, 1, NO_SUID | NO_DEVICES)


def attach(detached: int, target: int) -> None:
    call("syscall", MOVE_MOUNT, detached, "", target, "", 0x44)  # Both paths are empty.

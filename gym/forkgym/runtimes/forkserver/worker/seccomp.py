"""Builds a seccomp filter that allows only the system calls that computing in Python needs."""

import ctypes
import errno
import fcntl
import os
import socket
import struct
import termios

from forkgym.runtimes.forkserver.worker.syscalls import syscall

# These are each call's numbers on x86_64 and aarch64, with None where it does not exist.
# fmt: off
ALLOWED: dict[str, tuple[int, int | None]] = {
    "read": (0, 63), "write": (1, 64), "readv": (19, 65), "writev": (20, 66), "pread64": (17, 67),
    "close": (3, 57), "lseek": (8, 62), "dup": (32, 23), "dup2": (33, None), "dup3": (292, 24),
    "pipe2": (293, 59), "getdents64": (217, 61), "getcwd": (79, 17),
    "stat": (4, None), "fstat": (5, 80), "lstat": (6, None), "newfstatat": (262, 79),
    "statx": (332, 291), "access": (21, None), "faccessat": (269, 48), "faccessat2": (439, 439),
    "readlink": (89, None), "readlinkat": (267, 78),
    "mmap": (9, 222), "mprotect": (10, 226), "munmap": (11, 215), "mremap": (25, 216),
    "madvise": (28, 233), "brk": (12, 214),
    "rt_sigaction": (13, 134), "rt_sigprocmask": (14, 135), "rt_sigreturn": (15, 139),
    "sigaltstack": (131, 132), "pause": (34, None), "rt_sigsuspend": (130, 133),
    "alarm": (37, None), "getitimer": (36, 102), "setitimer": (38, 103),
    "nanosleep": (35, 101), "clock_nanosleep": (230, 115), "clock_gettime": (228, 113),
    "clock_getres": (229, 114), "gettimeofday": (96, 169), "time": (201, None),
    "times": (100, 153), "getrusage": (98, 165),
    "futex": (202, 98), "set_robust_list": (273, 99), "rseq": (334, 293),
    "sched_getaffinity": (204, 123), "restart_syscall": (219, 128),
    "exit": (60, 93), "exit_group": (231, 94), "wait4": (61, 260), "waitid": (247, 95),
    "getpid": (39, 172), "getppid": (110, 173), "gettid": (186, 178), "getuid": (102, 174),
    "geteuid": (107, 175), "getgid": (104, 176), "getegid": (108, 177), "uname": (63, 160),
    "getrandom": (318, 278),
    "poll": (7, None), "ppoll": (271, 73), "select": (23, None), "pselect6": (270, 72),
    "epoll_create1": (291, 20), "epoll_ctl": (233, 21), "epoll_wait": (232, None),
    "epoll_pwait": (281, 22),
    "sendto": (44, 206), "recvfrom": (45, 207), "sendmsg": (46, 211), "recvmsg": (47, 212),
    "getsockname": (51, 204), "getsockopt": (55, 209),
}
INSPECTED: dict[str, tuple[int, int | None]] = {
    "openat": (257, 56), "socketpair": (53, 199), "fcntl": (72, 25), "ioctl": (16, 29),
    "prlimit64": (302, 261), "clone": (56, 220), "clone3": (435, 435), "sched_yield": (24, 124),
}
# fmt: on
# Each machine has its column in the tables above, its audit code, and its number for seccomp.
MACHINES = {"x86_64": (0, 0xC000003E, 317), "aarch64": (1, 0xC00000B7, 277)}

LOAD, AND, IF_EQUAL, IF_AT_LEAST, IF_ANY_BIT, RETURN = 0x20, 0x54, 0x15, 0x35, 0x45, 0x06
ALLOW, ASK_SERVICE, FAIL_WITH = 0x7FFF0000, 0x7FC00000, 0x00050000
REFUSE = FAIL_WITH | errno.EPERM
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
NEW_NAMESPACES = 0x7E020000
CLONE_VFORK = 0x4000  # Its caller would sleep in a state that looks like waiting for the disk.
NEW_LISTENER = 8
MAX_COMPARISONS_IN_A_ROW = 12

# An instruction is an operation, the jump if true, the jump if false, and a constant.
Instruction = tuple[int, int, int, int]


def give(verdict: int) -> list[Instruction]:
    """Return the instructions that end the filter with a verdict."""
    return [(RETURN, 0, 0, verdict)]


def when(value: int, then: list[Instruction]) -> list[Instruction]:
    """Return instructions that run `then` only if the loaded word equals `value`."""
    return [(IF_EQUAL, 0, len(then), value), *then]


def _argument(index: int) -> list[Instruction]:
    return [(LOAD, 0, 0, 16 + 8 * index)]


def _only(*values: int) -> list[Instruction]:
    return [step for value in values for step in when(value, give(ALLOW))] + give(REFUSE)


def _refuse_bits(bits: int, otherwise: int) -> list[Instruction]:
    return [(IF_ANY_BIT, 0, 1, bits), *give(REFUSE), *give(otherwise)]


def _inspections(gated: bool) -> dict[str, list[Instruction]]:
    """Return the rules of the system calls whose verdict depends on their arguments."""
    plain_fcntls = (fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_SETFL, fcntl.F_DUPFD)
    return {
        "openat": _argument(2) + _refuse_bits(WRITING, ALLOW),
        # asyncio needs a socket pair. A datagram pair could send to other sockets, so only stream
        # pairs are allowed.
        "socketpair": [*_argument(1), (AND, 0, 0, 0xF), *_only(socket.SOCK_STREAM)],
        # F_SETOWN and its twin among the ioctls would signal another process.
        "fcntl": _argument(1) + _only(*plain_fcntls, fcntl.F_DUPFD_CLOEXEC),
        "ioctl": _argument(1) + _only(termios.FIONBIO, termios.FIOCLEX, termios.FIONCLEX),
        "prlimit64": _argument(0) + _only(0),
        "clone": _argument(0)
        + _refuse_bits(NEW_NAMESPACES | CLONE_VFORK, ASK_SERVICE if gated else ALLOW),
        # clone3 keeps its flags in memory, where a filter cannot look. On ENOSYS, libc falls back
        # to clone.
        "clone3": give(FAIL_WITH | errno.ENOSYS),
        # This succeeds but does nothing. A loop that kept yielding would outlast any limit.
        "sched_yield": give(FAIL_WITH | 0),
    }


def _machine() -> tuple[int, int, int]:
    name = os.uname().machine
    if name not in MACHINES:
        raise OSError(errno.ENOSYS, f"no seccomp filter for {name}")
    return MACHINES[name]


def allowlist(gated: bool) -> list[Instruction]:
    """Return the filter's program. With `gated`, each fork or new thread asks the service."""
    column, architecture, _ = _machine()
    program = [(LOAD, 0, 0, 4), (IF_EQUAL, 1, 0, architecture), *give(REFUSE), (LOAD, 0, 0, 0)]
    verdicts = dict.fromkeys(ALLOWED, give(ALLOW)) | _inspections(gated)
    rules = [
        (number, verdicts[name])
        for name, numbers in (ALLOWED | INSPECTED).items()
        if (number := numbers[column]) is not None
    ]
    return program + _search(sorted(rules))


def _search(rules: list[tuple[int, list[Instruction]]]) -> list[Instruction]:
    """Return a binary search for the loaded call's rule, which refuses a call that has none.

    The kernel runs a new filter on every system call's number, so each sandbox pays for its depth.
    """
    if len(rules) <= MAX_COMPARISONS_IN_A_ROW:
        return [step for rule in rules for step in when(*rule)] + give(REFUSE)
    middle = len(rules) // 2
    lower, upper = _search(rules[:middle]), _search(rules[middle:])
    return [(IF_AT_LEAST, len(lower), 0, rules[middle][0]), *lower, *upper]


class Filter:
    """A filter is assembled in the zygote, so that a fork only has to install it."""

    def __init__(self, program: list[Instruction], gated: bool = False) -> None:
        self._code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in program))
        self._header = struct.pack("HP", len(program), ctypes.addressof(self._code))
        self._number = _machine()[2]
        self._gated = gated

    def install(self) -> int | None:
        """Apply the filter to this process and its forks, and return its listener if gated."""
        result = syscall(self._number, 1, NEW_LISTENER if self._gated else 0, self._header)
        return result if self._gated else None

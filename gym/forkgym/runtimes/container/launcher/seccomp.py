"""Builds the seccomp filters of a container.

Its programs are arbitrary, so the main filter lists what is refused: the calls that make
namespaces or mounts, and those that expose much of the kernel or reach beyond a namespace. Calls
that are newer than the list, and those of other architectures, appear not to exist.
"""

from __future__ import annotations

import _socket
import ctypes
import errno
import struct

from . import linux

# These are each call's numbers on x86_64 and aarch64, with None where it does not exist.
# fmt: off
REFUSED = {
    "mount": (165, 40), "umount2": (166, 39), "pivot_root": (155, 41), "setns": (308, 268),
    "open_tree": (428, 428), "move_mount": (429, 429), "fsopen": (430, 430),
    "fsconfig": (431, 431), "fsmount": (432, 432), "fspick": (433, 433),
    "mount_setattr": (442, 442), "open_by_handle_at": (304, 265),
    "add_key": (248, 217), "request_key": (249, 218), "keyctl": (250, 219),
    "bpf": (321, 280), "perf_event_open": (298, 241), "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425), "io_uring_enter": (426, 426), "io_uring_register": (427, 427),
    "fanotify_init": (300, 262), "syslog": (103, 116), "acct": (163, 89), "reboot": (169, 142),
    "quotactl": (179, 60), "quotactl_fd": (443, 443), "swapon": (167, 224), "swapoff": (168, 225),
    "init_module": (175, 105), "finit_module": (313, 273), "delete_module": (176, 106),
    "kexec_load": (246, 104), "kexec_file_load": (320, 294), "memfd_secret": (447, 447),
    "iopl": (172, None), "ioperm": (173, None), "modify_ldt": (154, None), "uselib": (134, None),
}
# `sync` would stall every episode, and a container's files do not outlive a crash anyway.
SKIPPED = {"sync": (162, 81)}
# With one id these would fail, and tar, dpkg and pip with them.
SKIPPED_WITH_ONE_ID = {
    "chown": (92, None), "fchown": (93, 55), "lchown": (94, None), "fchownat": (260, 54),
    "setgroups": (116, 159),
}
INSPECTED = {
    "clone": (56, 220), "unshare": (272, 97), "clone3": (435, 435), "socket": (41, 198),
    "socketpair": (53, 199), "prlimit64": (302, 261),
}
RENAMES = {"rename": (82, None), "renameat": (264, 38), "renameat2": (316, 276)}
# fmt: on
NEWEST_KNOWN_CALL = 456
ARCHITECTURE = (0xC000003E, 0xC00000B7)[linux.COLUMN or 0]
NAMESPACES = 0x7E020080
FAMILIES = (_socket.AF_UNIX, _socket.AF_INET, _socket.AF_INET6, _socket.AF_NETLINK)
UNWATCHED = 0x666F726B
"""A rename whose unused sixth argument has this value is not reported. The init uses that."""

LOAD, IF_EQUAL, IF_GREATER, IF_ANY_BIT, RETURN = 0x20, 0x15, 0x25, 0x45, 0x06
NUMBER, ARCH, ARGUMENTS = 0, 4, 16
ALLOW, REPORT, FAIL_WITH = 0x7FFF0000, 0x7FC00000, 0x00050000
NEW_LISTENER = 8

Program = list[tuple[int, int, int, int]]


class Filter:
    """A filter is assembled in the zygote, so that a container only has to install it."""

    def __init__(
        self, rules: list[tuple[tuple[int, int | None], Program]], if_unknown: int
    ) -> None:
        program = [(LOAD, 0, 0, ARCH), (IF_EQUAL, 1, 0, ARCHITECTURE), *_give(if_unknown)]
        program += [(LOAD, 0, 0, NUMBER), *_when(IF_GREATER, NEWEST_KNOWN_CALL, _give(if_unknown))]
        for numbers, rule in rules:
            if (number := numbers[linux.COLUMN or 0]) is not None:
                program += _when(IF_EQUAL, number, rule)
        program += _give(ALLOW)
        self._code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in program))
        self._header = struct.pack("HP", len(program), ctypes.addressof(self._code))

    def install(self, flags: int = 0) -> int:
        return linux.call("syscall", linux.SECCOMP, 1, flags, self._header)


def command_filter(ids: int) -> Filter:
    refuse, missing = _give(FAIL_WITH | errno.EPERM), FAIL_WITH | errno.ENOSYS
    no_namespace = _argument(0) + _when(IF_ANY_BIT, NAMESPACES, refuse) + _give(ALLOW)
    # Other families, such as vsock, are not confined by a network namespace.
    known_family = _argument(0)
    for family in FAMILIES:
        known_family += _when(IF_EQUAL, family, _give(ALLOW))
    known_family += _give(FAIL_WITH | errno.EAFNOSUPPORT)
    inspections = {
        "clone": no_namespace,
        "unshare": no_namespace,
        "clone3": _give(missing),  # A filter cannot see its flags. libc falls back to clone.
        "socket": known_family,
        "socketpair": known_family,
        # The init has the same user as the container's root, who could lower its limits.
        "prlimit64": _argument(0) + _when(IF_EQUAL, 1, refuse) + _give(ALLOW),
    }
    skipped = SKIPPED | (SKIPPED_WITH_ONE_ID if ids == 1 else {})
    return Filter(
        [(INSPECTED[name], rule) for name, rule in inspections.items()]
        + [(numbers, refuse) for numbers in REFUSED.values()]
        + [(numbers, _give(FAIL_WITH | 0)) for numbers in skipped.values()],
        missing,
    )


def rename_filter() -> Filter:
    """Return a filter that makes each rename wait for its listener."""
    rule = _argument(5) + _when(IF_EQUAL, UNWATCHED, _give(ALLOW)) + _give(REPORT)
    return Filter([(numbers, rule) for numbers in RENAMES.values()], ALLOW)


def _give(verdict: int) -> Program:
    return [(RETURN, 0, 0, verdict)]


def _when(test: int, value: int, then: Program) -> Program:
    return [(test, 0, len(then), value), *then]


def _argument(index: int) -> Program:
    return [(LOAD, 0, 0, ARGUMENTS + 8 * index)]

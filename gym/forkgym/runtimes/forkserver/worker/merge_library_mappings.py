"""Merges the memory mappings of each shared library, since a fork pays for every mapping.

The loader maps a library in five parts: headers, code, constants, relocated constants and data. The
kernel joins neighbours that have the same permissions, so equal permissions leave two parts.

Constants thereby become executable or writable. That gives up a defence against memory corruption,
so it suits only a process whose forks run arbitrary code, which could call `mprotect` itself.
"""

import ctypes
import itertools
import mmap
import re

MAPPING = re.compile(r"^(\w+)-(\w+) (\S+) \w+ \S+ \d+ +(/.*\.so[.\d]*)$", re.MULTILINE)
PROTECTIONS = {"r-xp": mmap.PROT_READ | mmap.PROT_EXEC, "rw-p": mmap.PROT_READ | mmap.PROT_WRITE}

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)


def merge_library_mappings() -> None:
    """Give each read-only part the permissions of the data after it, or else those of code.

    A system may refuse, which is harmless.
    """
    with open("/proc/self/maps", errors="replace") as maps:
        mappings = MAPPING.findall(maps.read())
    for (first, last, mode, library), (*_, next_mode, next_library) in itertools.pairwise(mappings):
        if mode == "r--p" and library == next_library:
            start, end = int(first, 16), int(last, 16)
            _mprotect(start, end - start, PROTECTIONS.get(next_mode, PROTECTIONS["r-xp"]))

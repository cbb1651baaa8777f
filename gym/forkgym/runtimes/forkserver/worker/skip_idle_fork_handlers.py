"""Lets a worker fork without the standard library's fork handlers, when they have nothing to do.

They reseed `random`, which a fork of an episode must not have, and renew the locks that another
thread may hold, which matters only if there has been another thread. In doing so they copy many
pages. Any other handler, and any other fork, is left as it is.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
import sys
from collections.abc import Callable
from os import fork  # This name is bound now, because the policy's code may patch `os`.

# From Python 3.13, the handler of `threading` also updates the main thread's native id.
MODULES: tuple[str, ...] = ("random", "logging", "concurrent.futures.thread")
MODULES += ("threading",) if sys.version_info < (3, 13) else ()

_never_had_threads = ctypes.c_bool(False)
with contextlib.suppress(ValueError):  # Only glibc keeps this flag, since version 2.32.
    _never_had_threads = ctypes.c_bool.in_dll(ctypes.CDLL(None), "__libc_single_threaded")

_skipping = False


def make_skippable() -> None:
    """Import the modules that register handlers, and wrap those. Call this before other imports."""
    register = os.register_at_fork
    collected: dict[str, list[Callable[[], object]]] = {}

    def collect(**handlers: Callable[[], object]) -> None:
        if sys._getframe(1).f_globals["__name__"] not in MODULES:
            register(**handlers)
            return
        for moment, handler in handlers.items():
            collected.setdefault(moment, []).append(handler)

    os.register_at_fork = collect  # type: ignore[assignment]
    try:
        for name in MODULES:
            importlib.import_module(name)
    finally:
        os.register_at_fork = register
    collected.get("before", []).reverse()  # Python runs these in reverse order.
    for moment, handlers in collected.items():
        register(**{moment: _skippable(handlers)})


def _skippable(handlers: list[Callable[[], object]]) -> Callable[[], None]:
    def run() -> None:
        for handler in () if _skipping else handlers:
            handler()

    return run


def fork_without_them() -> int:
    """Fork as `os.fork` does, but skip the handlers if this process has never had a thread."""
    global _skipping
    _skipping = _never_had_threads.value
    try:
        return fork()
    finally:
        _skipping = False

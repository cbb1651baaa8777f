"""Starts a program from a child that borrows the init's memory, as `posix_spawn` does.

A real fork makes both sides copy each page that Python then touches, which is a fifth of the CPU
time of a container's start (`benchmarks.containers`). `posix_spawn` itself cannot enter a namespace
or install a filter, so the child must run Python first.

Python must have returned before the child calls `execve`, or the init would resume with the
child's frames on its interpreter's stack. So the child follows a chain of glibc contexts: the
Python function, then `execve`, then `_exit`. Only a function that succeeds adds the second link.
"""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from collections.abc import Callable

from . import linux

Invocation = tuple[str, list[str], dict[str, str]]
"""These are the arguments of `os.execve`."""

SUSPEND_PARENT, FAILED = 0x4000, 126
CONTEXT_BYTES, SMALL_STACK, PYTHON_STACK = 8192, 8192, 256 << 10

_libc = ctypes.PyDLL(None)
# Python 3.14 guards against deep recursion by the stack's address, so it needs its own stack.
IS_AVAILABLE = hasattr(_libc, "makecontext") and sys.version_info < (3, 14)


class _Context:
    """A context is a `ucontext_t` with a stack. It calls one C function, and then the next."""

    def __init__(self, stack_bytes: int) -> None:
        self._stack_bytes = stack_bytes
        self.address: int = _libc.malloc(CONTEXT_BYTES + stack_bytes)

    def will_call(self, function: object, *arguments: object, then: _Context | None) -> None:
        _libc.getcontext(context := ctypes.c_void_p(self.address))
        # These are uc_link and uc_stack, which follow uc_flags on every machine that we support.
        link, stack = then.address if then else 0, self.address + CONTEXT_BYTES
        ctypes.memmove(self.address + 8, struct.pack("PPiN", link, stack, 0, self._stack_bytes), 32)
        _libc.makecontext(context, function, len(arguments), *arguments)


class _Child:
    def __init__(self) -> None:
        _libc.malloc.restype = ctypes.c_size_t
        self._python, self._execve, self._exit = map(_Context, (PYTHON_STACK, *[SMALL_STACK] * 2))
        self._exit.will_call(_libc._exit, FAILED, then=None)
        self._callback = ctypes.CFUNCTYPE(None)(self._in_child)
        self._enter = ctypes.cast(_libc.setcontext, ctypes.c_void_p).value
        self._has_returned = False

    def start(self, prepare: Callable[[], Invocation | None]) -> int:
        self._prepare, self._has_returned = prepare, False
        self._execve.will_call(_libc._exit, FAILED, then=None)
        self._python.will_call(self._callback, then=self._execve)
        flags = linux.SHARE_MEMORY | SUSPEND_PARENT | linux.SIGCHLD
        pid = linux.call("clone", self._enter, linux.SPARE_STACK, flags, self._python.address)
        if not self._has_returned:  # It was killed, and has left the interpreter in disorder.
            os._exit(1)
        return pid

    def _in_child(self) -> None:
        try:
            if invocation := self._prepare():
                path, argv, env = invocation
                variables = [f"{name}={value}" for name, value in env.items()]
                self._arguments = os.fsencode(path), _c_strings(argv), _c_strings(variables)
                self._execve.will_call(_libc.execve, *self._arguments, then=self._exit)
        finally:
            self._has_returned = True


def _c_strings(texts: list[str]) -> object:
    return (ctypes.c_char_p * (len(texts) + 1))(*map(os.fsencode, texts))


_child = _Child() if IS_AVAILABLE else None


def start(prepare: Callable[[], Invocation | None]) -> int:
    """Run `prepare` in a child, which then becomes the program that it returns, or else ends.

    `prepare` must not exit, and no other process may be there to kill the child.
    """
    assert _child
    return _child.start(prepare)

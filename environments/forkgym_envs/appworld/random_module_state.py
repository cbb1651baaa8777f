"""Reads and replaces the state of the `random` module as bytes, which every API call does.

`random.getstate` makes an object of each of the state's 625 numbers. So the bytes are copied from
the generator's own memory, if this Python keeps them where they are expected.
"""

from __future__ import annotations

import ctypes
import random
import struct
from random import getstate, setstate  # These are bound now, because agent code may patch `random`.

GENERATOR = vars(random)["_inst"]
WORDS = 624
STATE = struct.Struct(f"{1 + WORDS}I")  # The position of the next word comes first.


def is_valid(state: bytes) -> bool:
    return len(state) == STATE.size and struct.unpack_from("I", state)[0] <= WORDS


class RandomStream:
    """Uses the public functions. The spare value of `random.gauss` is no part of the state."""

    def read(self) -> bytes:
        *words, position = getstate()[1]
        return STATE.pack(position, *words)

    def write(self, state: bytes) -> None:
        position, *words = STATE.unpack(state)
        version, _, next_gaussian = getstate()
        setstate((version, (*words, position), next_gaussian))

    def forget_gaussian(self) -> None:
        GENERATOR.gauss_next = None


class RandomStreamInMemory(RandomStream):
    """Copies the fields that follow the header of CPython's generator object."""

    def __init__(self) -> None:
        address = id(GENERATOR) + object.__basicsize__
        self._memory = memoryview((ctypes.c_char * STATE.size).from_address(address)).cast("B")

    def read(self) -> bytes:
        return self._memory.tobytes()

    def write(self, state: bytes) -> None:
        if not is_valid(state):  # The generator would read past its words.
            raise ValueError("This is not a state of the generator.")
        self._memory[:] = state


def fastest_stream() -> RandomStream:
    public, in_memory = RandomStream(), RandomStreamInMemory()
    return in_memory if in_memory.read() == public.read() else public

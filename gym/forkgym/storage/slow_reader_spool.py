"""Buffers a group on its way to a reader in a temporary file, so a slow reader costs no memory.

The checksum covers the whole group, so all of it is read before any is sent. Keeping the SQLite row
open for the reader instead would block checkpoints.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
import weakref
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any

import orjson

from forkgym import group_packing
from forkgym.packed_images import HEAD_START

MEMORY_BYTES = 1 << 20
PIECE_BYTES = 1 << 17


class Spool:
    """Holds bytes in memory up to 1 MB, and beyond that in an unnamed file in `folder`.

    The bytes stay in memory if there is no folder, or if its disk is full.
    """

    def __init__(self, folder: Path | None, data: bytes = b"") -> None:
        self._folder = folder
        self._descriptor: int | None = None
        self._in_file = 0
        self._rest: bytes | bytearray = b""
        self.append(data)

    def __len__(self) -> int:
        return self._in_file + len(self._rest)

    def append(self, data: bytes) -> None:
        if not self and len(data) <= MEMORY_BYTES:  # Most groups are small, and need no copy.
            self._rest = data
            return
        if isinstance(self._rest, bytes):
            self._rest = bytearray(self._rest)
        view = memoryview(data)
        for at in range(0, len(view), MEMORY_BYTES):
            self._rest += view[at : at + MEMORY_BYTES]
            if self._folder and len(self) > MEMORY_BYTES:
                with contextlib.suppress(OSError):
                    self._move_to_file()

    def read(self, start: int, end: int) -> bytes:
        data, split = b"", self._in_file
        while self._descriptor is not None and (at := start + len(data)) < min(end, split):
            data += os.pread(self._descriptor, min(end, split) - at, at)
        if end > split:
            data += memoryview(self._rest)[max(start - split, 0) : end - split]
        return data

    def pieces(self, start: int, end: int) -> Iterator[bytes]:
        for at in range(start, end, PIECE_BYTES):
            yield self.read(at, min(at + PIECE_BYTES, end))

    def _move_to_file(self) -> None:
        if self._descriptor is None:
            file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
            weakref.finalize(self, file.close)
            self._descriptor = file.fileno()
        written = os.pwrite(self._descriptor, self._rest, self._in_file)
        self._in_file, self._rest = self._in_file + written, self._rest[written:]


class Extents:
    """Refers to ranges of a spool that slice and join like bytes. Only `bytes()` reads them."""

    def __init__(self, spool: Spool, ranges: Sequence[range]) -> None:
        self._spool, self._ranges = spool, ranges

    def __len__(self) -> int:
        return sum(map(len, self._ranges))

    def __bytes__(self) -> bytes:
        return b"".join([self._spool.read(part.start, part.stop) for part in self._ranges])

    def __add__(self, other: Extents) -> Extents:
        return Extents(self._spool, [*self._ranges, *other._ranges])

    def __getitem__(self, wanted: slice) -> Extents:
        start, end, _ = wanted.indices(len(self))
        ranges = []
        for part in self._ranges:
            if kept := part[max(start, 0) : max(end, 0)]:
                ranges.append(kept)
            start, end = start - len(part), end - len(part)
        return Extents(self._spool, ranges)


def holds_images(packed: Spool) -> bool:
    """Return whether a packed group ends with images, without parsing it."""
    start = group_packing.LENGTHS.size
    return packed.read(start, start + len(HEAD_START)) == HEAD_START


def unpack_spooled(
    packed: Spool,
    seq: int,
    decoder: group_packing.ArrayDecoder | None = None,
    only: Container[int | None] | None = None,
) -> Any:
    """Unpack a group as `binary_groups.unpack` does, but pass each array as unread `Extents`."""
    start = group_packing.LENGTHS.size
    if len(packed) < start or group_packing.frame_size(lengths := packed.read(0, start)) != len(
        packed
    ):
        raise ValueError("The packed group does not have the length that its header gives.")
    end = start + group_packing.LENGTHS.unpack(lengths)[0]
    body = Extents(packed, [range(end, len(packed))])
    return group_packing.unpack_parts(
        orjson.loads(packed.read(start, end)), body, seq, decoder, only
    )

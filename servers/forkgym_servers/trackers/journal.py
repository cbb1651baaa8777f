"""Keeps a run's points in a file of the state folder, from which each tracker takes them.

So a tracker that is behind costs no memory, and loses nothing. A line is a CRC and a point's JSON.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import orjson

from forkgym.run_data.tracker_tally import Point


class Journal:
    """Appends to one run's file. Its methods block."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines = self.last_number = self._size = 0
        for line in complete_lines(path, 0):
            self.lines, self._size = self.lines + 1, self._size + len(line)
            if point := point_in(line):
                self.last_number = point["number"]

    def append(self, points: Sequence[Point]) -> None:
        """Add the points that the file lacks. A failed call can safely be repeated."""
        if not (new := [point for point in points if point["number"] > self.last_number]):
            return
        data = b"".join(b"%08x %b\n" % (zlib.crc32(text), text) for text in map(orjson.dumps, new))
        with self.path.open("ab") as file:
            file.truncate(self._size)  # A crash or a full disk can leave part of a line.
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        self._size += len(data)
        self.lines, self.last_number = self.lines + len(new), new[-1]["number"]


def complete_lines(path: Path, offset: int) -> Iterator[bytes]:
    if path.exists():
        with path.open("rb") as file:
            file.seek(offset)
            yield from (line for line in file if line.endswith(b"\n"))


def point_in(line: bytes) -> Point | None:
    """Return a line's point, or None if the line is damaged."""
    crc, _, text = line[:-1].partition(b" ")
    point: Point | None = orjson.loads(text) if crc == b"%08x" % zlib.crc32(text) else None
    return point

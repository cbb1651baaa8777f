"""Keeps a run's points in a file of the state folder, from which each tracker takes them.

So a tracker that is behind costs no memory, and loses nothing. A line is a CRC and a point's JSON.
The file stays until its run is deleted, and pruning the run does not shrink it.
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
        self._last_places: dict[tuple[str, bool], tuple[int, int]] = {}
        for line in complete_lines(path, 0):
            self.lines, self._size = self.lines + 1, self._size + len(line)
            if point := point_in(line):
                self._note(point)

    def append(self, points: Sequence[Point]) -> None:
        """Add the points that the file lacks. Any call can safely be repeated."""
        new = [each for each in points if _place(each) > self._last_places.get(_kind(each), ())]
        if not new:
            return
        data = b"".join(b"%08x %b\n" % (zlib.crc32(text), text) for text in map(orjson.dumps, new))
        with self.path.open("ab") as file:
            file.truncate(self._size)  # A crash or a full disk can leave part of a line.
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        self.lines, self._size = self.lines + len(new), self._size + len(data)
        for point in new:
            self._note(point)

    def _note(self, point: Point) -> None:
        self.last_number, self._last_places[_kind(point)] = point["number"], _place(point)


def _kind(point: Point) -> tuple[str, bool]:
    """Among a run's points of one kind, the places rise."""
    return point["axis"], "texts" in point


def _place(point: Point) -> tuple[int, int]:
    return point["step"], point.get("revision", 0)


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

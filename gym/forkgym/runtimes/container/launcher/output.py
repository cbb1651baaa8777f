"""Collects what a command prints, and keeps only its start and its end if it is too long."""

from __future__ import annotations

import contextlib
import fcntl
import os

from .messages import Message


class Output:
    """An output owns a pipe, which commands may write to at `writer`."""

    def __init__(self, limit: int) -> None:
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.reader, False)
        os.chmod(self.writer, 0o666)  # Any user may then open it again, as /dev/stdout.
        self._limit = limit
        self._kept, self._omitted = bytearray(), 0

    def read(self) -> bool:
        """Keep all that is in the pipe now. Return false once no writer is left."""
        with contextlib.suppress(BlockingIOError):
            if not (chunk := os.read(self.reader, fcntl.fcntl(self.reader, fcntl.F_GETPIPE_SZ))):
                return False
            self._kept += chunk
            if (excess := len(self._kept) - self._limit) > 0:
                del self._kept[self._limit // 2 : self._limit // 2 + excess]
                self._omitted += excess
        return True

    @property
    def unread(self) -> tuple[bytes, int]:
        """These are the bytes that `take` has yet to return, and the count of those left out."""
        self.read()
        return bytes(self._kept), self._omitted

    @unread.setter
    def unread(self, output: tuple[bytes, int]) -> None:
        self._kept, self._omitted = bytearray(output[0]), output[1]

    def take(self, note: str = "") -> Message:
        """Return and forget the output so far, followed by `note`."""
        self.read()
        kept, omitted, self._kept, self._omitted = self._kept, self._omitted, bytearray(), 0
        if omitted:
            kept[self._limit // 2 : self._limit // 2] = b"\n[%d bytes omitted]\n" % omitted
        return {"output": kept.decode(errors="replace") + note, "omitted": omitted}

"""Collects what a step prints, up to a limit, in place of IPython's `capture_output`."""

from __future__ import annotations

import io
import sys

from IPython import get_ipython
from IPython.core.displayhook import CapturingDisplayHook
from IPython.core.displaypub import CapturingDisplayPublisher


class BoundedText(io.StringIO):
    """Keeps one character more than `limit`, which shows that the text was too long."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def write(self, text: str) -> int:
        if not isinstance(text, str) or self.tell() + len(text) <= self._limit:
            return super().write(text)
        super().write(text[: max(self._limit + 1 - self.tell(), 0)])
        return len(text)


class CapturedOutput:
    """Replaces the standard streams for a block. What the block passes to `display` is dropped."""

    def __init__(self, limit: int) -> None:
        self._limit, ipython = limit, get_ipython()
        ipython.display_pub = publisher = CapturingDisplayPublisher()
        self._displayed = publisher.outputs
        self._hook = CapturingDisplayHook(shell=ipython, outputs=self._displayed)

    def __call__(self, **_: bool) -> CapturedOutput:
        return self

    def __enter__(self) -> CapturedOutput:
        self._before = sys.stdout, sys.stderr, sys.displayhook
        self._printed = BoundedText(self._limit)
        sys.stdout, sys.stderr = self._printed, BoundedText(self._limit)
        sys.displayhook = self._hook
        return self

    def __exit__(self, *_: object) -> None:
        sys.stdout, sys.stderr, sys.displayhook = self._before
        self._displayed.clear()

    @property
    def stdout(self) -> str:
        return self._printed.getvalue()

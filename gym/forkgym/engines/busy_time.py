"""Measures for how long something was in use, such as a replica that has a call in flight."""

from __future__ import annotations

import time
from collections.abc import Iterable

Span = tuple[float, float]
"""This is a start and an end, in seconds since 1970, so that it can go to another machine."""

# Other processes send their spans within seconds, so an older span can overlap no new one.
KEPT_SECONDS = 120.0


class BusyTime:
    """Adds up spans of use, and counts once the time in which several of them overlap.

    This process calls `begin` and `end`. The spans of other processes arrive through `merge`.
    """

    def __init__(self) -> None:
        self._since: float | None = None
        self._spans: list[Span] = []  # These use the monotonic clock.
        self._forgotten = 0.0
        self._tidied = time.monotonic()

    def begin(self) -> None:
        if self._since is None:
            self._since = time.monotonic()

    def end(self) -> None:
        if self._since is not None:
            self._spans.append((self._since, now := time.monotonic()))
            self._since = None
            if now - self._tidied > KEPT_SECONDS:
                self._tidy()

    def seconds(self) -> float:
        """Return the total so far, including a span that is still open."""
        self._tidy()
        return self._forgotten + sum(end - start for start, end in self._spans)

    def take(self) -> list[Span]:
        """Remove and return the spans so far, for another process to `merge`."""
        self._tidy()
        spans, self._spans, epoch = self._spans, [], time.time() - time.monotonic()
        return [(start + epoch, end + epoch) for start, end in spans]

    def merge(self, spans: Iterable[Span]) -> None:
        epoch = time.time() - (now := time.monotonic())
        self._spans += [(start - epoch, end - epoch) for start, end in spans]
        if now - self._tidied > KEPT_SECONDS:
            self._tidy()

    def _tidy(self) -> None:
        """Join the spans that overlap, and keep only the sum of the old ones."""
        now = self._tidied = time.monotonic()
        if self._since is not None:
            self._spans.append((self._since, now))
            self._since = now
        joined: list[Span] = []
        for start, end in sorted(self._spans):
            if joined and start <= joined[-1][1]:
                joined[-1] = joined[-1][0], max(end, joined[-1][1])
            else:
                joined.append((start, end))
        oldest = now - KEPT_SECONDS
        self._forgotten += sum(end - start for start, end in joined if end < oldest)
        self._spans = [span for span in joined if span[1] >= oldest]

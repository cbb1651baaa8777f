"""Measures for how long something was in use, such as a replica that has a call in flight."""

from __future__ import annotations

import time
from bisect import bisect_left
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
        self._spans: list[Span] = []  # These are in order, never overlap, and use monotonic time.
        self._total = 0.0

    def begin(self) -> None:
        if self._since is None:
            self._since = time.monotonic()

    def end(self) -> None:
        if self._since is not None:
            self._add(self._since, time.monotonic())
            self._since = None

    def seconds(self) -> float:
        """Return the total so far, including a span that is still open."""
        self._add_open_span()
        return self._total

    def take(self) -> list[Span]:
        """Return the spans since the last call, for another process to `merge`."""
        self._add_open_span()
        spans, self._spans, epoch = self._spans, [], time.time() - time.monotonic()
        return [(start + epoch, end + epoch) for start, end in spans]

    def merge(self, spans: Iterable[Span]) -> None:
        epoch = time.time() - time.monotonic()
        for start, end in spans:
            self._add(start - epoch, end - epoch)

    def _add_open_span(self) -> None:
        if self._since is not None:
            start, self._since = self._since, time.monotonic()
            self._add(start, self._since)

    def _add(self, start: float, end: float) -> None:
        """Replace the spans that this one touches with their union, and forget old ones."""
        spans = self._spans
        first = last = len(spans)
        if spans and start <= spans[-1][1]:
            first = last = bisect_left(spans, start, key=lambda span: span[1])
            while last < len(spans) and spans[last][0] <= end:
                self._total -= spans[last][1] - spans[last][0]
                start, end = min(start, spans[last][0]), max(end, spans[last][1])
                last += 1
        spans[first:last] = [(start, end)]
        self._total += end - start
        if end - spans[0][1] > 2 * KEPT_SECONDS:
            del spans[: bisect_left(spans, end - KEPT_SECONDS, key=lambda span: span[1])]

"""Tracks the seqs in a run's stream that trainers do not get."""

from __future__ import annotations

from bisect import bisect_right, insort
from collections.abc import Iterable


class WithheldGroups:
    """Holds the seqs of groups that are stale, are damaged, or have lost their routed experts."""

    def __init__(self, sorted_seqs: Iterable[int]) -> None:
        self._seqs = list(sorted_seqs)

    def __contains__(self, seq: int) -> bool:
        at = bisect_right(self._seqs, seq)
        return self._seqs[at - 1 : at] == [seq]

    def add(self, seq: int) -> None:
        insort(self._seqs, seq)

    def count_between(self, after: int, last: int) -> int:
        """Count the seqs that are above `after` and at most `last`."""
        return bisect_right(self._seqs, last) - bisect_right(self._seqs, after)

    def forget_up_to(self, seq: int) -> None:
        del self._seqs[: bisect_right(self._seqs, seq)]

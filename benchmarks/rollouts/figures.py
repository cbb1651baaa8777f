"""Figures of several rounds, their ratios, and the targets that they must meet."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple


class Ratio(NamedTuple):
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.2f} ({self.low:.2f} to {self.high:.2f})"


def ratio(above: Sequence[float], below: Sequence[float]) -> Ratio:
    """Taken within each round, so that a drifting machine cancels out."""
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    return Ratio(median(ratios), min(ratios), max(ratios))


def row(name: str, *cells: object) -> None:
    print(f"  {name:<38}" + "   ".join(map(str, cells)))


class Targets:
    def __init__(self) -> None:
        self.missed: list[str] = []

    def check(self, claim: str, holds: bool, measured: object) -> None:
        print(f"  {'holds ' if holds else 'MISSED'} {claim}: {measured}")
        if not holds:
            self.missed.append(claim)

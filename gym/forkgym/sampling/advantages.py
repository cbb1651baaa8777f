"""Advantages: how each rollout did, measured against its group."""

from collections.abc import Sequence
from statistics import fmean


def centered(rewards: Sequence[float | None]) -> list[float]:
    """Subtract the group's mean. A failed rollout (None) stays out of it.

    >>> centered([1.0, 0.0, None])
    [0.5, -0.5, 0.0]
    >>> centered([0.1, 0.1, 0.1])
    [0.0, 0.0, 0.0]
    """
    scored = [reward for reward in rewards if reward is not None]
    if (
        len(set(scored)) < 2
    ):  # Exactly zero: a trainer that divides by the spread would blow up dust.
        return [0.0] * len(rewards)
    mean = fmean(scored)
    return [0.0 if reward is None else reward - mean for reward in rewards]

"""Computes a report's statistics. The unit is the task, as its rollouts are not independent.

For rewards of 0 or 1, a mean's interval is Wilson's with Student's quantile. Its effective sample
size lies between the numbers of tasks and of rollouts, depending on the spread of the tasks' means.
For other rewards, it is Student's interval over the tasks' means, adjusted to stay in the reward's
range. There is no interval for a single task.

Tests check each method's coverage by simulation. With few tasks, the intervals are wider than they
need be.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from statistics import NormalDist, fmean, stdev
from typing import Any

CONFIDENCE = 0.95
MAX_SUBSETS = 1000
MIN_TASKS_FOR_SEEN_RANGE = 10
UNIT_RANGE = (0.0, 1.0)

Interval = list[float] | None
Range = tuple[float, float]


def reward_interval(
    means: Sequence[float],
    low: float,
    high: float,
    binary_trials: int | None = None,
    known: Range | None = None,
) -> Interval:
    """Return the interval for the mean of the tasks' mean rewards.

    `low` and `high` are the extremes of single rewards. If each reward is 0 or 1, give the number
    of independent rollouts as `binary_trials`. `known` is the reward's range, if a user gave it.
    """
    if known and known != UNIT_RANGE:
        return mean_interval(means, *known)
    if binary_trials:
        return share_interval(means, binary_trials)
    bounds = reward_range(low, high, len(means))
    return mean_interval(means, *bounds, is_seen=bounds != UNIT_RANGE) if bounds else None


def change_interval(
    changes: Sequence[float], low: float, high: float, known: Range | None = None
) -> Interval:
    """Return the interval for the mean of the tasks' changes, given the extremes of both sides."""
    if not (bounds := known or reward_range(low, high, len(changes))):
        return None
    width = bounds[1] - bounds[0]
    return mean_interval(changes, -width, width)


def reward_range(low: float, high: float, tasks: int) -> Range | None:
    """Return the range that an interval may cover. An environment does not declare its own.

    It is 0 to 1 if the rewards lie there. Otherwise it is the range that they were seen to have,
    which with few tasks would too often miss the true mean.
    """
    if low >= 0 and high <= 1:
        return UNIT_RANGE
    return (low, high) if low < high and tasks >= MIN_TASKS_FOR_SEEN_RANGE else None


def mean_interval(
    values: Sequence[float], low: float, high: float, *, is_seen: bool = False
) -> Interval:
    """Return an interval for the mean of values that can lie only between `low` and `high`.

    It is Student's interval with one made-up value added at each end, as in the adjusted Wald
    intervals for proportions. Without those, a sample that happens to lack a rare success gives
    an interval that is much too narrow. Cutting it to the range cannot lose the true mean.
    If the range is only the one that was seen, the made-up values lie half of it farther out.

    >>> [round(end, 2) for end in mean_interval([0.1] * 30, 0, 1)]
    [0.07, 0.18]
    """
    if len(values) < 2:
        return None
    beyond = is_seen * (high - low) / 2
    padded, mean = [*values, low - beyond, high + beyond], fmean(values)
    centre, half = fmean(padded), t_quantile(len(values) - 1) * stdev(padded) / len(padded) ** 0.5
    return [max(low, min(centre - half, mean)), min(high, max(centre + half, mean))]


def share_interval(shares: Sequence[float], trials: int) -> Interval:
    """Return Wilson's interval for the mean of the tasks' success rates, over `trials` rollouts.

    The sample size is the number of independent trials that would be as precise. It is the number
    of tasks if each task's rollouts agree, and is at most `trials`.

    >>> [round(end, 2) for end in share_interval([1.0] * 30, trials=240)]
    [0.88, 1.0]
    """
    if (tasks := len(shares)) < 2:
        return None
    share, variance = fmean(shares), stdev(shares) ** 2 / tasks
    size = min(max(share * (1 - share) / variance, tasks), trials) if variance else tasks
    pull = t_quantile(tasks - 1) ** 2 / size
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    low, high = ((share + pull / 2 + sign * half) / (1 + pull) for sign in (-1, 1))
    return [max(0.0, min(low, share)), min(1.0, max(high, share))]


@functools.lru_cache(maxsize=1024)
def t_quantile(freedom: int) -> float:
    """Return how many standard errors on each side of a mean give `CONFIDENCE`.

    >>> [round(t_quantile(freedom), 3) for freedom in (1, 2, 5, 30, 1000)]
    [12.706, 4.303, 2.571, 2.042, 1.962]
    """
    if freedom > 500:  # Fisher's expansion is good to eight digits here.
        z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
        return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        low, high = (angle, high) if _t_mass(angle, freedom) < CONFIDENCE else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def _t_mass(angle: float, freedom: int) -> float:
    """Return the chance that |t| < sqrt(freedom) tan(angle), which is a finite series."""
    odd, cosine = freedom % 2, math.cos(angle)
    total, term = 0.0, math.sin(angle) * cosine**odd
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    return (angle + total) * 2 / math.pi if odd else total


def sign_test(better: int, worse: int) -> float:
    """Return the chance of a split at least this uneven, if both directions are equally likely.

    >>> round(sign_test(9, 1), 4), sign_test(0, 0)
    (0.0215, 1.0)
    """
    count = better + worse
    scale = math.lgamma(count + 1) - count * math.log(2)
    tail = (
        math.exp(scale - math.lgamma(fewer + 1) - math.lgamma(count - fewer + 1))
        for fewer in range(min(better, worse) + 1)
    )
    return min(1.0, 2 * math.fsum(tail))


def pass_at(k: int, solved: Sequence[bool]) -> float:
    """Return the share of all sets of `k` of these rollouts that hold a solved one.

    >>> pass_at(2, [True, False, False, False])
    0.5
    """
    return 1 - math.comb(len(solved) - sum(solved), k) / math.comb(len(solved), k)


def majority_at(k: int, solved: Sequence[bool], answers: Sequence[Hashable]) -> float:
    """Return the chance that a rollout with the commonest answer among `k` is solved.

    A tie is broken at random. A rollout whose answer is None has no vote, unless no rollout has an
    answer.

    >>> round(majority_at(3, [True, True, False, False], ["4", "4", "5", None]), 2)
    0.75
    """
    if k == 1 or len(set(solved)) == 1:
        return fmean(solved)
    import numpy

    codes = {answer: code for code, answer in enumerate(dict.fromkeys([None, *answers]))}
    subsets = _subsets(len(solved), k)
    drawn = numpy.array([codes[answer] for answer in answers])[subsets]
    ballots = drawn + len(codes) * numpy.arange(len(subsets))[:, None]
    votes = numpy.bincount(ballots.ravel())[ballots] * (drawn > 0)
    winners = votes == votes.max(axis=1, keepdims=True)
    return float(((winners & numpy.array(solved)[subsets]).sum(1) / winners.sum(1)).mean())


@functools.lru_cache(maxsize=32)
def _subsets(count: int, k: int) -> Any:
    """Return all sets of `k` indices, or a fixed random sample of them, which is also unbiased."""
    import numpy

    if math.comb(count, k) <= MAX_SUBSETS:
        return numpy.array(list(itertools.combinations(range(count), k)))
    return numpy.random.default_rng(0).random((MAX_SUBSETS, count)).argsort(axis=1)[:, :k].copy()


def distribution(values: Sequence[float]) -> dict[str, float] | None:
    """Return the mean and some percentiles. These go by nearest rank, so each one occurred.

    >>> distribution([1, 2, 9])
    {'mean': 4.0, 'median': 2, 'p95': 9, 'max': 9}
    """
    if not (ordered := sorted(values)):
        return None
    ranks = {"median": 50, "p95": 95, "max": 100}
    at = {name: ordered[math.ceil(len(ordered) * rank / 100) - 1] for name, rank in ranks.items()}
    return {"mean": fmean(ordered), **at}

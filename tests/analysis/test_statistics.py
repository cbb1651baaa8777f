"""The statistics, against their definitions and against simulation."""

import itertools
import math
import random
from collections import Counter
from statistics import fmean, stdev

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forkgym.analysis import statistics as estimates


def vote(answers):
    counts = Counter(answer for answer in answers if answer is not None)
    tied = [answer for answer, count in counts.items() if count == max(counts.values())]
    return tied.count("right") / len(tied) if tied else 0


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.sampled_from(["right", "a", "b", None]), min_size=1, max_size=8))
def test_pass_and_majority_are_means_over_every_subset(answers):
    solved = [answer == "right" for answer in answers]
    for k in range(1, len(answers) + 1):
        subsets = list(itertools.combinations(answers, k))
        assert estimates.pass_at(k, solved) == pytest.approx(fmean("right" in s for s in subsets))
        assert estimates.majority_at(k, solved, answers) == pytest.approx(fmean(map(vote, subsets)))


def test_majority_of_a_large_group_is_close_to_the_exact_chance():
    answers = ["right"] * 36 + ["wrong"] * 28
    exact = sum(math.comb(36, n) * math.comb(28, 15 - n) for n in range(8, 16)) / math.comb(64, 15)
    found = estimates.majority_at(15, [answer == "right" for answer in answers], answers)
    assert found == pytest.approx(exact, abs=0.04)


@pytest.mark.parametrize(("tasks", "a", "b"), [(30, 0.3, 0.3), (30, 0.2, 2), (12, 5, 5)])
def test_the_interval_covers_the_truth_although_a_tasks_rollouts_agree(tasks, a, b):
    generator, covered, widths = random.Random(0), [], []
    for _ in range(500):
        chances = [generator.betavariate(a, b) for _ in range(tasks)]
        shares = [fmean(generator.random() < chance for _ in range(8)) for chance in chances]
        low, high = estimates.share_interval(shares, trials=8 * tasks)
        covered.append(low <= a / (a + b) <= high)
        widths.append(high - low)
    assert 0.92 <= fmean(covered) <= 0.99
    assert fmean(widths) < 0.35


REWARDS = {  # Each has a way to draw one reward, and the true mean.
    "uniform": (lambda r: r.random(), 0.5),
    "skewed": (lambda r: r.betavariate(0.2, 2), 0.2 / 2.2),
    "a rare success": (lambda r: 1 if r.random() < 0.06 else r.random() / 10, 0.107),
    "with a penalty": (lambda r: (r.random() < 0.3) - r.random() / 5, 0.2),
    "out of ten": (lambda r: r.randint(0, 10), 5),
    "a cost": (lambda r: -r.expovariate(1), -1),
}


@pytest.mark.parametrize("tasks", [3, 10, 40])
@pytest.mark.parametrize("kind", REWARDS)
def test_the_interval_of_other_rewards_covers_the_truth_within_their_range(kind, tasks):
    generator, (draw, truth), covered = random.Random(0), REWARDS[kind], []
    for _ in range(400):
        values = [draw(generator) for _ in range(tasks)]
        ends = (0, 1) if min(values) >= 0 and max(values) <= 1 else (min(values), max(values))
        if interval := estimates.reward_interval(values, min(values), max(values)):
            assert ends[0] <= interval[0] <= fmean(values) <= interval[1] <= ends[1]
        else:
            assert tasks < 10 and ends != (0, 1)
        covered.append(not interval or interval[0] <= truth <= interval[1])
    assert fmean(covered) >= 0.93


@pytest.mark.parametrize("tasks", [3, 10, 30])
@pytest.mark.parametrize(("worse", "better"), [(0, 0.08), (0.1, 0.2), (0, 0.95), (0.3, 0.3)])
def test_the_interval_of_a_change_covers_the_truth(tasks, worse, better):
    generator, covered = random.Random(0), []
    for _ in range(400):
        changes = generator.choices((-1, 0, 1), (worse, 1 - worse - better, better), k=tasks)
        low, high = estimates.change_interval(changes, 0, 1)
        assert -1 <= low <= fmean(changes) <= high <= 1
        covered.append(low <= better - worse <= high)
    assert fmean(covered) >= 0.93


def test_with_many_tasks_the_interval_is_as_narrow_as_students():
    generator = random.Random(0)
    values = [generator.random() for _ in range(300)]
    low, high = estimates.mean_interval(values, 0, 1)
    assert (high - low) / 2 == pytest.approx(1.968 * stdev(values) / 300**0.5, rel=0.01)
    assert estimates.t_quantile(500) == pytest.approx(estimates.t_quantile(501), abs=2e-5)

"""With the reward's range, a report has intervals for few tasks too."""

import random
from statistics import fmean

import pytest
from tests.analysis.groups import group, save

from forkgym.analysis import statistics as estimates


def saved(rewards, name):
    return save([group(f"t{at}", [reward]) for at, reward in enumerate(rewards)], name)


def test_a_given_range_gives_the_intervals_of_the_same_rewards_scaled_to_0_to_1(gym):
    new, old = (0.9, 0.8, 0.95, 0.7), (0.2, 0.3, 0.1, 0.5)
    unit = gym.report(saved(new, "a"), "--baseline", saved(old, "b"))
    files = saved([20 * r - 10 for r in new], "c"), saved([20 * r - 10 for r in old], "d")
    wide = gym.report(files[0], "--baseline", files[1], "--reward-range", -10, 10)
    assert wide["summaries"][0]["reward_interval"] == pytest.approx(
        [20 * end - 10 for end in unit["summaries"][0]["reward_interval"]]
    )
    assert wide["comparisons"][0]["change_interval"] == pytest.approx(
        [20 * end for end in unit["comparisons"][0]["change_interval"]]
    )
    assert gym.summary("c")["reward_interval"] is None
    assert "--reward-range" in gym("report", "c").stdout
    assert "--reward-range" not in gym("report", "a").stdout + gym("report", saved([5], "e")).stdout


def test_a_range_that_cannot_be_true_is_refused(gym):
    file = saved([2, -3], "a")
    assert "t1 has the reward -3" in gym.refusal("report", file, "--reward-range", 0, 5)
    for ends in ((5, -5), (1, 1), (-5, "inf"), ("nan", 5)):
        assert "two finite numbers" in gym.refusal("report", file, "--reward-range", *ends)


@pytest.mark.parametrize("tasks", [2, 5, 9])
@pytest.mark.parametrize("chance", [0.05, 0.3, 0.5])
def test_the_interval_covers_the_truth_within_the_range(tasks, chance):
    generator, covered = random.Random(0), []
    for _ in range(400):
        values = [10 if generator.random() < chance else -1 for _ in range(tasks)]
        low, high = estimates.reward_interval(values, min(values), max(values), known=(-1, 10))
        assert -1 <= low <= fmean(values) <= high <= 10
        covered.append(low <= 11 * chance - 1 <= high)
    assert fmean(covered) >= 0.93

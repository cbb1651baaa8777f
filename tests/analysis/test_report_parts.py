"""What a report keeps apart: weight versions, groups from the middle, and AppWorld's rules."""

import re

import pytest
from tests.analysis.groups import group, rollout, save, searched

PROMPT = {"role": "user", "content": "?"}


def by(reward, *versions):
    spans = [{"version": v, "start": at, "end": at + 1} for at, v in enumerate(versions)]
    arrays = dict.fromkeys(("token_ids", "loss_mask", "logprobs"), [1] * len(versions))
    return rollout(reward, sequences=[arrays | {"policy_versions": spans}])


def test_mixed_versions_are_named_with_the_figures_of_each(gym):
    groups = [group("a", [by(0, 0), by(1, 2)]), group("b", [by(1, 0, 2), by(1, 2), None])]
    report = gym.report(save(groups))
    rows = report["summaries"][0]["versions"]
    assert [(r["version"], r["reward"], r["with_later_tokens"]) for r in rows] == [
        (0, 0.5, 1),
        (2, 1, 0),
    ]
    assert "mix 2 weight versions, from 0 to 2" in report["notes"][0]
    assert re.search(r"^version 2 +1.000", gym("report", "groups.jsonl").stdout, re.M)

    old = save([group(task, [by(0, 5)]) for task in "ab"], "old")
    assert gym.report(old)["notes"] == []
    (found,) = gym.report("groups.jsonl", "--baseline", old)["comparisons"]
    assert [(r["version"], r["change"]) for r in found["versions"]] == [(0, 0.5), (2, 1)]
    report = gym.report(old, "--baseline", "groups.jsonl")
    (found,) = report["comparisons"]
    assert ([r["change"] for r in found["baseline_versions"]], found["versions"]) == (
        [-0.5, -1],
        [],
    )
    assert report["notes"][0].startswith("Baseline: The rollouts of toy dev mix")


def test_environments_that_were_played_by_different_versions_are_named(gym):
    def notes(second):
        parts = [group("a", [by(1, 3)]), group("a", [by(1, second)], env="other")]
        return gym.report(save(parts))["notes"]

    assert notes(3) == []
    (note,) = notes(4)
    assert "toy dev at version 3, other dev at version 4" in note


def test_one_rollout_can_mix_versions_and_a_long_run_shows_some(gym):
    assert gym.summary(save([group("a", [by(1, 3, 4)])]))["mixes_versions"]
    table = gym("report", save([group("a", [by(1, v)]) for v in range(100)])).stdout
    shown = re.findall(r"^version (\d+)", table, re.M)
    assert (len(shown), shown[0], shown[-1]) == (12, "0", "99")
    assert re.search(r"other versions +88", table)


def test_groups_from_the_middle_reach_no_score_and_no_comparison(gym):
    start = [group("a", [0, 0]), group("b", [0, 1])]
    middle = [group(task, [1, 1], prefix_turns=n) for task, n in (("a", 1), ("c", 3))]
    plain, both = gym.summary(save(start, "plain")), gym.summary(save(start + middle, "both"))
    apart = both.pop("from_middle")
    assert both | {"from_middle": None} == plain
    assert (apart["groups"], apart["reward"], apart["pass_at"]) == (2, 1, {})
    assert apart["prefix_turns"]["max"] == 3
    report = gym.report("both", "--baseline", "plain")
    assert (report["comparisons"][0]["change"], report["comparisons"][0]["tasks"]) == (0, 2)
    assert "2 groups began in the middle" in report["notes"][0]
    assert gym.summary(only := save(middle, "middle"))["reward"] is None
    assert "every group began in the middle" in gym.report(only)["notes"][0]
    assert "pass@1" not in gym("report", only).stdout
    assert "in the middle" in gym.refusal("report", only, "--baseline", "plain")


@pytest.mark.parametrize("rewards", [(0, 1), (0.25, 1)])
def test_the_intervals_of_a_small_search_stay_within_the_range(gym, rewards):
    groups = [searched(task, PROMPT) for task in "abc"]
    groups[0]["rollouts"] = [rollout(rewards[0])] * 2
    groups[1]["rollouts"] = [rollout(rewards[1])] * 2
    old = save([group(task, [n % 2]) for n, task in enumerate("bac")], "old")
    report = gym.report(save(groups), "--baseline", old)
    low, high = report["summaries"][0]["reward_interval"]
    assert 0 <= low < report["summaries"][0]["reward"] < high <= 1
    low, high = report["comparisons"][0]["change_interval"]
    assert -1 <= low < high <= 1


def test_a_search_of_another_environment_does_not_name_appworld(gym):
    file = save([searched("a", PROMPT)])
    for flags in ((), ("--json",)):
        said = " ".join(gym("report", file, "--baseline", file, *flags).stdout.split())
        assert said.count("any published score") == 2 and "AppWorld" not in said


def test_the_first_releases_data_gets_an_interval_within_the_range(gym):
    groups = [searched(task, PROMPT) for task in "ab"]
    for each, reward in zip(groups, (0, 1), strict=True):
        each["rollouts"] = [rollout(reward, has_tokens=False)] * 2
    found = gym.summary(save(groups))
    assert 0 <= found["reward_interval"][0] < found["reward_interval"][1] <= 1
    table = gym("report", "groups.jsonl").stdout
    assert "AppWorld" not in table and re.search(r"interval 0\.\d+ to 0\.\d+", table)

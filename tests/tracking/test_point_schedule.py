"""Points under every order of groups, weight updates and crashes, and under odd names."""

import random
import re
from statistics import fmean

import pytest

from forkgym.run_data.resumable_progress import Progress
from forkgym.tracking import point_schedule, prometheus_rewards
from forkgym.tracking.group_figures import GroupFigures
from forkgym.tracking.sample_transcript_text import transcript_of
from forkgym_servers.trackers.chart_point_journal import Journal, complete_lines, point_in


def figures(means, version=0):
    return GroupFigures("env", "train", "true_start", means, {}, 2, None, version)


def tracked(interval):
    progress = Progress()
    progress.tally = point_schedule.new_tally(progress, interval, 0)
    return progress


@pytest.mark.parametrize("seed", range(10))
def test_each_version_has_one_point_of_exactly_its_stored_groups(seed, tmp_path):
    rng, progress, counted = random.Random(seed), tracked(7), []
    stored, journal = (progress.dump(), []), Journal(tmp_path / "points")
    for event in [*rng.choices(range(6), [8, 8, 2, 4, 2, 1], k=300), "end", 3, 4]:
        if event == 0:
            progress.running[progress.started] = progress.version
            progress.started += 1
        elif event == 1 and progress.running:
            index = rng.choice(list(progress.running))
            version, reward = rng.randint(progress.running[index], progress.version), rng.random()
            group = figures({"mean_reward": reward}, version)
            progress.tally = point_schedule.with_group(progress.tally, group, index, progress)
            counted.append((version, reward))
            del progress.running[index]
        elif event == 2:
            progress.version += 1
        elif event == 3:
            stored = progress.dump(), list(counted)
        elif event == 4 and (points := Progress.load(stored[0]).tally["unsaved"]):
            journal.append(points)
            progress.tally = point_schedule.without_saved(progress.tally, points[-1]["number"])
        elif event == 5:  # This is a crash.
            progress, counted = Progress.load(stored[0]), list(stored[1])
            with journal.path.open("ab") as file:
                file.write(b"half a line")
            journal = Journal(journal.path)
        elif event == "end":
            progress.status = "done"
        progress.tally = point_schedule.with_complete_windows_closed(progress.tally, progress)

    points = [point_in(line) for line in complete_lines(journal.path, 0)]

    def series(name):
        return [(each["step"], each["values"][name]) for each in points if name in each["values"]]

    assert series("by_version/env/train/mean_reward") == [
        (version, pytest.approx(fmean(reward for v, reward in counted if v == version)))
        for version in sorted(dict(counted))
    ]
    blocks = [(at, counted[at : at + 7]) for at in range(0, len(counted), 7)]
    assert series("by_groups/env/train/mean_reward") == [
        (at + len(block), pytest.approx(fmean(reward for _, reward in block)))
        for at, block in blocks
    ]


def test_a_stopped_run_repeats_its_version_only_for_new_groups(tmp_path):
    progress = tracked(100)
    for status, rewards, version in [
        ("cancelled", [1], 0),
        ("cancelled", [], 0),
        ("failed", [0], 0),
        ("cancelled", [], 1),
        ("cancelled", [0.25], 1),
        ("done", [0.75], 1),
    ]:
        progress.version, progress.status = version, "running"
        for reward in rewards:
            group = figures({"mean_reward": reward}, version)
            progress.tally = point_schedule.with_group(progress.tally, group, 0, progress)
        for progress.status in ("running", status):
            progress.tally = point_schedule.with_complete_windows_closed(progress.tally, progress)
        progress = Progress.load(progress.dump())
        Journal(tmp_path / "points").append(progress.tally["unsaved"])
    points = map(point_in, complete_lines(tmp_path / "points", 0))
    name = "by_version/env/train/mean_reward"
    means = [(each["step"], each["values"][name]) for each in points if each["axis"] == "version"]
    assert means == [(0, 1), (0, 0.5), (1, 0.25), (1, 0.5)]


def test_odd_names_stay_apart_and_an_overflow_is_no_number():
    progress = tracked(2)
    means = {"reward/../<b>": 1.0, "reward/../{b}": 2.0, "reward/é": 3.0, "reward/big": 1e308}
    for _ in range(2):
        progress.tally = point_schedule.with_group(progress.tally, figures(means), 0, progress)
        progress = Progress.load(progress.dump())
    (point,) = progress.tally["unsaved"]
    rewards = {name: value for name, value in point["values"].items() if "/reward/" in name}
    assert sorted(rewards.values()) == [1, 2, 3]
    assert all(re.fullmatch(r"[\w/-]+", name, re.ASCII) for name in rewards)


def test_points_that_cannot_be_journaled_are_bounded(caplog, monkeypatch):
    monkeypatch.setattr(point_schedule, "MAX_UNSAVED_POINTS", 3)
    progress = tracked(1)
    for _ in range(5):
        progress.tally = point_schedule.with_group(progress.tally, figures({}), 0, progress)
    assert [point["step"] for point in progress.tally["unsaved"]] == [3, 4, 5]
    assert "Dropped the trackers' point at groups 2" in caplog.text


def test_prometheus_has_a_bounded_number_of_label_sets(caplog):
    sums = prometheus_rewards.RewardCollector()
    for number in range(1100):
        sums.add(figures({"mean_reward": -1.0, f"reward/{number}": 1.0, "lengths/turns": 2}))
    (family,) = sums.collect()
    assert len(family.samples) == 2 * 1000
    assert [s.value for s in family.samples if s.labels["key"] == "mean_reward"] == [1100, -1100]
    assert caplog.text.count("leaves out") == 1


def test_a_transcript_is_short_and_has_no_image_data():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    call = {"function": {"name": "look", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "What is it?\ud800"}, image]},
        {"role": "assistant", "content": None, "tool_calls": [call], "reasoning_content": "Hm."},
        *[{"role": "tool", "content": "x" * 100_000}] * 50,
    ]
    rollouts = [
        {"failure": failure, "reward": reward, "stop_reason": "done", "messages": messages}
        for failure, reward in [({"kind": "starved"}, -9), (None, 0.5), (None, 0), (None, 1)]
    ]
    text = transcript_of({"group_id": "g", "task_id": "t", "rollouts": rollouts}, 3)
    assert re.findall(r"=== Reward (\S+),", text) == ["1", "0"]
    assert "?\n(image)" in text and "(thinking) Hm.\n(call) look {}" in text
    assert len(text.encode()) < 25_000 and "base64" not in text

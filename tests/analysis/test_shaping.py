"""Shaped and masked rollouts in reports, exports and rescoring."""

import pyarrow.parquet
import pytest
from tests.analysis.test_credit import rescored, write_groups
from tests.sampling.credit import NIM, env
from tests.sampling.searching import choosing
from tests.support import ENVS, read_groups

WALK = ENVS / "walk.py"
REPLIES = choosing(["9", "9", "so 9", "1", "9 is cut off"])
RUN = {"group_size": 8, "limit": 2, "max_tokens": 6}
SHAPING = {"reward_weights": {"reward/trail": 0.5}, "length_penalty": 0.5, "mask_truncated": True}
OF_THE_ENVIRONMENT = (
    *("reward", "reward_interval", "rewards", "pass_at", "failed", "roles"),
    *("stop_reasons", "lengths", "total_sampled_tokens"),
)


@pytest.mark.parametrize(
    ("name", "replies", "shaping"),
    [(WALK, REPLIES, SHAPING), (NIM, choosing("1123x"), {"length_penalty": 0.5})],
)
def test_a_report_is_that_of_the_same_run_without_shaping(gym, sample, name, replies, shaping):
    plain, shaped = (sample(name, replies, **RUN, **extra)[0]["run_id"] for extra in ({}, shaping))
    expected, found = (gym.summary(run, "--min-reward", 0.6) for run in (plain, shaped))
    assert expected["reward"] > 0
    for key in OF_THE_ENVIRONMENT:
        assert found[key] == expected[key], key


def test_exports_hold_both_rewards_and_select_by_the_environments(gym, sample):
    groups = sample(WALK, REPLIES, **RUN, **SHAPING)
    run, rollouts = groups[0]["run_id"], [r for group in groups for r in group["rollouts"]]
    gym("export", run, "--format", "parquet", "--out", "rows.parquet")
    rows = pyarrow.parquet.read_table("rows.parquet").to_pylist()
    masked = sum("masked" in rollout for rollout in rollouts)
    assert f"{masked} truncated rollouts" in gym("report", run).stdout
    for key in ("reward", "env_reward", "masked"):
        assert [row[key] for row in rows] == [rollout.get(key) for rollout in rollouts]
    gym("export", run, "--format", "sft", "--min-reward", 1, "--out", "sft.jsonl")
    solved = [rollout for rollout in rollouts if rollout["env_reward"] == 1]
    assert {"masked" in rollout for rollout in solved} == {True, False}
    assert [(row["id"], row["reward"], row["env_reward"]) for row in read_groups("sft.jsonl")] == [
        (rollout["id"], rollout["reward"], 1) for rollout in solved if "masked" not in rollout
    ]


@pytest.mark.parametrize(
    ("name", "replies", "shaping"),
    [
        (WALK, REPLIES, SHAPING),
        (NIM, choosing(["1", "2", "1 is cut"]), {"length_penalty": 0.5, "mask_truncated": True}),
        (env("Contest"), choosing(["a", "aa", "a" * 9]), SHAPING | {"reward_weights": {}}),
    ],
)
def test_rescoring_a_file_keeps_its_shaping(gym, sample, name, replies, shaping):
    write_groups("old.jsonl", *(groups := sample(name, replies, **RUN, **shaping)))
    assert rescored(gym, name, "old.jsonl") == groups


def test_rescoring_refuses_a_penalty_for_tokens_that_were_not_saved(gym, sample):
    (group,) = sample(WALK, ["9"], limit=1)
    group["rollouts"][0] |= {"sequences": [], "turns": [], "has_tokens": False}
    write_groups("old.jsonl", group)
    assert "no tokens" in gym.refusal("rescore", WALK, "old.jsonl", "--length-penalty", 0.5)


def test_rescoring_can_change_the_shaping_but_cannot_unmask(gym, sample, monkeypatch):
    def signal(groups):
        rollouts = [r for g in sorted(groups, key=lambda g: g["task_id"]) for r in g["rollouts"]]
        keys = ("reward", "env_reward", "advantage", "masked", "sequences")
        return [[rollout.get(key) for key in keys] for rollout in rollouts]

    plain, shaped = sample(WALK, REPLIES, **RUN), sample(WALK, REPLIES, **RUN, **SHAPING)
    flags = ("--reward-weights", '{"reward/trail": 0.5}', "--length-penalty", 0.5)
    new = rescored(gym, WALK, plain[0]["run_id"], *flags, "--mask-truncated")
    assert signal(new) == signal(shaped) and new[0]["shaping"] == SHAPING
    penalized = sample(WALK, REPLIES, **RUN, length_penalty=1)[0]["run_id"]
    new = rescored(gym, WALK, penalized, "--length-penalty", 0)
    assert signal(new) == signal(plain) and "shaping" not in new[0]
    assert "no reward 'x'" in gym.refusal(
        "rescore", WALK, penalized, "--reward-weights", '{"x": 1}'
    )
    monkeypatch.setenv("GYM_MASK_TRUNCATED", "false")
    assert "must stay masked" in gym.refusal("rescore", WALK, shaped[0]["run_id"])

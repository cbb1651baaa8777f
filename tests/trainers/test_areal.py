"""The workflow inside AReaL's real rollout engine."""

import pytest
from tests.trainers import sglang as stand_in
from tests.trainers import sides
from tests.trainers.sides import task

from forkgym import GymError

CASES = {
    "failures": {"tasks": [task(name, 200) for name in ("one-fails", "fails-once", "none-fails")]},
    "mixed": {"tasks": [task("none-fails", 201), task("train-0", 0, "game")]},
    "context": {"tasks": [task("none-fails", 202)], "gconfig": {"max_tokens": 70, "top_p": 0.5}},
    "evaluation": {"tasks": [task("one-fails", 203)], "is_eval": True},
}


@pytest.fixture(scope="module")
def run(gym, smol, smol_folder, tmp_path_factory):
    with stand_in.serving(smol) as sglang:
        job = {"url": gym.url, "model": smol_folder, "sglang": f"127.0.0.1:{sglang.port}"}
        report = sides.start("areal", tmp_path_factory.mktemp("areal"), job | {"cases": CASES})()
        yield report, sglang


@pytest.mark.integration
def test_a_failure_takes_its_group_out_and_leaves_the_others_their_baselines(run):
    case = run[0]["failures"]
    assert case["sizes"] == [None, 4, 4]
    assert case["advantages"] == [reward - 11.5 for reward in case["columns"]["rewards"]]


@pytest.mark.integration
def test_rows_hold_what_was_sampled_and_by_which_weights(run):
    report, sglang = run
    columns = report["mixed"]["columns"]
    names = ("input_ids", "loss_mask", "logprobs", "versions", "attention_mask")
    for *row, attended in zip(*(columns[name] for name in names), strict=True):
        token_ids, mask, logprobs, versions = (column[: sum(attended)] for column in row)
        assert sglang.turns_in(token_ids, mask, logprobs) == 3
        assert versions == [5 if trained else -1 for trained in mask]


@pytest.mark.integration
def test_every_row_has_the_reward_columns_of_every_environment(run):
    columns = run[0]["mixed"]["columns"]
    assert columns["reward/success"] == columns["rewards"]
    assert columns["reward/turns"] == [3] * 4 + [-1] * 4
    assert len(columns["reward/progress"]) == 8
    assert run[0]["mixed"]["stats"]["rollout/reward/turns"] == 3


@pytest.mark.integration
def test_sampling_and_the_context_are_those_of_gconfig(run):
    report, sglang = run
    assert all(40 < len(row) <= 70 for row in report["context"]["columns"]["input_ids"])
    assert any(request["sampling_params"]["top_p"] == 0.5 for request in sglang.requests)


@pytest.mark.integration
def test_an_evaluation_loses_only_the_episode_that_failed(run):
    case = run[0]["evaluation"]
    assert case["sizes"] == [3]
    assert case["stats"]["eval-rollout/reward"] == 12
    assert case["stats"]["eval-rollout/failed"] == 0.25


def test_without_areal_the_error_says_where_to_install():
    with pytest.raises(GymError, match="Install forkgym in the trainer's environment"):
        from forkgym.trainers.areal import Workflow  # noqa: F401

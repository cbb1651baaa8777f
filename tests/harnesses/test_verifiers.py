"""Runs environments of the real verifiers as the environment `verifiers`."""

import json

import pytest
from tests import venvs
from tests.harnesses.offline_runs import call, run_offline, sample_offline
from tests.support import read_groups

pytestmark = pytest.mark.integration

LOOK_UP = call("atlas_capital", country="Bolivia")
ATLAS = {"Name the capital": [LOOK_UP], "Sucre": ["La Paz", "Sucre"]}


def flags(taskset, /, **config):
    python = venvs.verifiers() / "bin/python"
    options = f"taskset={taskset}", f"python={python}", f"config={json.dumps(config)}"
    return ["verifiers", *(word for option in options for word in ("--option", option))]


def test_a_taskset_with_tools_gets_its_own_weighted_reward(tmp_path):
    rollouts, replies = sample_offline(tmp_path, ATLAS, *flags("vf-atlas"))
    assert [rollout["reward"] for rollout in rollouts] == [0.25, 1.0]
    assert replies == [[[LOOK_UP, "La Paz"]], [[LOOK_UP, "Sucre"]]]
    (trace,) = rollouts[0]["turns"][-1]["info"]["traces"]
    assert (trace["rewards"], trace["metrics"]) == ({"correct": 0, "replied": 1}, {"turns": 2})


def test_each_seat_has_its_own_tokens_reward_and_advantage(tmp_path):
    script = {"Praise lot": ["A fine vase."], "Make an offer.": ["2", "7"]}
    rollouts, replies = sample_offline(tmp_path, script, *flags("vf-auction"))
    assert replies == [[["A fine vase."], [price]] for price in "27"]
    for rollout, price, sign in zip(rollouts, (2, 7), (-1, 1), strict=True):
        assert [sequence["agent"] for sequence in rollout["sequences"]] == ["seller", "buyer"]
        seller, buyer = rollout["agents"]
        assert (rollout["reward"], seller["reward"], buyer["reward"]) == (price, price, 10 - price)
        assert sign * seller["advantage"] > 0 > sign * buyer["advantage"]


def test_a_rollout_that_runs_out_of_turns_keeps_what_it_has_earned(tmp_path):
    rollouts, _ = sample_offline(tmp_path, ATLAS, *flags("vf-atlas"), "--max-turns", 1)
    assert [rollout["reward"] for rollout in rollouts] == [0.25, 0.25]


def test_an_error_in_a_reward_is_a_failure_and_not_a_zero(tmp_path):
    script = {"Name the capital": ["Crash"]}
    run_offline(tmp_path, script, *flags("vf-atlas"))
    (group,) = read_groups(tmp_path / "out.jsonl")
    assert ["The grader broke." in r["failure"]["message"] for r in group["rollouts"]] == [True] * 2


@pytest.mark.parametrize(
    ("taskset", "config", "message"),
    [
        ("vf-absent", {}, "not found"),
        ("vf-riddle", {}, "would lose its field answer"),
        ("vf-atlas", {"id": "user-sim"}, "config.user.client.base_url"),
        ("vf-atlas", {"taskset": {"task": {"judges": [{"id": "reference"}]}}}, "judges.0.base_url"),
        ("vf-atlas", {"agent": {"harness": {"id": "bash"}}}, "runs the model's code"),
    ],
)
def test_what_is_not_safe_is_refused_at_the_start(tmp_path, taskset, config, message):
    done = run_offline(tmp_path, {}, *flags(taskset, **config))
    assert done.returncode == 1 and message in done.stderr

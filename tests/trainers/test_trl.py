"""Real GRPOTrainer steps with a small random model."""

import itertools
import json
import re

import pytest
from tests.support import free_port
from tests.test_docs import example
from tests.trainers import sides

from forkgym import GymError
from forkgym.trainers.trl import make_rollout_func


def prompts(*tasks, env="flaky"):
    return [json.dumps(sides.task(task_id, seed, env)) for task_id, seed in tasks]


WEIGHTS = {"reward/success": 2, "reward/turns": -1}
CASES = {
    "game": {"config": {"num_generations": 2, "max_steps": 2}},
    "failures": {
        "prompts": prompts(("one-fails", 100), ("one-is-left", 100), ("none-fails", 100)),
        "config": {"per_device_train_batch_size": 12, "scale_rewards": "none"},
    },
    "shaped": {
        "prompts": prompts(("one-fails", 107)),
        "settings": {"reward_weights": WEIGHTS, "length_penalty": 0.25},
        "config": {"scale_rewards": "none"},
    },
    "budget": {"prompts": prompts(("none-fails", 101)), "config": {"max_completion_length": 30}},
    "vllm": {"prompts": prompts(("one-fails", 102)), "vllm": True},
    "all fail": {"prompts": prompts(("all-fail", 103)), "config": {"max_steps": 4}},
    "one batch fails": {"prompts": prompts(("all-fail", 106))},
    "text": {"prompts": ["What is 2 + 2?"]},
    "unknown": {"prompts": prompts(("none-fail", 104))},
    "memory": {"prompts": prompts(("none-fails", 105)), "out_of_memory": True},
}


@pytest.fixture(scope="module")
def report(gym, smol_folder, tmp_path_factory):
    code = example("docs/guides/trl.md", "python").replace("http://127.0.0.1:8000", gym.url)
    code = re.sub(r'"HuggingFaceTB/\S+"', '"model"', code)
    code = re.sub(r"max_steps=\d+", "max_steps=1, use_cpu=True", code)
    job = {"url": gym.url, "tokenizer": smol_folder, "cases": CASES, "example": code}
    return sides.start("trl", tmp_path_factory.mktemp("trl"), job)()


def turns_in(row, case):
    """How many turns are trained on, each of which the model sampled after just that context."""
    sampled = [pair for batch in case["rounds"] for pair in batch]
    token_ids, turns, start = row["prompt_ids"] + row["completion_ids"], 0, len(row["prompt_ids"])
    for trained, run in itertools.groupby(row["mask"]):
        end = start + len(list(run))
        if trained:
            turn = [token_ids[:start], token_ids[start:end]]
            assert turn in ([prompt, reply[: end - start]] for prompt, reply in sampled)
        turns, start = turns + trained, end
    return turns


@pytest.mark.slow
def test_prompts_that_come_repeated_get_one_row_each(report):
    game = report["game"]
    assert len(game["batches"]) == 2
    for step, batch in enumerate(game["batches"]):
        tasks = [json.loads(row["prompt"])["task_id"] for row in batch["rows"]]
        assert tasks == [f"train-{2 * step + n}" for n in (0, 0, 1, 1)]
        for row in batch["rows"]:
            said = [m for m in row["episode"]["messages"] if m["role"] == "assistant"]
            assert turns_in(row, game) == len(said) >= 4
    assert len(game["rounds"][0]) == 4  # The episodes share a call to the model.


@pytest.mark.slow
def test_a_failure_is_in_neither_the_baseline_nor_the_loss(report):
    case = report["failures"]
    (batch,) = case["batches"]
    groups = [batch["rows"][start : start + 4] for start in (0, 4, 8)]
    gains = [{row["episode"]["reward"]: row["advantage"] for row in group} for group in groups]
    assert gains[0] == {None: 0, 11: -1, 12: 0, 13: 1}
    assert gains[1] == {None: 0, 11: 0}
    assert gains[2] == {10: -1.5, 11: -0.5, 12: 0.5, 13: 1.5}
    for row in batch["rows"]:
        assert turns_in(row, case) == (0 if row["episode"]["failure"] else 3)
    assert batch["tokens"] == sum(sum(row["mask"]) for row in batch["rows"])
    assert case["moved"]
    assert case["log"][0]["forkgym/failed"] == pytest.approx(4 / 12)
    assert case["log"][0]["forkgym/reward/turns"] == 3


@pytest.mark.slow
def test_trl_trains_on_the_shaped_reward_and_logs_the_environments_scores(report):
    case = report["shaped"]
    rows = [row for row in case["batches"][0]["rows"] if not row["episode"]["failure"]]
    assert sorted(row["episode"]["env_reward"] for row in rows) == [11, 12, 13]
    shaped = [
        2 * row["episode"]["env_reward"] - turns_in(row, case) - sum(row["mask"]) / 4
        for row in rows
    ]
    assert [row["episode"]["reward"] for row in rows] == shaped
    mean = sum(shaped) / 3
    assert [row["advantage"] for row in rows] == pytest.approx([s - mean for s in shaped], abs=1e-5)
    assert case["log"][0]["forkgym/reward/success"] == 12 and case["moved"]


@pytest.mark.slow
def test_max_completion_length_bounds_turns_and_observations_together(report):
    for row in report["budget"]["batches"][0]["rows"]:
        assert len(row["completion_ids"]) <= 30
        assert row["episode"]["stop_reason"] == "max_tokens"
        assert row["episode"]["reward"] >= 10


@pytest.mark.slow
def test_the_logprobs_of_vllm_stay_with_their_tokens(report):
    rows = report["vllm"]["batches"][0]["rows"]
    assert sorted(turns_in(row, report["vllm"]) for row in rows) == [0, 3, 3, 3]
    for row in rows:
        pairs = zip(row["completion_ids"], row["mask"], strict=True)
        assert row["logprobs"] == [-token / 128 * trained for token, trained in pairs]


@pytest.mark.slow
def test_what_cannot_train_stops_with_its_cause_and_leaves_no_episode(report, gym):
    assert re.search("Every episode .* the world broke", report["all fail"]["error"], re.S)
    assert report["one batch fails"]["moved"] is False
    assert "task_dataset()" in report["text"]["error"]
    assert "Did you mean 'none-fails'?" in report["unknown"]["error"]
    assert report["memory"]["error"] == "no room"
    assert sides.live_episodes(gym) == 0


@pytest.mark.integration
def test_a_rank_whose_episodes_are_over_keeps_in_step_with_the_other(gym, smol_folder, tmp_path):
    mixed = prompts(("none-fails", 110)) + prompts(("train-0", 0), env="game")
    job = {"url": gym.url, "tokenizer": smol_folder, "cases": {"two": {"prompts": mixed}}}
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    world |= {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    ranks = [
        sides.start("trl", tmp_path / str(n), job, RANK=n, LOCAL_RANK=n, **world) for n in (0, 1)
    ]
    short, long = (finish()["two"] for finish in ranks)
    assert len(short["rounds"]) == len(long["rounds"]) >= 4
    assert [turns_in(row, short) for row in short["batches"][0]["rows"]] == [3] * 4
    assert all(turns_in(row, long) >= 4 for row in long["batches"][0]["rows"])
    assert short["moved"] and long["moved"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temperature": 0.5}, "GRPOConfig has temperature"),
        ({"history": "template"}, "one sequence"),
        ({"max_turn": 3}, "Did you mean 'max_turns'"),
        ({"url": "localhost:8000"}, "must look like"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(settings, message):
    with pytest.raises(GymError, match=message):
        make_rollout_func(**settings)

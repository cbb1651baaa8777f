"""What a group that starts from the middle holds, and what happens to a prefix that goes wrong."""

import numpy as np
import pytest
from tests.runs.curriculum.cracking import (
    SAFE,
    coin,
    expert,
    first_group,
    given,
    one_by_one,
    options,
)
from tests.support import ENVS, listed

from forkgym import GymError
from forkgym.engines.protocol import EngineError
from forkgym.engines.scripted import byte_tokenizer

pytestmark = pytest.mark.timeout(120)

decode = byte_tokenizer().decode


def trained_text(sequence):
    return decode(
        [t for t, m in zip(sequence["token_ids"], sequence["loss_mask"], strict=True) if m]
    )


async def test_the_prefix_is_played_once_and_is_only_context(scripted, tmp_path):
    journal, prompts = tmp_path / "journal", set()

    def watched(prompt, sampling):
        prompts.add(prompt)
        return coin(prompt, sampling)

    async with scripted(watched, **options(journal=str(journal))) as client:
        run = await client.start_run("safe", start_from="reference", group_size=8, concurrency=3)
        (group,) = await listed(run)
        (batch,) = [batch async for batch in run.batches(1)]
        status = await run.status()
    assert journal.read_text().split("\n")[:3] == ["given 1", "given 2", "given 3"]
    assert journal.read_text().count("given") == group["prefix_turns"] == 3
    assert (status["rollouts_done"], len({r["id"] for r in group["rollouts"]})) == (8, 8)
    (prompt,) = prompts
    assert (
        prompt
        == "<|im_start|>user\nSafe 4a of seed 0. At 0.<|im_end|>\n"
        + "".join(
            f"<|im_start|>assistant\ngiven {n}<|im_end|>\n<|im_start|>user\nAt {n}.<|im_end|>\n"
            for n in (1, 2, 3)
        )
        + "<|im_start|>assistant\n"
    )
    mean = np.mean([rollout["reward"] for rollout in group["rollouts"]])
    assert 0 < mean < 1
    for row, rollout in enumerate(group["rollouts"]):
        (sequence,), (turn,) = rollout["sequences"], rollout["turns"]
        said, start = "4" if rollout["reward"] else "no", sequence["loss_mask"].index(1)
        span = {"start": start, "end": len(sequence["token_ids"])}
        assert decode(sequence["token_ids"][:start]) == prompt
        assert trained_text(sequence) == f"{said}<|im_end|>"
        assert not any(sequence["logprobs"][:start])
        assert sequence["policy_versions"] == [{"version": 0, **span}]
        assert turn["spans"] == [{"sequence": 0, **span}]
        assert [m["content"] for m in rollout["messages"][1::2]][2:] == ["given 3", said]
        assert rollout["advantage"] == pytest.approx(rollout["reward"] - mean)
        assert not batch.loss_mask[row, :start].any()
        assert (batch.policy_versions[row, :start] == -1).all()
        assert batch.turn_rewards[row].sum() == 4 * rollout["reward"]


@pytest.mark.parametrize(
    "settings",
    [
        {"advantage": "gigpo"},
        {"advantage": "turn_returns"},
        {"history": "template"},
        {"routed_experts": True},
        {"compaction": "summarize"},
        {"sampler": "threads"},
        {"sampler": "tree", "advantage": "tree_rl", "group_size": 4},
        {"sampler": "mcts", "max_iterations": 3},
    ],
    ids=str,
)
async def test_no_sampler_or_advantage_trains_on_a_prefix(scripted, settings):
    async with scripted(expert, **options()) as client:
        groups = await one_by_one(client, start_from="reference", epochs=2, **settings)
    assert given(groups) == [3, 2]
    for group, said in zip(groups, ["4", "34"], strict=True):
        for rollout in group["rollouts"]:
            (sequence,) = rollout["sequences"]
            assert trained_text(sequence).replace("<|im_end|>", "") == said
            assert [turn["reward"] for turn in rollout["turns"]] == [*map(int, said)]
            assert (rollout["reward"], len(rollout["messages"])) == (1, 9)
            for name in {"advantages", "weights"} & sequence.keys():
                assert not np.any(np.array(sequence[name])[np.array(sequence["loss_mask"]) == 0])
            if routes := sequence["routed_experts"]:
                assert routes["shape"][0] == len(sequence["token_ids"]) - 1
        if tree := group.get("tree"):
            assert len(tree["nodes"][0]["messages"]) == 1 + 2 * group["prefix_turns"]


async def test_a_prefix_that_goes_wrong_gives_way_to_an_earlier_start(scripted, caplog):
    async with scripted(expert, **options(ids="4wrong 4buggy 4spare 4none 1a")) as client:
        run = await client.start_run("safe", start_from="reference", group_size=2)
        groups = sorted(await listed(run), key=lambda group: group["seed"])
    assert given(groups) == [0, 0, 3, 0, 0]
    for group, is_bad in zip(groups, [1, 1, 0, 0, 0], strict=True):
        for rollout in group["rollouts"]:
            assert (rollout["reward"], rollout["incidents"].get("bad_prefix", 0)) == (1, is_bad)
            assert len(rollout["turns"]) == int(group["task_id"][0]) - group.get("prefix_turns", 0)
    assert "4wrong of safe began at its true start. The episode ends unsolved" in caplog.text


async def test_a_prefix_counts_against_the_limits_as_if_the_model_had_played_it(scripted):
    async with scripted(["wait"], **options(padding=100)) as client:
        for sampler in ("linear", "tree"):
            for max_turns, prefix, played in [(5, 3, 2), (3, 2, 1), (1, 0, 1)]:
                group = await first_group(client, max_turns=max_turns, sampler=sampler)
                assert given([group]) == [prefix]
                ends = {(len(r["turns"]), r["stop_reason"]) for r in group["rollouts"]}
                assert ends == {(played, "max_turns")}
        opening = 43
        for limits, prefix, longest in [
            ({"max_prompt_tokens": opening, "max_turns": 4}, 3, 4096),
            ({"max_response_tokens": 400}, 2, opening + 400),
            ({"max_context_tokens": 300}, 1, 300),
            ({"max_context_tokens": 100}, 0, 100),
            ({"max_context_tokens": 300, "max_observation_tokens": 20, "max_tokens": 8}, 3, 300),
        ]:
            group = await first_group(client, **limits)
            assert given([group]) == [prefix], limits
            for rollout in group["rollouts"]:
                (sequence,) = rollout["sequences"]
                assert trained_text(sequence).startswith("wait<|im_end|>")
                assert len(sequence["token_ids"]) <= longest
        with pytest.raises(GymError, match=f"first prompt has {opening} tokens"):
            await first_group(client, max_prompt_tokens=opening - 1)


async def test_a_failed_member_is_forked_again_and_stays_a_failure(scripted, tmp_path):
    journal, seeds = tmp_path / "journal", []

    def flaky(prompt, sampling):
        seeds.append(sampling.seed)
        if sampling.seed == seeds[0] or len(seeds) == 2:
            raise EngineError("down")
        return expert(prompt, sampling)

    async with scripted(flaky, max_episodes=3, **options(journal=str(journal))) as client:
        group = await first_group(client, group_size=5)
    assert journal.read_text().count("given") == 3
    assert [bool(r["failure"]) for r in group["rollouts"]] == [True] + [False] * 4
    assert [r["reward"] for r in group["rollouts"]] == [0, 1, 1, 1, 1]
    assert not any(r["advantage"] for r in group["rollouts"])


async def test_what_cannot_work_is_refused(scripted, tmp_path):
    (file := tmp_path / "groups.jsonl").write_text("{}")
    async with scripted(
        expert, env=[SAFE, ENVS / "walk.py", f"{ENVS}/credit.py:Auction"]
    ) as client:
        for env, settings, message in [
            ("walk", {"start_from": "reference"}, "no reference solutions"),
            ("auction", {"start_from": "successes"}, "has players"),
            ("safe", {"start_from": "both", "policy": "reference"}, "plays whole solutions"),
            ("safe", {"prefix_pass_rate": 0.2}, "unless start_from is set"),
            ("safe", {"curriculum_explore": 0.5}, "unless curriculum is on"),
            ("safe", {"start_from": "reference", "success_runs": ["x"]}, "successes or both"),
            ("safe", {"start_from": "successes", "success_runs": [str(file)]}, "There is no run"),
            ("safe", {"start_from": "successes", "success_files": [str(file)]}, "success_files"),
        ]:
            with pytest.raises(GymError, match=message):
                await client.start_run(env, **settings)


async def test_a_fork_that_diverges_is_a_failure_and_not_a_reward(scripted):
    setup = {"env": f"{ENVS}/safe.py:ReplayedSafe", "option": ["noisy=true"]}
    async with scripted(expert, **setup) as client:
        (name,) = [env["name"] for env in await client.envs()]
        with pytest.raises(GymError, match=r"2 of 2 rollouts failed.*volatile_patterns"):
            await first_group(client, name)

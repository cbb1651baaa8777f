"""Rewards for single turns. Every expected advantage is worked out in a comment."""

import pytest
from tests.sampling.credit import by_turn, env, plays, said
from tests.sampling.searching import choosing, decode, leaves
from tests.support import listed, until

from forkgym import GymError


async def coins(searching, *scripts, name="Coins", **settings):
    async with searching(["0"], env(name)) as run:
        run.engine._reply = plays(*scripts)
        group = await run.group("linear", group_size=len(scripts), **settings)
    found = {tuple(said(rollout["messages"])): rollout for rollout in group["rollouts"]}
    return [found[tuple(script)] for script in scripts]


@pytest.mark.parametrize(
    "name", ["Coins", pytest.param("ForkedCoins", marks=pytest.mark.slow), "SandboxedCoins"]
)
async def test_a_rollout_keeps_each_turn(searching, name, caplog):
    (rollout,) = await coins(searching, ["4", "no", "0"], name=name, history="template")
    turns = rollout["turns"]
    assert [(turn["agent"], turn["reward"], turn["info"]) for turn in turns] == [
        ("main", 4.0, {"turn": 1}),
        ("main", None, {"turn": 2}),
        ("main", 0.0, {"turn": 3}),
    ]
    (sequence,) = rollout["sequences"]
    assert (sequence["agent"], sequence["parent"], "agents" in rollout) == ("main", None, False)
    texts = [
        decode(sequence["token_ids"][s["start"] : s["end"]]) for t in turns for s in t["spans"]
    ]
    assert texts == ["4<|im_end|>", "no<|im_end|>", "0<|im_end|>"]
    for part in ("model", "environment"):
        assert sum(turn["timings"][part] for turn in turns) <= rollout["timings"][part] + 0.001
    assert rollout["reward"] == 1.0 and "advantages" not in sequence
    assert "set the advantage to turn_returns" in caplog.text


async def test_an_evaluation_is_not_told_to_train_on_turn_rewards(scripted, caplog):
    caplog.set_level("INFO", "forkgym")
    async with scripted(lambda *_: "4", env("Coins")) as client:
        (name,) = [each["name"] for each in await client.envs()]
        asked = {"advantage": "turn_returns", "eval_every": 1, "eval_split": "train"}
        await listed(await client.start_run(name, group_size=2, max_turns=2, **asked))
        await until(lambda: "has a mean reward" in caplog.text)
    assert "rewards single turns" not in caplog.text


async def test_turn_returns(searching):
    settings = {"advantage": "turn_returns", "discount": 0.5, "step_weight": 2}
    long, short = await coins(searching, "240", "60", **settings)
    # The rewards are 1 and 0. The returns are 4, 4, 0 and 6, 0, whose means are 5, 2 and 0.
    assert (long["advantage"], short["advantage"]) == (0.5, -0.5)
    assert by_turn(long) == [0.5 + 2 * -1, 0.5 + 2 * 2, 0.5]
    assert by_turn(short) == [-0.5 + 2 * 1, -0.5 + 2 * -2]


async def test_gigpo_counts_turn_rewards(searching):
    long, short = await coins(searching, "240", "60", advantage="gigpo", discount=0.5)
    # Every turn sees "Go.". The returns are 4.25, 4.5, 1 and 6, 0, whose mean is 3.15.
    assert by_turn(long) == pytest.approx([0.5 + 1.1, 0.5 + 1.35, 0.5 - 2.15])
    assert by_turn(short) == pytest.approx([-0.5 + 2.85, -0.5 - 3.15])


async def test_a_failed_rollout_is_in_no_baseline_and_a_batch_has_the_rest(searching):
    async with searching(["0"], env("Coins")) as run:
        run.engine._reply = plays("20", ["9", "nan"], "40", ["9", "nan"], ["9", "nan"])
        started = await run.start("linear", group_size=3, advantage="turn_returns")
        (batch,) = [batch async for batch in started.batches(1)]
    (failed,) = [r for r in batch.groups[0]["rollouts"] if r["failure"]]
    assert "Step.reward must be a finite number, not nan" in failed["failure"]["message"]
    rows = zip(batch.turn_rewards, batch.advantages, batch.loss_mask, strict=True)
    assert sorted(
        (earned[mask].tolist(), gains[mask].tolist()) for earned, gains, mask in rows
    ) == [
        ([0, 2, 0, 0], [-1, -1, 0, 0]),
        ([0, 4, 0, 0], [1, 1, 0, 0]),
    ]


@pytest.mark.parametrize(
    ("advantage", "scripts", "kept"),
    [("turn_returns", "20 40", 1), ("turn_returns", "20 20", 0), ("centered", "20 40", 0)],
)
async def test_a_group_is_dropped_only_if_its_advantages_are_zero(
    searching, advantage, scripts, kept
):
    async with searching(["0"], env("Coins")) as run:
        run.engine._reply = plays(*scripts.split())
        settings = {"group_size": 2, "advantage": advantage, "drop_zero_variance": True}
        started = await run.start("linear", **settings)
        if kept:
            assert len(await listed(started)) == 1
        else:
            with pytest.raises(GymError, match="equal rewards"):
                await listed(started)


async def test_each_leaf_of_a_tree_has_the_turns_of_its_own_path(searching):
    async with searching(choosing("1230"), env("Coins")) as run:
        settings = {"advantage": "turn_returns", "discount": 1, "max_turns": 4, "max_forks": 3}
        group = await run.group("tree", group_size=8, chains=2, **settings)
    totals = [sum(map(int, said(rollout["messages"]))) for rollout in group["rollouts"]]
    assert len(set(totals)) > 1
    for (rollout, path), total in zip(leaves(group), totals, strict=True):
        assert [turn["reward"] for turn in rollout["turns"]] == [
            *map(float, said(rollout["messages"]))
        ]
        first = rollout["advantage"] + total - sum(totals) / 8
        assert by_turn(rollout)[0] == pytest.approx(first)
        assert len(by_turn(rollout, "weights")) == len(path) - 1


async def test_a_fork_has_its_parents_turns_and_its_own(searching):
    async with searching(["0"], env("Coins")) as run:
        episode = await run.client.reset("coins", "only")
        await episode.record()
        assert (await episode.step("3")).turn_reward == 3
        (fork,) = await episode.fork()
        assert (await episode.step("no")).turn_reward is None
        await fork.step("5")
        rollouts = [await each.rollout() for each in (episode, fork)]
    assert [[turn["reward"] for turn in r["turns"]] for r in rollouts] == [[3, None], [3, 5]]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ("nan", "Step.reward must be a finite number, not nan"),
        ("text", "Step.reward must be a finite number, not '1'"),
        ("pass", "Step.player must be one of the players, which are not declared, not 'nobody'"),
    ],
)
async def test_a_bad_value_fails_the_episode(searching, action, message):
    async with searching(["0"], env("Coins")) as run:
        state = await (await run.client.reset("coins", "only")).step(action)
    assert message in state.failure["message"] and state.turn_reward is None


@pytest.mark.slow
async def test_a_sandbox_that_is_graded_outside_cannot_reward_itself(searching):
    async with searching(["0"], env("GradedCoins")) as run:
        (name,) = run.service.envs
        state = await (await run.client.reset(name, "only")).step("9")
    assert (state.turn_reward, state.incidents) == (None, {"error": 1})
    assert "could forge it" in state.text
